"""What a sampler needs of a way to plan epochs, and what all those ways share."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import SeqbatchWarning, counted, warn
from seqbatch._plan.batches import Batches
from seqbatch._plan.planner import Planner
from seqbatch._plan.result import BatchPlan


class RepeatedSamplesWarning(SeqbatchWarning):
    """Some samples come twice, so that every rank gets the same number of batches."""


@dataclass(frozen=True)
class Epoch:
    """All ranks' work: at step `s`, rank `r` takes batch `table[s, r]`."""

    batches: Batches
    table: Array
    widths: Array | None = None  # of each batch, where they are planned
    repeats: int = 0  # the samples that only fill the last step, where they come last in it

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def digest(self) -> int:
        digest = 0
        for part in (self.batches.indices, self.batches.edges, self.table):
            digest = zlib.crc32(np.ascontiguousarray(part, "<i4").data, digest)
        return digest

    @property
    def real_in_last_step(self) -> int:
        return int(self.batches.sizes[self.table[-1:]].sum()) - self.repeats

    def samples_before(self, step: int) -> Array:
        chosen = np.zeros(len(self.batches), bool)
        chosen[self.table[:step]] = True
        samples: Array = self.batches.indices[np.repeat(chosen, self.batches.sizes)]
        return samples


class Schedule:
    """Every epoch on `world_size` ranks, as a function of the epoch's number."""

    name = "usual"  # in states, for whichever schedule the options choose

    def __init__(self, planner: Planner, world_size: int) -> None:
        self.planner = replace(planner, world_size=world_size)
        self._latest: dict[int, Epoch] = {}  # which `len`, `plan` and a state all ask for

    def __len__(self) -> int:
        """The steps in every whole epoch."""
        raise NotImplementedError

    def steps_of(self, rank: int) -> int:
        """Those steps of a whole epoch in which this rank has a batch."""
        return len(self)

    def all_done(self, number: int) -> Array:
        """The `done` that leaves nothing of an epoch."""
        selection = self.planner.selection
        counts = selection.counts(number if self.planner.options.shuffle else 0)
        return selection.tally(None, selection.indices(counts))

    def orders(self) -> Iterator["Schedule"]:
        """This schedule, and then any other that has the same steps in another order."""
        yield self
        yield in_the_other_order(self)

    def _plan(self, number: int, done: Array | None) -> Epoch:
        raise NotImplementedError

    def epoch(self, number: int, done: Array | None = None) -> Epoch:
        """A whole epoch, or what `done` leaves of it."""
        number = number if self.planner.options.shuffle else 0
        if done is not None:
            return self._plan(number, done)
        if number not in self._latest:
            self._latest.clear()  # first, so that two are never in memory
            self._latest[number] = self._plan(number, None)
        return self._latest[number]

    def _warn_of_repeats(self, given: int, draws: int, when: str) -> None:
        if given > draws:
            batches = "batches of min_batch_size" if self.planner.minimum.applies else "batches"
            warn(
                f"{counted(draws, 'sample')} cannot fill equal numbers of {batches} on "
                f"{counted(self.planner.world_size, 'rank')}, so "
                f"{counted(given - draws, 'sample')} will be repeated {when}. Allow larger "
                "batches, or use fewer ranks.",
                RepeatedSamplesWarning,
            )


class HeaviestFirst(Schedule):
    """Another schedule's steps, of which the few that need most memory are moved to the front.

    A lack of memory then shows at once.
    """

    def __init__(self, plain: Schedule) -> None:
        super().__init__(plain.planner, plain.planner.world_size)
        self.plain = plain

    def __len__(self) -> int:
        return len(self.plain)

    def _plan(self, number: int, done: Array | None) -> Epoch:
        epoch = self.plain.epoch(number, done)
        if not len(epoch):
            return epoch
        tops = (size[epoch.table].max(axis=1).argmax() for size in _sizes(self.planner, epoch))
        first = list(dict.fromkeys(tops))
        table = np.concatenate([epoch.table[first], np.delete(epoch.table, first, axis=0)])
        return replace(epoch, table=table)


def in_the_other_order(schedule: Schedule) -> Schedule:
    """With the heaviest steps first if it has them anywhere, and the other way round."""
    return schedule.plain if isinstance(schedule, HeaviestFirst) else HeaviestFirst(schedule)


def _sizes(planner: Planner, epoch: Epoch) -> list[Array]:
    """What each batch's memory may grow with: its steps, their pairs, and its samples."""
    batches = epoch.batches
    counts = batches.sizes
    if epoch.widths is not None:
        widths = epoch.widths.astype(np.float64)
        return [counts * widths, counts * widths**2, counts]
    measure = batches.real_sizes if planner.cost.is_sum else batches.padded_sizes
    return [measure(planner.lengths), measure(planner.lengths.astype(np.float64) ** 2), counts]


def _without_empty(epoch: Epoch, queue: Array) -> Array:
    """An empty batch stands for a step that a rank sits out."""
    edges = epoch.batches.edges
    return np.asarray(queue[edges[queue] < edges[queue + 1]])


def as_given(planner: Planner, epoch: Epoch, queue: Array) -> tuple[Batches, Array]:
    """The batches numbered `queue` as users get them, and their numbers in the result."""
    queue = _without_empty(epoch, queue)
    if not planner.options.sort_within_batch:
        return epoch.batches, queue
    # Only now, so that states do not depend on it.
    return epoch.batches.take(queue).longest_first(planner.lengths), np.arange(len(queue))


def plan_of(schedule: Schedule, number: int, rank: int) -> BatchPlan:
    epoch = schedule.epoch(number)
    own = _without_empty(epoch, epoch.table[:, rank])
    batches, queue = as_given(schedule.planner, epoch, own)
    widths = None if epoch.widths is None else epoch.widths[own]
    return BatchPlan(batches.take(queue), schedule.planner.lengths, widths)
