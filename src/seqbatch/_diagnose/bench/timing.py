"""Time a few batches of each row, in turns, through a DataLoader."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from seqbatch._base.accelerators import Accelerators, accelerators_in_use, unless_out_of_memory
from seqbatch._base.arguments import Array
from seqbatch._base.messages import progress
from seqbatch._diagnose.bench.bucket_sizes import plan_row
from seqbatch._diagnose.bench.model import cost_terms, guess_coefficients, shapes, widths
from seqbatch._plan.batches import Batches
from seqbatch._plan.planner import Planner
from seqbatch._samples.reading import start_loader

_GOLDEN = 0.6180339887  # its multiples, modulo 1, are a low-discrepancy sequence
_ROUNDS = 200  # aimed for; a slow step gets fewer
_ROUNDS_WITH_WORKERS = 10  # each turn must first fill their queue
_ENOUGH_TIMINGS = range(12, 50_000)
_POOLED_SAMPLES = 500_000  # a row's batches come from as many epochs as hold this many
# Ratios of a shape's first step to its second.
_SLOWER = 1.03  # oneDNN's set-up for a shape costs an LSTM about 1.1
_MUCH_SLOWER = 2.0  # from here on, the result has a note
_LEAST_DELAY = 1e-3  # seconds
_LEAST_TRIED = 3
_DECIDING = 8  # only the first shapes count, as torch.compile stops recompiling after eight


class NewShapes:
    """Finds out whether a shape's first step is slow, as under `torch.compile` or cuDNN's search.

    A batch of a new shape is run twice, for as long as most such first steps are slower.
    """

    def __init__(self) -> None:
        self.seen: set[bytes] = set()
        self.were_slower: list[bool] = []
        self._delays: list[float] = []  # of each first step, or 0 where it was not much slower
        self._batches = 0

    def to_repeat(self, shapes: Array) -> Array:
        """Of the batches that are about to run, a mask of those to run twice."""
        is_new = np.zeros(len(shapes), bool)
        if len(self._delays) < _LEAST_TRIED or _mostly(self.were_slower):
            for place, shape in enumerate(shapes):
                is_new[place] = shape.tobytes() not in self.seen
                self.seen.add(shape.tobytes())
        self._batches += len(shapes)
        return is_new

    def record(self, first: Array, second: Array) -> None:
        """The seconds of each repeated batch's two steps."""
        is_slow = first > np.maximum(_MUCH_SLOWER * second, second + _LEAST_DELAY)
        self.were_slower += (first > _SLOWER * second).tolist()
        self._delays += np.where(is_slow, first - second, 0).tolist()

    def delay_per_batch(self) -> float:
        """The seconds lost so far, spread over all batches."""
        return sum(self._delays) / max(self._batches, 1)

    def typical_delay(self) -> float | None:
        """In seconds, if first steps are much slower."""
        if len(self._delays) < _LEAST_TRIED or not _mostly(self._delays[:_DECIDING]):
            return None
        return median(delay for delay in self._delays if delay)


def _mostly(values: Sequence[float]) -> bool:
    return bool(2 * np.count_nonzero(values) > len(values))


class Runner:
    """One loader for all rows, so that no row's workers run ahead while another is timed."""

    def __init__(
        self, dataset: Any, step: Callable[[Any], Any], collate_fn: Any, workers: int
    ) -> None:
        self._step = step
        self._batches: list[list[int]] = []
        self.lead_in = 2 * workers  # batches that fill the prefetch queue before waits count
        self.accelerators = Accelerators()
        self.new_shapes = NewShapes()
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._batches,
            collate_fn=collate_fn,
            num_workers=workers,
            persistent_workers=workers > 0,
        )

    def run(self, batches: list[list[int]]) -> Array:
        """Seconds spent (waiting, in all) on each batch."""
        # Trailing batches keep the workers as busy at the end as they are in a real epoch.
        self._batches[:] = batches + (batches * self.lead_in)[: self.lead_in]
        times = []
        loader = start_loader(self._loader)
        for _ in batches:
            began = time.perf_counter()
            batch = next(loader)
            loaded = time.perf_counter()
            self._step(batch)
            self.accelerators.synchronize()
            times.append((loaded - began, time.perf_counter() - began))
        for _ in loader:
            pass
        self.accelerators = accelerators_in_use()
        self.accelerators.synchronize()  # the first step is the one that shows which they are
        return np.array(times)


