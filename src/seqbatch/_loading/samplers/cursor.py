"""Where a sampler is: the only state that changes, and each way in which it does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from seqbatch._frameworks.torchdata import discard_primed_pass
from seqbatch._loading.position import Position
from seqbatch._loading.samplers.loader import Loader
from seqbatch._loading.samplers.run import Run
from seqbatch._loading.samplers.state import SamplerPlace
from seqbatch._plan.schedule import HeaviestFirst, Schedule, in_the_other_order

ScheduleFor = Callable[[int, Loader], Schedule]  # by the world size

_GONE = "rebatches"  # a fact about the loader that earlier pickles hold


@dataclass
class Pass:
    """One iterator's progress."""

    run: Run
    per_step: int = 1  # batches
    loader: Loader = field(default_factory=Loader)
    taken: int = 0  # batches, by the loader
    has_ended: bool = False  # the user's loop has found that no batch is left

    def encode(self) -> dict[str, Any]:
        """As plain values, for a pickle. The loader's live objects are left behind."""
        loader = dict(vars(self.loader))
        del loader["primed"]
        return {
            "epoch": self.run.number,
            "start": self.run.start,
            "before": self.run.before,
            "world_size": self.run.schedule.planner.world_size,
            "heaviest_first": isinstance(self.run.schedule, HeaviestFirst),
            "per_step": self.per_step,
            "taken": self.taken,
            "is_exhausted": self.has_ended,
            "loader": loader,
        }

    @classmethod
    def decode(cls, values: dict[str, Any], schedule_for: ScheduleFor) -> "Pass":
        number = values["epoch"]
        before = values["before"]
        loader = Loader(**{name: one for name, one in values["loader"].items() if name != _GONE})
        schedule = schedule_for(values["world_size"], loader)
        if values.get("heaviest_first", False) != isinstance(schedule, HeaviestFirst):
            schedule = in_the_other_order(schedule)
        run = Run(schedule, number, schedule.epoch(number, before), values["start"], before)
        return cls(run, values["per_step"], loader, values["taken"], values["is_exhausted"])


class Cursor:
    """A sampler's position, and what it must know of its loader's passes to move that position."""

    def __init__(self) -> None:
        self.position: Position[SamplerPlace] = Position()
        self.is_told = False  # the epoch has been set or resumed, or has followed a whole pass
        self.current: Pass | None = None  # the newest iterator's, once it has started
        self.saved_epoch: dict[str, int] | None = None  # from accelerator.load_state
        self._resumed_passes: list[Pass] = []  # the last two that began at the resumed place
        self._count: int | None = None  # a loader's own count of passes, when it last began one

    def encode(self) -> dict[str, Any]:
        """As plain values, for a pickle. A pass is named by its place in `passes`."""
        passes = {id(one): one for one in (*self._resumed_passes, self.current) if one}
        return {
            "epoch": self.position.epoch,
            "started": self.position.has_begun,
            "resumed": self.position.resumed and vars(self.position.resumed),
            "was_set": self.is_told,
            "passes": [one.encode() for one in passes.values()],
            "current": list(passes).index(id(self.current)) if self.current else None,
            "resumed_passes": list(range(len(self._resumed_passes))),
            "count": self._count,
        }

    def decode(self, values: dict[str, Any], schedule_for: ScheduleFor) -> None:
        passes = [Pass.decode(one, schedule_for) for one in values["passes"]]
        resumed = values["resumed"] and SamplerPlace(**values["resumed"])
        self.position = Position(values["epoch"], values["started"], resumed)
        self.is_told = values["was_set"]
        self.current = None if values["current"] is None else passes[values["current"]]
        self._resumed_passes = [passes[number] for number in values["resumed_passes"]]
        self._count = values["count"]

    def upcoming(self) -> SamplerPlace:
        """Where the next pass would begin."""
        return self.position.next_place or SamplerPlace(self.position.next_epoch)

    def set_epoch(self, epoch: int, may_discard: bool = False) -> None:
        """With `may_discard`, a position that was resumed in another epoch is no error."""
        self._discard_primed_pass()
        resumed = self.position.resumed
        if resumed and (self._is_used_up() or (may_discard and resumed.epoch != epoch)):
            self.position = self.position.use_up()
        moved = self.position.set_epoch(epoch)
        if epoch != self.position.epoch:
            self.current = None
        self.position = moved
        self.is_told = True

    def go_to_epoch(self, epoch: int) -> None:
        """As our own best knowledge, which does not count as being told."""
        self.position = Position(epoch)

    def follow_count(self, count: int) -> None:
        """accelerate's or Fabric's loader begins its pass number `count`.

        The count starts from 0 again after a restart, so it cannot be the epoch. But where it has
        not moved since an unfinished pass, that was only a look, and its epoch comes again.
        """
        self._discard_primed_pass()
        if count == self._count and self.current and not self.current.has_ended:
            self.position = replace(self.position, has_begun=False)
        self._count = count

    def resume(self, place: SamplerPlace) -> None:
        self._discard_primed_pass()
        self.position = Position.resuming(place)
        self.is_told = True
        self.current = None
        self._resumed_passes = []

    def resume_iterator(self, place: SamplerPlace) -> None:
        """The iterator ends its own epoch, even with no batch left."""
        self.current = None
        self.resume(place)
        self.position = self.position.set_epoch(place.epoch)

    def begin_pass(self, begun: Pass) -> None:
        self.position = self.position.begin()
        self._resumed_passes = [*self._resumed_passes[-1:], begun] if self.position.resumed else []
        self.current = begun

    def end_pass(self, ended: Pass) -> None:
        ended.has_ended = True
        self.is_told = True
        self.saved_epoch = None

    def _is_used_up(self) -> bool:
        """Whether a loop has had all of the resumed epoch. A look at one batch does not count."""
        if not self._resumed_passes or not (last := self._resumed_passes[-1]).has_ended:
            return False
        # A prepared loader reads a batch ahead, so one look at a last batch finds the end.
        may_be_a_look = last.loader.is_prepared and last.run.steps == 1
        return not may_be_a_look or len(self._resumed_passes) > 1

    def _discard_primed_pass(self) -> None:
        primed = self.current and self.current.loader.primed
        loader = primed() if primed else None
        if loader is not None and discard_primed_pass(loader):
            self._resumed_passes = [one for one in self._resumed_passes if one is not self.current]
            self.current = None
            self.position = replace(self.position, has_begun=False)
