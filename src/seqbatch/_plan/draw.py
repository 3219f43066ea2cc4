"""One attempt at an epoch's batches, of whatever number."""

import math
from dataclasses import dataclass

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.apart import separate
from seqbatch._plan.batches import Batches
from seqbatch._plan.planner import Planner
from seqbatch._plan.select import GOLDEN_TURN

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
