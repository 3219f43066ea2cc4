"""Ways to put samples in an order whose neighbours are alike in length, yet random.

Each `arrange` returns the order, shortest bucket first, and the edges that no batch may cross.
`shift`, from 0 to 1, says how far the cuts have moved in this epoch.
"""

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.arithmetic import Arithmetic
from seqbatch._plan.buckets.cuts import optimise_cuts

# NumPy shuffles pointer-sized integers twice as fast, in the same order, at the price of a copy.
_WORTH_WIDENING = range(512, 2**18)


class SortedSamples:
    """The eligible samples in ascending order of a key."""

    def __init__(self, key: Array, eligible: Array | None, typical: Array | None = None) -> None:
        """`typical` has the counts of an epoch, where they are not one for each."""
        self.indices = np.argsort(key, kind="stable").astype(np.int32)
        if eligible is not None:
            self.indices = self.indices[eligible[self.indices]]
        self.values = key[self.indices]
        self.typical = typical

    def select(self, selected: Array | None) -> tuple[Array, Array]:
        """The draws, which the caller may reorder, and their keys."""
        if selected is None:
            return self.indices.copy(), self.values
        kept = selected[self.indices]
        if kept.dtype != bool:
            kept = np.repeat(np.arange(len(kept), dtype=np.int32), kept)
        return self.indices[kept], self.values[kept]


def _ends(order: Array) -> Array:
    return np.array([0, len(order)])


def _shuffle_runs(rng: Generator, order: Array, starts: Array, stops: Array) -> None:
    several = stops - starts > 1
    for start, stop in zip(starts[several].tolist(), stops[several].tolist(), strict=True):
        run = order[start:stop]
        if stop - start in _WORTH_WIDENING:
            run[:] = rng.permutation(run.astype(np.intp))
        else:
            rng.shuffle(run)


def _break_ties(rng: Generator, order: Array, values: Array, cuts: Array) -> None:
    """Shuffle the runs of equal values that a cut divides. The order in others does not matter."""
    inner = cuts[1:-1]
    tied = np.unique(values[inner][values[inner] == values[inner - 1]])
    _shuffle_runs(rng, order, np.searchsorted(values, tied), np.searchsorted(values, tied, "right"))


def _shuffle_buckets(rng: Generator, order: Array, values: Array, cuts: Array) -> None:
    _break_ties(rng, order, values, cuts)
    _shuffle_runs(rng, order, cuts[:-1], cuts[1:])


def _caps_by_rank(caps: Array | int, indices: Array) -> Array | int:
    return caps if isinstance(caps, int) else np.sort(caps[indices])[::-1]


class FullSort:
    """A full sort, with ties broken at random."""

    def __init__(self, ranking: SortedSamples) -> None:
        self._ranking = ranking

    def arrange(self, rng: Generator, selected: Array | None, shift: float) -> tuple[Array, Array]:
        order, values = self._ranking.select(selected)
        edges = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1], [True]]))
        _shuffle_runs(rng, order, edges[:-1], edges[1:])
        return order, _ends(order)


class FixedBoundaries:
    """Buckets between the user's own boundaries, shuffled or not."""

    def __init__(
        self, ranking: SortedSamples, boundaries: tuple[float, ...], shuffle: bool
    ) -> None:
        self._ranking = ranking
        self._boundaries = boundaries
        self._shuffle = shuffle

    def arrange(self, rng: Generator, selected: Array | None, shift: float) -> tuple[Array, Array]:
        order, values = self._ranking.select(selected)
        bucket_edges = np.union1d(np.searchsorted(values, self._boundaries, "right"), _ends(order))
        if self._shuffle:
            _shuffle_runs(rng, order, bucket_edges[:-1], bucket_edges[1:])
        return order, bucket_edges


class ShiftingBuckets:
    """Buckets of one key, between optimised cuts that shift from epoch to epoch."""

    def __init__(
        self, ranking: SortedSamples, caps: Array | int, count: int, arithmetic: Arithmetic
    ) -> None:
        self._ranking = ranking
        self._step = caps if isinstance(caps, int) else 1
        indices, values = ranking.select(ranking.typical)
        self._cuts = optimise_cuts(values, _caps_by_rank(caps, indices), count, arithmetic)

    def buckets(self, rng: Generator, selected: Array | None, shift: float) -> tuple[Array, Array]:
        order, values = self._ranking.select(selected)
        cuts = self._cuts.draw(values, self._step, shift - 0.5)
        _shuffle_buckets(rng, order, values, cuts)
        return order, cuts

    def arrange(self, rng: Generator, selected: Array | None, shift: float) -> tuple[Array, Array]:
        order, _ = self.buckets(rng, selected, shift)
        return order, _ends(order)


class PairGrid:
    """For pairs: strips by one key, each cut into buckets by a second."""

    def __init__(
        self,
        strips: ShiftingBuckets,
        key: Array,
        caps: Array | int,
        count: int,
        typical: Array | None,
        arithmetic: Arithmetic,
    ) -> None:
        self._strips = strips
        self._key = key
        self._count = count
        self._step = caps if isinstance(caps, int) else 1
        draws = np.repeat(np.arange(len(key)), 1 if typical is None else typical)
        self._cuts = optimise_cuts(
            np.sort(key[draws]), _caps_by_rank(caps, draws), max(2, round(count**0.5)), arithmetic
        )

    def arrange(self, rng: Generator, selected: Array | None, shift: float) -> tuple[Array, Array]:
        order, edges = self._strips.buckets(rng, selected, shift)
        # Padding falls as 1/buckets within a strip, so the best share goes by the root of its size.
        shares = np.sqrt(np.diff(edges))
        counts = np.diff(np.rint(np.cumsum([0, *shares]) * self._count / shares.sum()))
        for number, count in enumerate(counts.astype(int).tolist()):
            strip = order[edges[number] : edges[number + 1]]
            strip[:] = strip[np.argsort(self._key[strip], kind="stable")]
            values = self._key[strip]
            cuts = self._cuts.draw(values, self._step, rng.uniform(-0.5, 0.5), max(count, 1))
            _shuffle_runs(rng, strip, cuts[:-1], cuts[1:])
            if number % 2 and self._step == 1:
                strip[:] = strip[::-1]  # snake order, so a batch that spans two strips pads little
        return order, _ends(order)


Bucketing = FullSort | FixedBoundaries | ShiftingBuckets | PairGrid
