"""Bin packing: batches in which the sum of the lengths is capped.

One loop fills the bins. Python runs it as it is, and for many samples Numba compiles it.
"""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._kernels import host
from seqbatch._kernels.kernel import require_close, warn_of_failure
from seqbatch._plan.batches import Batches
from seqbatch._plan.buckets.bucketing import FullSort, SortedSamples
from seqbatch._plan.cost import Cost
from seqbatch._plan.lengths import MAX_LENGTH
from seqbatch._plan.selection import Counts, Selection

Loop = Callable[..., None]

_LEAST_TO_COMPILE = 300_000  # with fewer samples, compiling takes longer than several epochs do
_SIGNATURE = "void(float64[::1], float64, int64[::1], float64, int32[::1], int32[::1], int32[::1])"


class BinBatcher:
    def __init__(self, cost: Cost, selection: Selection) -> None:
        self._costs = cost.table[:, 0]
        self._budget = cost.budget
        self._shuffle = cost.options.shuffle
        self._sorted = FullSort(SortedSamples(self._costs, selection.eligible))
        self.has_constant_count = not self._shuffle

    def draw(
        self, rng: Generator, shift: float, selected: Counts = None, tightness: float = 1
    ) -> Batches:
        """Bins of the `selected` samples. Greater `tightness` chooses fewer of them at random."""
        order, _ = self._sorted.arrange(rng, selected, shift)
        values = self._costs[order]
        if self._shuffle and tightness < math.inf:
            reserve = float(values[len(values) // 10]) * tightness
            ranks, edges = fill(values, self._budget, rng.permutation(len(values)), reserve)
        else:
            ranks, edges = fill(values, self._budget, np.zeros(0, np.int64), 0)
        return Batches(order[ranks], edges)


def fill(values: Array, budget: float, shuffled: Array, reserve: float) -> tuple[Array, Array]:
    """Open each bin with the longest sample left, add random ones, close with the best fits.

    Random samples stop while `reserve` is still free, so that an exact fit is likely to exist.
    Takes ascending `values`; returns their ranks in bin order, and the bins' edges.
    """
    is_worth_it = len(values) >= _LEAST_TO_COMPILE and budget <= MAX_LENGTH  # so float64 is exact
    loop = compiled_loop() if is_worth_it and host.why_no_numba() is None else None
    return fill_by(loop, values, budget, shuffled, reserve)


def fill_by(
    loop: Loop | None, values: Array, budget: float, shuffled: Array, reserve: float
) -> tuple[Array, Array]:
    """By the compiled `loop`, or without one in Python."""
    count = len(values)
    below = np.arange(count + 1, dtype=np.int32)
    taken = np.empty(count, np.int32)
    sizes = np.zeros(count, np.int32)
    if loop is None:
        _fill_bins(values.data, budget, shuffled.data, reserve, below.data, taken.data, sizes.data)
    else:
        if len(shuffled) and not 0 <= shuffled.min() <= shuffled.max() < count:
            raise ValueError("The bin-packing loop needs ranks of the values to take in turn.")
        loop(values.astype(np.float64), budget, shuffled, reserve, below, taken, sizes)
    return taken, np.concatenate([[0], sizes[: np.count_nonzero(sizes)].cumsum(dtype=np.int64)])


@cache
def compiled_loop() -> Loop | None:
    """None if Numba fails. Compiling takes about a second, so the code is not kept on disk."""
    case = np.arange(40) // 3, 20, np.arange(40, dtype=np.int64) * 7 % 40, 2.0
    try:
        from numba import extending, njit

        extending.overload(bisect_right)(lambda values, limit: _bisect_by_numpy)
        loop: Loop = njit(_SIGNATURE, nogil=True)(_fill_bins)
        for found, expected in zip(fill_by(loop, *case), fill_by(None, *case), strict=True):
            require_close(found, expected, 0)
    except Exception as error:  # a compiler, or a Numba that we do not know, raises all sorts
        warn_of_failure("bin-packing", error)
        return None
    return loop


def _bisect_by_numpy(values, limit):  # type: ignore[no-untyped-def]  # Numba compares signatures
    return np.searchsorted(values, limit, side="right")


def _fill_bins(
    values: Any, budget: float, shuffled: Any, reserve: float, below: Any, taken: Any, sizes: Any
) -> None:
    """Writes the ranks in bin order to `taken`, and each bin's count to `sizes`.

    `below` is a union-find table that starts as 0, 1, 2 and so on. `below[rank + 1]` leads to the
    nearest unused rank at or under `rank`, plus one; 0 is none.
    """

    def longest_within(slot: int) -> int:
        while below[slot] != slot:
            below[slot] = below[below[slot]]
            slot = below[slot]
        return slot - 1

    count = 0
    turn = 0  # the first unused place in `shuffled`
    bins = 0
    while count < len(values):
        first = count
        rank = longest_within(len(values))
        room = budget
        is_random = True
        while rank >= 0:
            taken[count] = rank
            below[rank + 1] = rank
            count += 1
            room -= values[rank]
            while turn < len(shuffled) and below[shuffled[turn] + 1] != shuffled[turn] + 1:
                turn += 1
            if turn == len(shuffled) or values[shuffled[turn]] > room - reserve:
                is_random = False
            rank = shuffled[turn] if is_random else longest_within(bisect_right(values, room))
        sizes[bins] = count - first
        bins += 1
