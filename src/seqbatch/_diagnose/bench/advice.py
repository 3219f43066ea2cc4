"""What a run's errors mean for its advice, in plain words."""

import math
from itertools import compress
from time import perf_counter

import numpy as np
import torch

from seqbatch._base.messages import counted, first_few
from seqbatch._diagnose.bench.estimate import Estimate
from seqbatch._diagnose.bench.result import BAND, Row, by_rule, eligible, speed
from seqbatch._diagnose.bench.timing import RowTimer

_UNSURE = 0.1  # warn when twice a speed-up's standard error is above this
_NOISY = 0.2  # the standard deviation of one timing, or the share of the time lost to stalls
_WAITING = 1 / 3
_THREADED = 2**17  # floats, enough for torch to share an operation among threads
_WAIT = 1e-3  # seconds; on free cores, that operation takes a fifth of this at most
_PROBE_SECONDS = 0.2
_MOST_PROBES = 20_000


def fallback(rows: list[Row], found: Estimate, default: int) -> Row | None:
    """The eligible row nearest the default, if the timings are too noisy to prefer another."""
    usual = min(eligible(rows), key=lambda row: abs(math.log(row.bucket_size / default)))
    fastest = max(eligible(rows), key=speed)
    chosen = by_rule(rows)

    def error(row: Row) -> float:
        return found.error_between(rows.index(row), rows.index(usual))

    is_vague = 2 * max(error(fastest), error(chosen)) > BAND
    is_beaten = math.log(speed(fastest) / speed(usual)) > 2 * error(fastest)
    return usual if is_vague and not is_beaten else None


def notes(
    rows: list[Row], found: Estimate, instead: Row | None, timers: list[RowTimer], seconds: float
) -> list[str]:
    """`rows` are those that did not run out of memory, and `instead` is the fallback."""
    runner = timers[0].runner
    said = []
    if delay := runner.new_shapes.typical_delay():
        costs = (f"{delay * (row.shapes or 0):,.1f} s for {row.bucket_size:,}" for row in rows)
        said.append(
            f"A shape's first step takes {delay:,.3g} s more than its second, as with a "
            "recompilation or cuDNN's search. The figures are those of warm steps. By bucket size, "
            f"the first epoch takes up to this much longer: {', '.join(costs)}. To bound the "
            "number of shapes, give shapes= to the sampler and the collator."
        )
    if not runner.accelerators.indices and threads_wait():
        said.append(
            "torch's threads are waiting for cores, so a speed-up may be off by far more than its "
            "error. Stop other programs, or lower OMP_NUM_THREADS."
        )
    said += _on_noise(found, sum(len(timer.timed) for timer in timers), seconds)
    if instead is not None:
        said.append(
            "The run was too short or too noisy to tell the best rows apart, so the one nearest "
            "the sampler's default is recommended."
        )
    misfits = [row.bucket_size for row in compress(rows, found.from_own_timings)]
    if misfits:
        said.append(
            f"With bucket size {first_few(misfits, 12)}, a step's time does not follow smoothly "
            "from its batch's shape, as with a cliff in memory or a recompilation. Each such row "
            "is reported from its own timings."
        )
    if (waiting := (instead or by_rule(rows)).data_wait or 0) > _WAITING:
        said.append(
            f"Loading is the bottleneck: {waiting:.0%} of the time is spent waiting for data, "
            "which no bucket size changes. Add workers, or cache the samples."
        )
    if instead is None or instead is rows[-1]:
        said += _on_gain(rows)
    return said


def threads_wait() -> bool:
    """A taken core slows every step alike, so the steps' own timings may not show it."""
    if torch.get_num_threads() == 1:
        return False
    values = torch.zeros(_THREADED, device="cpu")
    times = [perf_counter()]
    while times[-1] - times[0] < _PROBE_SECONDS and len(times) < _MOST_PROBES:
        values.add_(1)
        times.append(perf_counter())
    seconds = np.diff(times)
    return bool(seconds[seconds > _WAIT].sum() > seconds.sum() / 3)


def _on_noise(found: Estimate, steps: int, seconds: float) -> list[str]:
    error = 2 * max(found.error_between(row, -1) for row in range(len(found.seconds)))
    outcome = f"A speed-up may be off by {max(error, 0.01):.0%}."
    if found.stalled > _NOISY:
        return [
            f"The timings were noisy: {found.stalled:.0%} of the time went to stalls, steps far "
            f"slower than others of their size, which the figures leave out. {outcome} The cause "
            "may be another program, or work that comes on only every few steps."
        ]
    if found.noise > _NOISY:
        return [
            f"The timings were noisy: steps of one size varied by {found.noise:.0%}. {outcome} "
            "Stop other programs, or raise seconds."
        ]
    if error > _UNSURE:
        enough = math.ceil(seconds * (2 * error / _UNSURE) ** 2)
        return [
            f"The run was too short, with {counted(steps, 'step')} timed. {outcome} Raise seconds "
            f"to {enough:,} or more."
        ]
    return []


def _on_gain(rows: list[Row]) -> list[str]:
    plain = rows[-1]
    if plain.speedup is None or speed(plain) < (1 - BAND) * max(map(speed, eligible(rows))):
        return []
    if len(rows) == 1:
        return ["Only plain shuffling was timed, so there is nothing to compare it with."]
    if speed(plain) < (1 - BAND) * max(map(speed, rows)):
        why = "unless the same samples share a batch in most epochs"
    elif plain.padding - min(row.padding for row in rows) < BAND:
        why = "as it saves next to no padding on these lengths"
    else:
        why = "as its time hardly depends on the padding"
    return [f"Bucketing gains nothing for this step, {why}."]
