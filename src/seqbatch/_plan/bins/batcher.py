"""Draw one epoch's bins: batches in which the sum of the lengths is capped."""

import math

import numpy as np
from numpy.random import Generator

from seqbatch._plan.batches import Batches
from seqbatch._plan.bins.fill import fill
from seqbatch._plan.buckets.bucketing import FullSort, SortedSamples
from seqbatch._plan.cost import Cost
from seqbatch._plan.select import Counts, Selection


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