class RowTimer:
    """One row's batches, in order of width, and what running some of them has shown."""

    def __init__(self, planner: Planner, bucket_size: int, runner: Runner) -> None:
        lengths = planner.lengths
        row, plans = plan_row(planner, bucket_size)
        pooled = [plan._batches for plan in plans[: max(_POOLED_SAMPLES // len(lengths), 1)]]
        sizes = np.concatenate([[0], *(batches.sizes for batches in pooled)])
        self._batches = Batches(np.concatenate([b.indices for b in pooled]), np.cumsum(sizes))
        terms = cost_terms(self._batches, lengths)
        self._order = np.argsort(widths(terms), kind="stable")
        self.terms = terms[self._order]
        self.runner = runner
        self._shapes = shapes(self.terms)
        self.row = replace(row, shapes=len(np.unique(shapes(terms[: row.batches]), axis=0)))
        self.mean_count = float(self._batches.sizes.mean())
        self.mean_length = float(lengths[pooled[0].indices].sum(axis=1, dtype=float).mean())
        # Importance sampling: batches are chosen by their likely cost, to cover a heavy tail.
        self._likely = self.terms @ guess_coefficients(self.terms)
        self._reach = np.cumsum(self._likely) / self._likely.sum()
        self._rng = np.random.default_rng(0)
        self._step_seconds = np.inf
        self.timed: list[tuple[float, int, float]] = []  # when, which batch, seconds
        self.turns: list[Array] = []  # each one's estimate of a mean batch: (waiting, in all)
        self.peak_memory: int | None = None
        self.out_of_memory = False

    def extremes(self) -> list[int]:
        """The batches that are greatest in some term. If any runs out of memory, they do."""
        tops = (np.flatnonzero(term == term.max()) for term in self.terms.T[1:])
        return sorted({int(top[self._likely[top].argmax()]) for top in tops})

    def start(self) -> None:
        """An untimed step, for whatever happens only once."""
        middle = len(self.terms) // 2
        self.runner.new_shapes.seen.add(self._shapes[middle].tobytes())
        self.run(np.array([middle]))
        self.timed.clear()

    def take_turn(self, seconds: float, phase: float) -> None:
        lead_in = self.runner.lead_in
        count = max(int(min(seconds / self._step_seconds - lead_in, 1000)), 1 + 2 * lead_in)
        points = (np.arange(count) + (phase + len(self.turns) * _GOLDEN) % 1) / count
        chosen = self._rng.permutation(np.searchsorted(self._reach[:-1], points))
        times = self.run(np.concatenate([self._rng.choice(len(self.terms), lead_in), chosen]))
        if times is not None:
            weights = self._likely.mean() / self._likely[chosen]
            self.turns.append(weights @ times[lead_in:] / count)
            delay = self.runner.new_shapes.delay_per_batch()
            self._step_seconds = max(self.turns[-1][1] + delay, 1e-9)

    def run(self, places: Array) -> Array | None:
        """Seconds spent (waiting, in all) on each of those batches, or None without memory."""
        if self.out_of_memory:
            return None
        accelerators = self.runner.accelerators  # any that this run finds have not been reset
        accelerators.reset_peaks()
        times = unless_out_of_memory(lambda: self._run_warm(places))
        if times is None:
            self.out_of_memory = True
            return None
        if accelerators.indices:
            self.peak_memory = max(self.peak_memory or 0, *accelerators.peaks())
        self._record(places, times)
        return times

    def _run_warm(self, places: Array) -> Array:
        """Of a batch that is run twice, the first loading and the second step count."""
        new_shapes = self.runner.new_shapes
        is_repeated = new_shapes.to_repeat(self._shapes[places])
        runs = np.where(is_repeated, 2, 1)
        times = self.runner.run(list(self._batches.as_lists(self._order[places.repeat(runs)])))
        last = runs.cumsum() - 1
        first = last - is_repeated
        stepping = times[:, 1] - times[:, 0]
        new_shapes.record(stepping[first[is_repeated]], stepping[last[is_repeated]])
        if not any(new_shapes.were_slower):
            self._record(places[is_repeated], times[first[is_repeated]])
        waiting = times[first, 0]
        return np.column_stack([waiting, waiting + stepping[last]])

    def _record(self, places: Array, times: Array) -> None:
        # With workers, a wait depends on the batches before, so it is no part of this one's cost.
        seconds = times[:, 1] - times[:, 0] if self.runner.lead_in else times[:, 1]
        now = time.perf_counter()
        self.timed += [(now, *pair) for pair in zip(places.tolist(), seconds, strict=True)]


def measure(timers: list[RowTimer], seconds: float) -> None:
    """Warm up, then give each row a short turn in each round, so that noise hits all alike."""
    shape = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f} of {total:g} s"
    with progress("Timing", seconds, delay=0, bar_format=shape) as bar:
        started: list[Runner] = []
        for timer in timers:
            if timer.runner not in started:
                timer.start()
                if not timer.out_of_memory:
                    started.append(timer.runner)
        began = time.perf_counter()
        rng = np.random.default_rng(0)

        def time_left() -> float:
            spent = time.perf_counter() - began
            bar.update(min(spent, seconds) - bar.n)
            return seconds - spent

        _try_extremes(timers)
        has_workers = bool(timers[0].runner.lead_in)
        rounds = _ROUNDS_WITH_WORKERS if has_workers else _ROUNDS
        least_turns = 2 if has_workers else 1  # the waits' variance needs two
        turn = time_left() / len(timers) / rounds
        while running := [timer for timer in timers if not timer.out_of_memory]:
            for place in rng.permutation(len(running)):
                count = sum(len(timer.timed) for timer in running)
                covered = all(len(one.turns) >= least_turns or one.out_of_memory for one in running)
                is_over = time_left() <= 0 and count in _ENOUGH_TIMINGS
                if covered and (is_over or count >= _ENOUGH_TIMINGS.stop):
                    return
                running[place].take_turn(turn, (place + 0.5) / len(running))


def _try_extremes(timers: list[RowTimer]) -> None:
    """Run each row's extreme batches, largest first.

    On a CPU, which has no peak to read, a batch is skipped if a larger one has passed.
    """
    trials = [(timer, place) for timer in timers for place in timer.extremes()]
    passed: list[Array] = []
    for timer, place in sorted(trials, key=lambda trial: -trial[0].terms[trial[1]].sum()):
        terms = timer.terms[place]
        needed = timer.runner.accelerators.indices or not any(
            (terms <= other).all() for other in passed
        )
        if needed and timer.run(np.array([place])) is not None:
            passed.append(terms)
