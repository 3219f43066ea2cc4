"""Get an epoch into no more batches than `len` allows."""

from collections.abc import Iterator

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches, place_among_equals
from seqbatch._plan.drawn.apart import separate
from seqbatch._plan.drawn.draw import Attempt, BatchCount, bounding_batches, draw
from seqbatch._plan.planner import Planner

_TIGHTNESS = (1, 1, 1, 1.25, 1.6, 2.5)  # of each attempt


def fit_epoch(
    planner: Planner, target: BatchCount, epoch: int, first: Batches | None = None
) -> Batches:
    """`first` is the first attempt, if it has been drawn already."""
    batches, fits = _by_tighter_draws(planner, target.count, epoch, first)
    if fits:
        return batches
    if target.drops and batches:
        return planner.minimum.drop_to(batches, target.count)
    if target.fallback is not None:
        return draw(planner, target.fallback)
    return _by_bounding_batches(planner, target.count, epoch)


def _by_tighter_draws(
    planner: Planner, count: int, epoch: int, first: Batches | None
) -> tuple[Batches, bool]:
    """Draw again with finer buckets. Gives the first that fits, or else the fewest batches."""
    attempts = [Attempt(epoch, *pair) for pair in enumerate(_TIGHTNESS)]
    fewest = None
    for attempt in [*attempts, Attempt.fully_sorted(epoch)]:
        batches = first if first and attempt is attempts[0] else draw(planner, attempt)
        if len(batches) <= count and planner.minimum.can_fill(batches):
            return batches, True
        fewest = min(fewest or batches, batches, key=len)
    return fewest or batches, False


def _by_bounding_batches(planner: Planner, count: int, epoch: int) -> Batches:
    """The last resort: `bounding_batches` has a place for every draw of every epoch."""
    batches = _fit_into_bounds(planner, planner.selection.indices(planner.selection.counts(epoch)))
    if planner.options.drop_last:
        batches = planner.minimum.drop_to(batches, count)
    rng = planner.random.apart_in_bounds(epoch)
    return separate(planner, batches, rng, count - len(batches))[0]


def _fit_into_bounds(planner: Planner, indices: Array) -> Batches:
    """Put the draws into the bounding batches by rank, so each replaces one that is no cheaper."""
    bounding = bounding_batches(planner)
    ranks = []
    for draws in (bounding.indices, indices):
        order = planner.arithmetic.argsort(planner.cost.keys[draws])[::-1]
        buckets = planner.minimum.bucket_of(draws)
        rank = np.empty(len(draws), np.int64)
        rank[order] = place_among_equals(buckets[order])
        ranks.append(buckets.astype(np.int64) << 32 | rank)
    _, places, poured = np.intersect1d(ranks[0], ranks[1], assume_unique=True, return_indices=True)
    assert len(poured) == len(indices)
    filled = np.full(len(bounding.indices), -1, np.int32)
    filled[places] = indices[poured]
    return Batches(filled, bounding.edges).only(filled >= 0)


def fit_rest(planner: Planner, target: BatchCount, epoch: int, left: Array) -> Batches:
    """The draws that are `left`, with some that are done where the minimum needs them."""
    rng = planner.random.repeats_in_rest(epoch)
    selection = planner.selection
    minimum = planner.minimum
    more = 1
    while True:
        drawn = []
        for batches in _attempts_at_rest(planner, target, epoch, left):
            in_buckets = np.bincount(minimum.bucket_of(batches.indices))
            room = min(minimum.most_batches(in_buckets), target.count)
            if planner.whole_steps(len(batches)) <= room and minimum.can_fill(batches):
                return batches
            drawn.append(batches)
            may_repeat = not minimum.applies and len(drawn) > 1
            if may_repeat and len(fewest := min(drawn, key=len)) <= target.count:
                return fewest
        if planner.options.drop_last:
            count = room // planner.world_size * planner.world_size
            return minimum.drop_to(min(drawn, key=len), count)
        done = selection.indices(selection.left(epoch, left))
        left = selection.tally(left, rng.permutation(done)[:more])
        more += -(-more // 4)


def _attempts_at_rest(
    planner: Planner, target: BatchCount, epoch: int, left: Array
) -> Iterator[Batches]:
    yield draw(planner, Attempt(epoch), left)
    yield draw(planner, Attempt.fully_sorted(epoch), left)
    whole = fit_epoch(planner, target, epoch)  # a part of it cannot be longer than `len`
    yield whole.only(place_among_equals(whole.indices) < left[whole.indices])
