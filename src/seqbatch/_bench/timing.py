"""Estimate the time of a whole epoch from a few of its batches, run through a DataLoader."""

import gc
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from seqbatch._plan.lengths import Array
from seqbatch._plan.result import BatchPlan

_GOLDEN = 0.6180339887  # successive multiples fill the gaps that the earlier ones left


class Runner:
    """One loader for all rows, so that no row's workers run ahead while another is timed."""

    def __init__(
        self, dataset: Any, step: Callable[[Any], Any], collate_fn: Any, workers: int
    ) -> None:
        self._step = step
        self._batches: list[list[int]] = []
        self.lead_in = 2 * workers  # batches that fill the prefetch queue before timing starts
        self._loader = DataLoader(
            dataset,
            batch_sampler=self._batches,
            collate_fn=collate_fn,
            num_workers=workers,
            persistent_workers=workers > 0,
            generator=torch.Generator(),
        )

    def run(self, batches: list[list[int]]) -> Array:
        """Seconds spent (waiting, in all) on each batch."""
        # Trailing batches keep the workers as busy at the end as they are in a real epoch.
        self._batches[:] = batches + (batches * self.lead_in)[: self.lead_in]
        times, loader = [], iter(self._loader)
        for _ in batches:
            began = time.perf_counter()
            batch = next(loader)
            loaded = time.perf_counter()
            self._step(batch)
            _synchronize()
            times.append((loaded - began, time.perf_counter() - began))
        for _ in loader:
            pass
        return np.array(times)


def _synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    elif torch.backends.mps.is_available():
        torch.mps.synchronize()


class Meter:
    """One row's measurements. Each round gives an unbiased estimate of its epoch."""

    def __init__(self, plan: BatchPlan, lengths: Array, runner: Runner) -> None:
        self._batches, self._runner = plan._batches, runner
        padded, real = self._batches.padded_sizes(lengths), self._batches.real_sizes(lengths)
        self._costliest = int(padded.argmax())
        # A step has a fixed cost, one for its padded size and one for loading its real size.
        # Batches are chosen in proportion to that guess, so that a heavy tail gets its due.
        guess = 1 + padded / (padded.mean() or 1) + real / (real.mean() or 1)
        self._order = np.argsort(padded / self._batches.sizes, kind="stable")
        self._chances = guess / guess.sum()
        self._rng = np.random.default_rng(0)
        self._step_seconds = 1.0
        self.epochs: list[Array] = []  # (waiting, in all) seconds
        self.peak_memory: int | None = None
        self.out_of_memory = False

    def warm_up(self) -> None:
        """The costliest batch first: if any runs out of memory, that one does."""
        times = self._run(np.array([self._costliest, self._order[len(self._order) // 2]]))
        if times is not None:
            self._step_seconds = times[1, 1]

    def time_round(self, seconds: float) -> None:
        lead_in = self._runner.lead_in
        count = int(
            np.clip(seconds / self._step_seconds - lead_in, 1 + 2 * lead_in, len(self._order))
        )
        points = (np.arange(count) + (0.5 + len(self.epochs) * _GOLDEN) % 1) / count
        places = np.searchsorted(np.cumsum(self._chances[self._order])[:-1], points)
        chosen = self._rng.permutation(self._order[places])
        times = self._run(np.concatenate([self._rng.choice(self._order, lead_in), chosen]))
        if times is not None:
            self.epochs.append((times[lead_in:] / self._chances[chosen, None]).mean(axis=0))
            self._step_seconds = times[:, 1].mean()

    def _run(self, numbers: Array) -> Array | None:
        if self.out_of_memory:
            return None
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()
        try:
            times = self._runner.run(list(self._batches.as_lists(numbers)))
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            self.out_of_memory = True
        if self.out_of_memory:  # here the exception no longer holds the failed step's tensors
            gc.collect()
            torch.cuda.empty_cache()
            return None
        if torch.cuda.is_initialized():
            self.peak_memory = max(self.peak_memory or 0, torch.cuda.max_memory_allocated())
        return times


def _is_out_of_memory(error: Exception) -> bool:
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed")
    known = isinstance(error, MemoryError | torch.cuda.OutOfMemoryError)
    return known or any(sign in str(error).lower() for sign in signs)
