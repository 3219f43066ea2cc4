"""What a sampler needs of a way to plan epochs, and what all those ways share."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, warn
from seqbatch._plan.batches import Batches
from seqbatch._plan.deal import Epoch
from seqbatch._plan.planner import Planner
from seqbatch._plan.result import BatchPlan


class Schedule(Protocol):
    """Every epoch on the planner's `world_size` ranks, as a function of the epoch's number."""

    planner: Planner

    def __len__(self) -> int:
        """The steps in every whole epoch."""

    def epoch(self, number: int, done: Array | None = None) -> Epoch:
        """A whole epoch, or what `done` leaves of it."""


class LatestEpoch:
    """Keeps a schedule's last whole epoch, which `len`, `plan` and a state all ask for."""

    def __init__(self, shuffles: bool) -> None:
        self._shuffles = shuffles
        self._kept: dict[int, Epoch] = {}

    def get(
        self, number: int, done: Array | None, plan: Callable[[int, Array | None], Epoch]
    ) -> Epoch:
        number = number if self._shuffles else 0
        if done is not None:
            return plan(number, done)
        if number not in self._kept:
            self._kept.clear()  # first, so that two are never in memory
            self._kept[number] = plan(number, None)
        return self._kept[number]


def as_given(planner: Planner, epoch: Epoch, queue: Array) -> tuple[Batches, Array]:
    """The batches numbered `queue` as users get them, and their numbers in the result."""
    if not planner.options.sort_within_batch:
        return epoch.batches, queue
    # Only now, so that states do not depend on it.
    return epoch.batches.take(queue).longest_first(planner.lengths), np.arange(len(queue))


def plan_of(schedule: Schedule, number: int, rank: int) -> BatchPlan:
    epoch = schedule.epoch(number)
    own = epoch.table[:, rank]
    batches, queue = as_given(schedule.planner, epoch, own)
    widths = None if epoch.widths is None else epoch.widths[own]
    return BatchPlan(batches.take(queue), schedule.planner.lengths, widths)


def warn_of_repeats(planner: Planner, given: int, draws: int, when: str) -> None:
    if given > draws:
        batches = "batches of min_batch_size" if planner.minimum.applies else "batches"
        warn(
            f"{counted(draws, 'sample')} cannot fill equal numbers of {batches} on "
            f"{counted(planner.world_size, 'rank')}, so {counted(given - draws, 'sample')} will be "
            f"repeated {when}. Allow larger batches, or use fewer ranks."
        )
