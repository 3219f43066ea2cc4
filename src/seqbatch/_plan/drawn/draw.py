"""Draw an epoch's batches, and by a few such trials choose the number that every epoch has."""

import math
from dataclasses import dataclass

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches
from seqbatch._plan.drawn.apart import separate
from seqbatch._plan.drawn.resize import fewest_batches
from seqbatch._plan.planner import Planner
from seqbatch._plan.selection import GOLDEN_TURN

_TRIAL_SAMPLES = 400_000  # trial epochs stop after about this many samples
_NOTHING = Batches(np.zeros(0, np.int32), np.zeros(1, np.int64))


@dataclass(frozen=True)
class Attempt:
    epoch: int
    number: int = 0
    tightness: float = 1  # more gives fewer batches, which are less random

    @classmethod
    def fully_sorted(cls, epoch: int) -> "Attempt":
        return cls(epoch, tightness=math.inf)


def draw(planner: Planner, attempt: Attempt, left: Array | None = None) -> Batches:
    """Of the whole epoch, or of the draws that are `left` of it."""
    rng = planner.random.attempt(attempt.epoch, attempt.number)
    selection = planner.selection
    selected = selection.counts(attempt.epoch) if left is None else left
    draws = selection.total(selected)
    dropped = planner.to_drop(draws)
    if dropped == draws:
        return _NOTHING
    if dropped:
        selected = selection.without(selected, dropped, rng)
    turns = (attempt.epoch + attempt.number) * GOLDEN_TURN % 2**32
    shift = (planner.random.first_shift().random() + turns / 2**32) % 1
    batches = planner.batcher.draw(rng, shift, selected, attempt.tightness)
    batches = planner.minimum.without_unfillable(batches)
    # Keeping sets apart may need more batches, which must be known before they are counted.
    still_to_split = planner.whole_steps(len(batches)) - len(batches)
    most_added = math.inf if planner.options.max_tokens else still_to_split
    return separate(planner, batches, rng, most_added)[0] if most_added else batches


@dataclass(frozen=True)
class BatchCount:
    count: int  # on all ranks together
    fallback: Attempt | None = None  # one that is known to fit, and serves for any epoch
    drops: bool = False  # the minimum allows fewer batches than the caps need


def count_batches(planner: Planner, first: Batches) -> BatchCount:
    """`first` is the first attempt at epoch 0."""
    trials = _trial_counts(planner, first)
    usual = _usual_count(planner, trials)
    if planner.minimum.applies and not planner.drops_to_full_steps:
        return _count_for_a_minimum(planner, usual.count)
    if planner.count_varies and planner.is_weighted:
        return _count_for_any_draws(planner, usual.count)
    if planner.count_varies and usual.count > planner.epoch_size:
        return _count_with_fewest_repeats(planner, usual, min(trials))
    return usual


def _trial_counts(planner: Planner, first: Batches) -> list[int]:
    """The batches in the first attempt at each of the first few epochs."""
    epochs = min(_TRIAL_SAMPLES // (planner.epoch_size + 1), 8) if planner.count_varies else 1
    return [len(first), *(len(draw(planner, Attempt(epoch))) for epoch in range(1, epochs))]


def _usual_count(planner: Planner, trials: list[int]) -> BatchCount:
    """A count that most epochs fit. The trial with the fewest batches stands in for the others."""
    # A tighter draw has no fewer sets to keep apart.
    count = max(trials) if planner.has_sets else sorted(trials)[len(trials) * 2 // 3]
    if len(trials) < 4 and planner.count_varies:
        count += math.ceil(math.sqrt(count) / 4)  # too few trials to show the spread
    return BatchCount(planner.whole_steps(count), Attempt(trials.index(min(trials))))


def _count_with_fewest_repeats(planner: Planner, usual: BatchCount, best_trial: int) -> BatchCount:
    """Where the usual count is over the number of samples, a full sort may need fewer."""
    tightest = Attempt.fully_sorted(0)
    fewest = len(draw(planner, tightest))
    no_repeats = planner.epoch_size // planner.world_size * planner.world_size
    count = max(no_repeats, planner.whole_steps(min(fewest, best_trial)))
    return BatchCount(count, tightest if fewest < best_trial else usual.fallback)


def _count_for_any_draws(planner: Planner, usual: int) -> BatchCount:
    """Under weights: as near the `usual` count as the caps allow, whatever an epoch draws."""
    needed = planner.whole_steps(min(len(bounding_batches(planner)), planner.epoch_size))
    most = planner.epoch_size // planner.world_size * planner.world_size
    return BatchCount(max(min(usual, most), needed))


def _count_for_a_minimum(planner: Planner, usual: int) -> BatchCount:
    """As near the `usual` count as the caps and the minimum allow, in every possible epoch."""
    minimum = planner.minimum
    bounding = bounding_batches(planner)
    if minimum.buckets is None:
        in_buckets = np.array([planner.epoch_size])
    elif planner.options.shuffle:
        in_buckets = planner.selection.fewest_in(minimum.buckets)
    else:
        in_buckets = np.bincount(minimum.buckets[bounding.indices])
    if not minimum.may_drop:
        minimum.require_enough(in_buckets, bounding, planner.world_size, planner.is_weighted)
    needed = planner.whole_steps(len(bounding))
    most = minimum.most_batches(in_buckets) // planner.world_size * planner.world_size
    return BatchCount(min(max(usual, needed), most), drops=needed > most)


def bounding_batches(planner: Planner) -> Batches:
    """The fewest batches that have a place for every draw of every epoch."""
    selection = planner.selection
    counts = selection.bounding() if planner.options.shuffle else selection.counts(0)
    return fewest_batches(planner, selection.indices(counts))
