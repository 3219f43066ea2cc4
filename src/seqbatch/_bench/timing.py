"""Time a few batches of each row, in turns, through a DataLoader."""

import gc
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from seqbatch._arrays import Array
from seqbatch._bench.model import cost_terms, guess_coefficients, widths
from seqbatch._bench.noise import Timings
from seqbatch._messages import progress
from seqbatch._plan.batches import Batches
from seqbatch._plan.result import BatchPlan
from seqbatch._samples.reading import start_loader

_GOLDEN = 0.6180339887  # successive multiples fill the gaps that the earlier ones left
_ROUNDS = 200  # aimed for; a slow step gets fewer
_ROUNDS_WITH_WORKERS = 10  # each turn must first fill their queue
_ENOUGH_TIMINGS = range(12, 50_000)
_POOLED_SAMPLES = 500_000  # a row's batches come from as many epochs as hold this many


class Runner:
    """One loader for all rows, so that no row's workers run ahead while another is timed."""

    def __init__(
        self, dataset: Any, step: Callable[[Any], Any], collate_fn: Any, workers: int
    ) -> None:
        self._step = step
        self._batches: list[list[int]] = []
        self.lead_in = 2 * workers  # batches that fill the prefetch queue before waits count
        self.gpus: list[int] = []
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
            self._synchronize()
            times.append((loaded - began, time.perf_counter() - began))
        for _ in loader:
            pass
        self.gpus = _gpus_in_use()
        self._synchronize()  # the first step is the one that shows which they are
        return np.array(times)

    def _synchronize(self) -> None:
        for gpu in self.gpus:
            torch.cuda.synchronize(gpu)
        if torch.backends.mps.is_available():
            torch.mps.synchronize()


def _gpus_in_use() -> list[int]:
    """Asking the allocator, unlike synchronising, makes no context on the others."""
    if not torch.cuda.is_initialized():
        return []
    used = [gpu for gpu in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(gpu)]
    return used or [torch.cuda.current_device()]


class RowTimer:
    """One row's batches, in order of width, and what running some of them has shown."""

    def __init__(self, plans: Sequence[BatchPlan], lengths: Array, runner: Runner) -> None:
        pooled = [plan._batches for plan in plans[: max(_POOLED_SAMPLES // len(lengths), 1)]]
        sizes = np.concatenate([[0], *(batches.sizes for batches in pooled)])
        self._batches = Batches(np.concatenate([b.indices for b in pooled]), np.cumsum(sizes))
        terms = cost_terms(self._batches, lengths)
        self._order = np.argsort(widths(terms), kind="stable")
        self.terms, self.runner = terms[self._order], runner
        self.mean_count = float(self._batches.sizes.mean())
        self.mean_length = float(lengths[pooled[0].indices].sum(axis=1, dtype=float).mean())
        # Batches are chosen in proportion to their likely cost, so that a heavy tail gets its due.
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
        self.run(np.array([len(self.terms) // 2]))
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
            self._step_seconds = max(self.turns[-1][1], 1e-9)

    def run(self, places: Array) -> Array | None:
        if self.out_of_memory:
            return None
        for gpu in self.runner.gpus:
            torch.cuda.reset_peak_memory_stats(gpu)
        try:
            times = self.runner.run(list(self._batches.as_lists(self._order[places])))
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            self.out_of_memory = True
        if self.out_of_memory:  # here the exception no longer holds the failed step's tensors
            gc.collect()
            torch.cuda.empty_cache()
            return None
        for gpu in self.runner.gpus:
            self.peak_memory = max(self.peak_memory or 0, torch.cuda.max_memory_allocated(gpu))
        # With workers, a wait depends on the batches before, so it is no part of this one's cost.
        seconds = times[:, 1] - times[:, 0] * bool(self.runner.lead_in)
        now = time.perf_counter()
        self.timed += [(now, *pair) for pair in zip(places.tolist(), seconds, strict=True)]
        return times


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed")
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(sign in str(error).lower() for sign in signs)


def measure(timers: list[RowTimer], seconds: float) -> None:
    """Warm up, then give each row a short turn in each round, so that noise hits all alike."""
    shape = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with progress("Timing", seconds, delay=0, bar_format=shape) as bar:
        started: list[Runner] = []
        for timer in timers:
            if timer.runner not in started:
                timer.start()
                started += [timer.runner] * (not timer.out_of_memory)
        began, rng = time.perf_counter(), np.random.default_rng(0)

        def time_left() -> float:
            spent = time.perf_counter() - began
            bar.update(min(spent, seconds) - bar.n)
            return seconds - spent

        _try_extremes(timers)
        workers = bool(timers[0].runner.lead_in)
        turn = time_left() / len(timers) / (_ROUNDS_WITH_WORKERS if workers else _ROUNDS)
        while running := [timer for timer in timers if not timer.out_of_memory]:
            for place in rng.permutation(len(running)):
                count = sum(len(timer.timed) for timer in running)
                covered = all(len(m.turns) > workers or m.out_of_memory for m in running)
                is_over = time_left() <= 0 and count in _ENOUGH_TIMINGS
                if covered and (is_over or count >= _ENOUGH_TIMINGS.stop):
                    return
                running[place].take_turn(turn, (place + 0.5) / len(running))


def _try_extremes(timers: list[RowTimer]) -> None:
    """Largest first. Where no peak of memory is to be read, one that passes vouches for less."""
    trials = [(timer, place) for timer in timers for place in timer.extremes()]
    passed: list[Array] = []
    for timer, place in sorted(trials, key=lambda trial: -trial[0].terms[trial[1]].sum()):
        terms = timer.terms[place]
        needed = timer.runner.gpus or not any((terms <= other).all() for other in passed)
        if needed and timer.run(np.array([place])) is not None:
            passed.append(terms)


def timings_of(timers: list[RowTimer]) -> Timings:
    table = np.array([(row, *entry) for row, timer in enumerate(timers) for entry in timer.timed])
    row, _, batch, seconds = table[np.argsort(table[:, 1], kind="stable")].T
    return Timings(row.astype(np.int64), batch.astype(np.int64), seconds)
