"""Draw one epoch's packed batches, in which the sum of lengths is capped."""

import math
from bisect import bisect_right

import numpy as np
from numpy.random import Generator

from seqbatch._plan.batches import Batches
from seqbatch._plan.caps import column_budgets, eligible_samples
from seqbatch._plan.layouts import Ranking, Sorted
from seqbatch._plan.lengths import Array
from seqbatch._plan.options import Options


class BinBatcher:
    def __init__(self, lengths: Array, options: Options) -> None:
        if lengths.shape[1] != 1:
            raise ValueError(
                f"BinPackSampler takes one length for each sample, but lengths has shape "
                f"{lengths.shape}. Pass their sum: numpy.sum(lengths, axis=1)."
            )
        self.lengths = lengths
        self.eligible = eligible_samples(lengths, options)
        self.steady = not options.shuffle
        self._shuffle = options.shuffle
        self._sorted = Sorted(Ranking(lengths[:, 0], self.eligible))
        self._budget = column_budgets(options, 1)[0][1]
        if lengths.dtype.kind != "f":
            self._budget = math.floor(self._budget)
        elif (lengths % 2**-10).any():
            self._budget *= 1 - 1e-10  # the sum must fit in whatever order it is taken

    def draw(
        self, rng: Generator, phase: float, keep: Array | None = None, tightness: float = 1
    ) -> Batches:
        """Bins of the samples in `keep`. Greater `tightness` chooses fewer of them at random."""
        order, _ = self._sorted.arrange(rng, keep, phase)
        values = self.lengths[order, 0]
        if self._shuffle and tightness < math.inf:
            reserve = float(values[len(values) // 10]) * tightness
            ranks, edges = _fill(values, self._budget, rng.permutation(len(values)), reserve)
        else:
            ranks, edges = _fill(values, self._budget, np.zeros(0, np.int64), 0)
        return Batches(order[ranks], edges)

    def costs(self, batches: Batches) -> Array:
        return batches.real_sizes(self.lengths)


def _fill(values: Array, budget: float, shuffled: Array, reserve: float) -> tuple[Array, Array]:
    """Open each bin with the longest sample left, add random ones, close with the best fits.

    Random samples stop while `reserve` is still free, so that an exact fit is likely to exist.
    Takes ascending `values`; returns their ranks in bin order, and the bins' edges.
    """
    length_at, queue = values.data, shuffled.data
    # below[rank + 1] leads to the nearest unused rank at or under `rank`, plus one; 0 is none.
    below = np.arange(len(values) + 1, dtype=np.int32).data
    taken = np.empty(len(values), np.int32)
    taken_at, count, turn, edges = taken.data, 0, 0, [0]

    def longest_within(slot: int) -> int:
        while below[slot] != slot:
            below[slot] = below[below[slot]]
            slot = below[slot]
        return slot - 1

    while count < len(values):
        rank, room, random = longest_within(len(values)), budget, True
        while rank >= 0:
            taken_at[count], below[rank + 1] = rank, rank
            count += 1
            room -= length_at[rank]
            while turn < len(queue) and below[queue[turn] + 1] != queue[turn] + 1:
                turn += 1
            random = random and turn < len(queue) and length_at[queue[turn]] <= room - reserve
            rank = queue[turn] if random else longest_within(bisect_right(length_at, room))
        edges.append(count)
    return taken, np.array(edges)
