"""Which samples an epoch draws: each of them once, or by weight.

`Counts` say how often each sample is drawn, or has been. A mask stands for counts of 0 and 1.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array

Counts = Array | None  # None: each sample once
# The golden ratio of a turn, in units of 2**-32, gives nearby epochs offsets that are far apart.
GOLDEN_TURN = 0x9E3779B9
_ONE = 32  # fractional bits: the sums are in fixed point, so that the bounds below are exact
_FEW_WEIGHTS = 32


class Selection:
    """Each eligible sample once, in every epoch."""

    identity: dict[str, Any] | None = None  # of the weights, where there are any
    has_copies = False

    def __init__(self, samples: int, eligible: Array | None) -> None:
        self.samples = samples
        self.eligible = eligible
        self.size = self.total(eligible)  # the draws in an epoch

    def total(self, counts: Counts) -> int:
        return self.samples if counts is None else int(counts.sum())

    def indices(self, counts: Counts) -> Array:
        everything = np.arange(self.samples, dtype=np.int32)
        return everything if counts is None else np.repeat(everything, counts)

    def counts(self, epoch: int) -> Counts:
        return self.eligible

    def bounding(self) -> Counts:
        """Draws whose nth costliest, in each bucket, is at least as costly as any epoch's."""
        return self.eligible

    def fewest_in(self, buckets: Array) -> Array:
        """The draws that every epoch has in each bucket. `buckets` has each sample's."""
        return np.bincount(buckets, self.eligible).astype(np.int64)

    def left(self, epoch: int, done: Array) -> Array:
        left: Array = ~done if self.eligible is None else self.eligible & ~done
        return left

    def tally(self, before: Array | None, indices: Array) -> Array:
        """What is done, once `indices` are too."""
        done = np.zeros(self.samples, bool) if before is None else before.copy()
        done[indices] = True
        return done

    def without(self, counts: Counts, dropped: int, rng: Generator) -> Array:
        """Leave out that many random draws."""
        kept = np.ones(self.samples, bool) if counts is None else counts.copy()
        chosen = self.indices(kept)[rng.choice(self.total(counts), dropped, replace=False)]
        samples, times = np.unique(chosen, return_counts=True)
        kept[samples] = kept[samples] - times
        return kept


@dataclass(frozen=True)
class Dues:
    """How many of an epoch's draws each sample is due."""

    epoch_size: int
    sha256: str  # of the weights
    whole: Array  # each sample's due, rounded down
    order: Array  # the samples, in the order in which their fractions are summed
    ends: Array  # those cumulative sums
    run_ends: Array  # where in `order` each run of one weight and bucket ends
    offset: int  # of the grid, in epoch 0
    has_copies: bool  # some sample is due more than one draw


def work_out_dues(
    weights: Array, size: int, keys: Array, buckets: Array | None, rng: Generator
) -> Dues:
    """A sample with a greater key needs more room in a batch. `buckets` are the user's own."""
    digest = hashlib.sha256(weights.astype("<f4").data).hexdigest()[:32]
    offset = int(rng.integers(1 << _ONE))
    order, run_ends = _order_by_weight(weights, size, keys, buckets, rng)

    dues = weights * (size / weights.sum())
    whole = (dues * (1 + 1e-12)).astype(np.int8 if dues.max() < 127 else np.int32)
    has_copies = bool(dues.max() > 1 + 1e-12)
    dues -= whole
    ends = np.maximum(dues, 0, out=dues)[order]
    np.cumsum(ends, out=ends)
    total = (size - int(whole.sum())) << _ONE
    last = np.searchsorted(ends, ends[-1])
    ends *= total / (ends[-1] or 1)
    ends = np.minimum(ends, total, out=ends).astype(np.int64)
    ends[last:] = total
    return Dues(size, digest, whole, order, ends, run_ends, offset, has_copies)


