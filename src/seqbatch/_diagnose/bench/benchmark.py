"""`benchmark`: time the user's own training step under each bucket size."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array, require_int, require_positive
from seqbatch._batch.collate.collator import PadCollator
from seqbatch._diagnose.bench.advice import fallback, notes
from seqbatch._diagnose.bench.bucket_sizes import choose_sizes
from seqbatch._diagnose.bench.estimate import Estimate, estimate
from seqbatch._diagnose.bench.noise import Timings
from seqbatch._diagnose.bench.result import Result, Row
from seqbatch._diagnose.bench.table import describe
from seqbatch._diagnose.bench.timing import RowTimer, Runner, measure
from seqbatch._plan.lengths import as_lengths, public_lengths
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planner import make_planner
from seqbatch._plan.planning import CostFunction, MaxTokens, Oversize
from seqbatch._samples.reading import count_samples
from seqbatch._samples.scan.measure import Measurer
from seqbatch._samples.scan.scan import find_lengths


def benchmark(
    dataset: Any,
    step: Callable[[Any], Any],
    *,
    lengths: Any = None,
    batch_size: int | None = None,
    max_tokens: MaxTokens = None,
    oversize: Oversize = "error",
    cost: CostFunction = None,
    bucket_sizes: Iterable[int] | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    num_workers: int = 0,
    seconds: float = 30,
) -> Result:
    """Time `step(batch)` through a real DataLoader for each bucket size, and for plain shuffling.

    `step` really runs, so give it a model that you can throw away. A bucket size that runs out of
    memory is marked in the result, and the others go on.

    Args:
        dataset: a map-style dataset.
        step: a function that trains on one batch.
        lengths: each sample's length; by default `scan_lengths(dataset)`.
        batch_size: the most samples in a batch.
        max_tokens: the most that a batch's samples × its longest length may be, as in the sampler.
        oversize: for a sample over `max_tokens`: "error", a batch "alone", or "skip".
        cost: a function from lengths to what `max_tokens` counts in their place.
        bucket_sizes: the sizes to time. By default there are up to twelve, about 2× apart, from a
            full sort upward and including the sampler's default.
        collate_fn: the DataLoader's; by default `PadCollator()`.
        num_workers: the DataLoader's worker processes.
        seconds: the time for all bucket sizes together, after one step of warm-up. A slow step can
            overrun it, as each size is timed at least once, and at least twelve steps in all.

    Examples:
        >>> dataset = [np.ones(1 + n % 50) for n in range(200)]
        >>> step = lambda batch: batch.data.sum()
        >>> result = benchmark(dataset, step, batch_size=8, bucket_sizes=[8], seconds=0.1)
        >>> [row.bucket_size for row in result.rows]
        [8, 200]
    """
    options = make_plan_options(batch_size, max_tokens=max_tokens, oversize=oversize)
    seconds = require_positive("seconds", seconds)
    workers = require_int("num_workers", num_workers, least=0)
    lengths = checked_lengths(dataset, step, lengths, workers)
    planner = make_planner(lengths, options, cost=cost)
    sizes, default = choose_sizes(planner, bucket_sizes)
    runner = Runner(dataset, step, collate_fn or PadCollator(), workers)
    timers = [RowTimer(planner, size, runner) for size in sizes]
    measure(timers, seconds)
    fitting = [timer for timer in timers if not timer.out_of_memory]
    if not fitting:
        raise MemoryError("Every bucket size ran out of memory. Lower batch_size or max_tokens.")
    found = estimate_of(fitting)
    timed = list(_timed_rows(fitting, found, has_baseline=not timers[-1].out_of_memory))
    failed = [replace(timer.row, out_of_memory=True) for timer in timers if timer.out_of_memory]
    instead = fallback(timed, found, default)
    return Result(
        rows=sorted(timed + failed, key=lambda row: row.bucket_size),
        notes=notes(timed, found, instead, timers, seconds),
        has_cost=cost is not None,
        unit="length" if lengths.dtype.kind == "f" else "tokens",
        lengths=public_lengths(lengths),
        fallback=instead.bucket_size if instead else None,
        **describe(lengths, options),
    )


def checked_lengths(dataset: Any, step: Any, lengths: Any, workers: int) -> Array:
    """Check the arguments, and return the given lengths or else the dataset's."""
    total = count_samples(dataset)
    if not callable(step):
        raise TypeError(f"step must be a function of one batch, but is a {type(step).__name__}.")
    if lengths is None:
        measurer = Measurer(None, 0)
        measurer.how_to_pass_key = " Here, that goes in lengths=scan_lengths(dataset, key=...)."
        lengths = find_lengths(dataset, measurer, None, None, workers)
    table = as_lengths(lengths)
    if len(table) != total:
        raise ValueError(
            f"lengths has {len(table):,} entries, but dataset has {total:,} samples. Pass one "
            "for each, or leave lengths out."
        )
    return table


def estimate_of(timers: list[RowTimer]) -> Estimate:
    """With workers, the model covers the step alone, and each row's own waits are added."""
    table = np.array([(row, *entry) for row, timer in enumerate(timers) for entry in timer.timed])
    row, _, batch, stepped = table[np.argsort(table[:, 1], kind="stable")].T
    timings = Timings(row.astype(np.int64), batch.astype(np.int64), stepped)
    found = estimate([timer.terms for timer in timers], timings)
    if not timers[0].runner.lead_in:
        return found
    waits = [np.array(timer.turns)[:, 0] for timer in timers]
    seconds = found.seconds + [wait.mean() for wait in waits]
    variances = np.array([wait.var(ddof=1) / len(wait) for wait in waits]) / seconds**2
    stepping = found.seconds / seconds
    covariance = found.covariance * np.outer(stepping, stepping) + np.diag(variances)
    return replace(found, seconds=seconds, covariance=covariance)


def _timed_rows(timers: list[RowTimer], found: Estimate, has_baseline: bool) -> Iterator[Row]:
    """With `has_baseline`, the last timer is plain shuffling, and so each row has a speed-up."""
    speeds = [timer.mean_count for timer in timers] / found.seconds
    for place, (timer, speed) in enumerate(zip(timers, speeds, strict=True)):
        waiting, in_all = np.sum(timer.turns, axis=0)
        speedup = float(speed / speeds[-1])
        yield replace(
            timer.row,
            samples_per_second=float(speed),
            spread=float(speed * (found.covariance[place, place] ** 0.5 + found.common_error)),
            speedup=speedup if has_baseline else None,
            speedup_spread=speedup * found.error_between(place, -1) if has_baseline else None,
            tokens_per_second=float(speed * timer.mean_length),
            data_wait=float(waiting / (in_all or 1)),
            peak_memory=timer.peak_memory,
        )
