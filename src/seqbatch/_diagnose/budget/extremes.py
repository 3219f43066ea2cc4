"""Which batches to run, out of all that a budget allows."""

from itertools import pairwise

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._diagnose.budget.costs import Costs

_BANDS = 4  # of counts, between the batch of the longest samples and the most numerous one
_FULL = 0.98  # of the most that any batch in a band spends
_SMALL_BATCHES = 4


class Samples:
    """A dataset's lengths. Each batch is an array of indices."""

    def __init__(self, lengths: Array, longest: tuple[float, ...]) -> None:
        self.lengths = lengths
        self._sizes = (lengths / np.maximum(longest, 1e-300)).sum(axis=1)
        self.longest_first = np.argsort(-self._sizes, kind="stable")

    def two_short(self) -> Array:
        """The two shortest samples that are not empty, if there are any."""
        return self.longest_first[: np.count_nonzero(self._sizes) or None][-2:]

    def longest_in_each_column(self) -> Array:
        """The longest sample of each column. At least two, as batch norm cannot train on one."""
        return self._batch_of(self.longest_first, max(self.lengths.shape[1], 2))

    def small_batches(self) -> list[Array]:
        """Across the lengths, and none larger than the two longest samples."""
        falling = self._sizes[self.longest_first]
        shortest = max(falling[-min(len(falling), 4)], falling[0] / 1000)
        sizes = np.linspace(shortest**0.5, falling[0] ** 0.5, _SMALL_BATCHES, endpoint=False) ** 2
        batches = []
        for size in sizes:
            count = 4 if size < falling[0] / 4 else 2
            first = min(int((falling > size).sum()), max(len(falling) - count, 0))
            batches.append(self.longest_first[first : first + count])
        return batches

    def extremes(self, costs: Costs, budget: float) -> list[Array]:
        """For counts from the least to the most, the longest samples that a batch may then hold."""
        own = costs.of(self.lengths[self.longest_first])
        total = len(own)
        fitting = budget * (1 + 1e-12) // np.maximum(own, budget / total / 2)  # despite rounding
        caps = np.clip(fitting, 1, total)
        # For each sample, the count and total cost of the fullest batch in which it is costliest.
        order = np.argsort(-own, kind="stable")
        counts = np.minimum(caps[order], np.arange(total, 0, -1)).astype(np.int64)
        counts = counts[: counts.argmax() + 1]
        spent = counts * own[order[: len(counts)]]
        chosen = {counts[0], counts[-1]}
        edges = np.searchsorted(counts, np.geomspace(counts[0], counts[-1], _BANDS + 1), "right")
        for start, end in pairwise(edges):
            if start < end:
                is_full = spent[start:end] >= _FULL * spent[start:end].max()
                chosen.add(counts[start + is_full.argmax()])
        return [
            self._batch_of(self.longest_first[caps >= count], count) for count in sorted(chosen)
        ]

    def _batch_of(self, allowed: Array, count: int) -> Array:
        """Of pairs, the longest in each column may be different samples."""
        tops = allowed[self.lengths[allowed].argmax(axis=0)]
        return np.array(list(dict.fromkeys([*tops, *allowed[:count]]))[:count])