class WeightedSelection(Selection):
    """Each epoch's draws by weight, with systematic sampling.

    A sample's due is its expected number of draws. It gets the floor of that, plus at most one: the
    fractional parts are summed cumulatively, and a sample gets the extra draw if its interval holds
    a point of the grid offset + 0, 1, 2, ... The offset moves by the golden ratio in each epoch,
    which keeps the counts near their dues over any run of epochs.
    """

    def __init__(
        self, dues: Dues, eligible: Array | None, keys: Array, buckets: Array | None
    ) -> None:
        self.dues = dues
        self.samples = len(dues.whole)
        self.size = dues.epoch_size
        self.eligible = eligible
        self.identity = {"epoch_size": dues.epoch_size, "sha256": dues.sha256}
        self.has_copies = dues.has_copies
        self._keys = keys
        self._buckets = buckets

    def counts(self, epoch: int) -> Array:
        return self._first_counts if epoch == 0 else self._counts(epoch)

    @cached_property
    def _first_counts(self) -> Array:
        """The batcher keeps these anyway, as typical ones."""
        return self._counts(0)

    def _counts(self, epoch: int) -> Array:
        offset = (self.dues.offset + epoch * GOLDEN_TURN) % (1 << _ONE)
        return self._with_extras(_grid_points(self.dues.ends + offset))

    def left(self, epoch: int, done: Array) -> Array:
        return np.asarray(np.maximum(self.counts(epoch) - done, 0))

    def tally(self, before: Array | None, indices: Array) -> Array:
        done = np.bincount(indices, minlength=self.samples).astype(np.int32)
        return done if before is None else done + before

    def bounding(self) -> Counts:
        """From a run's costliest down, no offset gives more draws than the sum's ceiling."""
        run_ends = self.dues.ends[self.dues.run_ends - 1]
        passed = np.repeat(-run_ends, np.diff(self.dues.run_ends, prepend=0))
        passed += self.dues.ends
        extras = _grid_points(passed)
        extras[np.r_[0, self.dues.run_ends[:-1]]] -= -np.diff(run_ends, prepend=0) >> _ONE
        counts = self._with_extras(extras)
        surplus = int(counts.sum()) - self.size
        if surplus and self._buckets is None:  # an epoch has only so many, so the cheapest can go
            keys = self._keys[counts > 0]
            last = min(surplus, len(keys)) - 1
            keys.partition(last)
            cheap = np.flatnonzero(self._keys <= keys[last])
            cheap = cheap[np.argsort(self._keys[cheap], kind="stable")]
            counts[cheap] = np.diff(np.maximum(np.cumsum(counts[cheap]) - surplus, 0), prepend=0)
        return counts

    def fewest_in(self, buckets: Array) -> Array:
        extras = np.diff(self.dues.ends[self.dues.run_ends - 1], prepend=0) >> _ONE
        in_runs = np.bincount(buckets[self.dues.order[self.dues.run_ends - 1]], extras)
        return np.asarray(np.bincount(buckets, self.dues.whole) + in_runs, np.int64)

    def _with_extras(self, in_order: Array) -> Array:
        extras = np.empty(self.samples, np.int8)
        extras[self.dues.order] = in_order
        return np.asarray(np.add(self.dues.whole, extras, dtype=np.int32))


def _grid_points(places: Array) -> Array:
    """The grid points between each cumulative sum and the next. It overwrites `places`."""
    places >>= _ONE
    return np.diff(places.astype(np.int32), prepend=np.int32(0))


def _order_by_weight(
    weights: Array, size: int, keys: Array, buckets: Array | None, rng: Generator
) -> tuple[Array, Array]:
    """The samples by weight, bucket and key, and where each run of one weight and bucket ends.

    So each class gets its due to within one draw, from across its lengths. Each run loosens the
    bound on `len`, so weights that are too many to be classes play no part in the order.
    """
    order = rng.permutation(len(weights)).astype(np.int32)  # or ties would follow the dataset
    order = order[np.argsort(keys[order], kind="stable")]
    runs = np.zeros(len(weights), np.uint16) if buckets is None else buckets
    most = min(max(_FEW_WEIGHTS, math.isqrt(size)), len(weights) // 2)
    distinct = np.unique(weights[: 4 * most])  # which spares sorting them all, if all differ
    distinct = np.unique(weights) if len(distinct) <= most else distinct
    if 1 < len(distinct) <= most:
        runs = np.searchsorted(distinct, weights) * (int(runs.max()) + 1) + runs
    elif buckets is None:
        return order, np.array([len(order)])
    runs = runs.astype(np.min_scalar_type(runs.max()))[order]
    sizes = np.bincount(runs)
    return order[np.argsort(runs, kind="stable")], np.cumsum(sizes[sizes > 0])
