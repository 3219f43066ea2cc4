"""Draw one epoch's padded batches: put the samples in buckets, then cut those by the caps.

For pairs, a trial chooses among bucketing by their sum, by one column, and by a grid of two. The
planner never sorts by length plus noise, an area that US patent 11,915,685 touches.
"""

import math

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.arithmetic import Arithmetic
from seqbatch._plan.batches import Batches, even_edges, greedy_edges
from seqbatch._plan.buckets.bucketing import (
    Bucketing,
    FixedBoundaries,
    FullSort,
    PairGrid,
    ShiftingBuckets,
    SortedSamples,
)
from seqbatch._plan.cost import Cost
from seqbatch._plan.selection import Counts, Selection

_TRIAL_SAMPLES = 20_000

# How to bucket pairs: the key's column (None for the sum), and for a grid the second column and
# how much finer than square the first is cut.
_Pairing = tuple[int | None, int | None, float]


class BucketBatcher:
    def __init__(
        self, lengths: Array, cost: Cost, selection: Selection, arithmetic: Arithmetic
    ) -> None:
        self._arithmetic = arithmetic
        self._lengths = lengths
        self._costs = cost.table
        self._caps = cost.caps
        self._eligible = selection.eligible
        self._samples = selection.size
        self._typical = selection.counts(0) if selection.identity else None
        options = cost.options
        self._options = options
        self.fewest_batches = self._count_fewest_batches()
        self.bucket_size = self._bucket_size()
        self._count = self._bucket_count()
        self._pairing = self._choose_pairing()
        self._bucketing = self._make_bucketing(self._count)
        by_size = options.max_tokens is None
        if options.boundaries is not None and options.drop_last:
            self.has_constant_count = not options.shuffle
        else:
            one_sort = isinstance(self._bucketing, FullSort) and cost.table.shape[1] == 1
            self.has_constant_count = by_size or one_sort or not options.shuffle

    def draw(
        self, rng: Generator, shift: float, selected: Counts = None, tightness: float = 1
    ) -> Batches:
        """Batches of the samples in `selected`, with `tightness` times as many buckets."""
        bucketing = self._bucketing
        if tightness > 1:
            bucketing = self._make_bucketing(
                math.ceil(min(self._count * tightness, self.fewest_batches))
            )
        if tightness == math.inf and self._options.boundaries is not None:
            bucketing = FixedBoundaries(self._by_length(), self._options.boundaries, shuffle=False)
        order, bucket_edges = bucketing.arrange(rng, selected, shift)
        return _cut(order, bucket_edges, self._caps, longest_first=not self._options.shuffle)

    def _drawn(self, values: Array) -> Array:
        """From a value for each sample, one for each draw of a typical epoch."""
        if self._typical is not None:
            return np.repeat(values, self._typical)
        return values if self._eligible is None else values[self._eligible]

    def _count_fewest_batches(self) -> int:
        if isinstance(self._caps, int):
            return max(1, -(-self._samples // self._caps))
        caps = self._drawn(self._caps)
        return max(1, math.ceil(np.reciprocal(caps, dtype=np.float32).sum(dtype=float) - 1e-3))

    def _bucket_size(self) -> float:
        options = self._options
        count = options.num_buckets or round(math.sqrt(self.fewest_batches))
        return options.bucket_size or max(1, math.ceil(self._samples / count))

    def _bucket_count(self) -> int:
        if self._options.batch_size == 1:
            return 1  # nothing to pad
        if self._options.num_buckets is not None:
            return self._options.num_buckets
        if self.bucket_size >= self._samples:
            return 1
        if self.bucket_size <= (self._options.batch_size or 1):
            return self.fewest_batches
        return max(1, round(self._samples / self.bucket_size))

    def _by_length(self) -> SortedSamples:
        return SortedSamples(self._lengths[:, 0], self._eligible)

    def _make_bucketing(self, count: int) -> Bucketing:
        options = self._options
        if not options.shuffle:
            return FixedBoundaries(
                self._evaluation_ranking(), options.boundaries or (), shuffle=False
            )
        if options.boundaries is not None:
            return FixedBoundaries(self._by_length(), options.boundaries, shuffle=True)
        if count == 1 and self.fewest_batches > 1:
            return FixedBoundaries(self._by_length(), (), shuffle=True)
        if count >= self.fewest_batches and self._pairing[1] is None:
            return FullSort(SortedSamples(_key(self._costs, self._pairing[0]), self._eligible))
        count = min(count, self.fewest_batches)
        return _for_pairing(
            self._pairing,
            self._costs,
            self._caps,
            count,
            self._arithmetic,
            self._eligible,
            self._typical,
        )

    def _evaluation_ranking(self) -> SortedSamples:
        """Reversed, this is longest first, then by later columns, then by index."""
        ranking = self._by_length()
        indices = ranking.indices
        ranking.indices = indices[np.lexsort([-indices, *self._lengths[indices].T[::-1]])]
        return ranking

    def _choose_pairing(self) -> _Pairing:
        """For pairs, try each shape on a sample and keep the one that wastes least."""
        options = self._options
        fixed = not options.shuffle or options.boundaries is not None
        if self._costs.shape[1] == 1 or fixed or min(self._count, self.fewest_batches) == 1:
            return (0, None, 1)
        rng = np.random.default_rng(0)
        chosen = self._drawn(np.arange(len(self._costs)))
        chosen = rng.choice(chosen, min(len(chosen), _TRIAL_SAMPLES), replace=False)
        lengths = self._costs[chosen]
        caps = self._caps if isinstance(self._caps, int) else self._caps[chosen]
        count = max(2, min(self._count, self.fewest_batches * len(chosen) // self._samples))

        def padding(pairing: _Pairing) -> float:
            bucketing = _for_pairing(pairing, lengths, caps, count, self._arithmetic)
            drawn = [_cut(*bucketing.arrange(rng, None, shift), caps) for shift in (0.2, 0.5, 0.8)]
            return sum(len(batches) * batches.padded_sizes(lengths).sum() for batches in drawn)

        first, second = np.argsort(-lengths.std(axis=0), kind="stable")[:2].tolist()
        pairings: list[_Pairing] = [(None, None, 1), (first, None, 1)]
        pairings += [(first, second, fineness) for fineness in (0.8, 1.25, 2) if count >= 4]
        return min(pairings, key=padding)


def _key(lengths: Array, column: int | None) -> Array:
    if column is not None:
        return lengths[:, column]
    total: Array = lengths.sum(axis=1, dtype=np.float64 if lengths.dtype.kind == "f" else np.int64)
    return total.astype(np.uint16) if total.dtype.kind == "i" and total.max() < 2**16 else total


def _for_pairing(
    pairing: _Pairing,
    lengths: Array,
    caps: Array | int,
    count: int,
    arithmetic: Arithmetic,
    eligible: Counts = None,
    typical: Counts = None,
) -> Bucketing:
    first, second, fineness = pairing
    ranking = SortedSamples(_key(lengths, first), eligible, typical)
    if second is None:
        return ShiftingBuckets(ranking, caps, count, arithmetic)
    strips = ShiftingBuckets(ranking, caps, max(2, round(count**0.5 * fineness)), arithmetic)
    return PairGrid(strips, _key(lengths, second), caps, count, typical, arithmetic)


def _cut(
    order: Array, bucket_edges: Array, caps: Array | int, longest_first: bool = False
) -> Batches:
    # Greedy cutting works down from the longest, so that the one short batch holds short samples.
    if longest_first or not isinstance(caps, int):
        order = order[::-1]
        bucket_edges = len(order) - bucket_edges[::-1]
    if isinstance(caps, int):
        return Batches(order, even_edges(bucket_edges, caps))
    return Batches(order, greedy_edges(bucket_edges, caps[order]))
