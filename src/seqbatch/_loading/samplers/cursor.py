"""Where a sampler is: the only state that changes, and each way in which it does."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from seqbatch._base.messages import warn
from seqbatch._frameworks.dataloader import batches_given
from seqbatch._frameworks.torchdata import discard_primed_pass
from seqbatch._loading.position import Position
from seqbatch._loading.samplers.loader import Loader
from seqbatch._loading.samplers.run import Run
from seqbatch._loading.samplers.state import SamplerPlace
from seqbatch._plan.schedule import HeaviestFirst, Schedule, in_the_other_order


@dataclass
class Pass:
    """One iterator's progress."""

    run: Run
    per_step: int = 1  # batches
    loader: Loader = field(default_factory=Loader)
    taken: int = 0  # batches, by the loader
    is_exhausted: bool = False

    def encode(self) -> dict[str, Any]:
        """As plain values, for a pickle. The loader's live objects are left behind."""
        loader = dict(vars(self.loader))
        del loader["prefetcher"], loader["primed"]
        return {
            "epoch": self.run.number,
            "start": self.run.start,
            "before": self.run.before,
            "world_size": self.run.schedule.planner.world_size,
            "heaviest_first": isinstance(self.run.schedule, HeaviestFirst),
            "per_step": self.per_step,
            "taken": self.taken,
            "is_exhausted": self.is_exhausted,
            "loader": loader,
        }

    @classmethod
    def decode(cls, values: dict[str, Any], schedule: Schedule) -> "Pass":
        number = values["epoch"]
        before = values["before"]
        if values.get("heaviest_first", False) != isinstance(schedule, HeaviestFirst):
            schedule = in_the_other_order(schedule)
        run = Run(schedule, number, schedule.epoch(number, before), values["start"], before)
        loader = Loader(**values["loader"])
        return cls(run, values["per_step"], loader, values["taken"], values["is_exhausted"])


class Cursor:
    """A sampler's position, and what it must know of its loader's passes to move that position."""

    def __init__(self) -> None:
        self.position: Position[SamplerPlace] = Position()
        self.was_set = False
        self.has_made_a_pass = False
        self.current: Pass | None = None  # the newest iterator's, once it has started
        self._resumed_passes: list[Pass] = []  # the last two that began at the resumed place
        # accelerate's and Fabric's loaders set the epoch by their own count of passes. That count
        # starts from 0 again after a restart, so the epoch stays ahead of it from then on.
        self._count: int | None = None  # the loader's, when it last set the epoch
        self._ahead = 0
        self._has_moved = False  # the epoch, since then, as the loader restored its own iterator

    def encode(self) -> dict[str, Any]:
        """As plain values, for a pickle. A pass is named by its place in `passes`."""
        passes = {id(one): one for one in (*self._resumed_passes, self.current) if one}
        return {
            "epoch": self.position.epoch,
            "started": self.position.has_begun,
            "resumed": self.position.resumed and vars(self.position.resumed),
            "was_set": self.was_set,
            "has_made_a_pass": self.has_made_a_pass,
            "passes": [one.encode() for one in passes.values()],
            "current": list(passes).index(id(self.current)) if self.current else None,
            "resumed_passes": list(range(len(self._resumed_passes))),
            "count": self._count,
            "ahead": self._ahead,
            "has_moved": self._has_moved,
        }

    def decode(self, values: dict[str, Any], schedule_for: Callable[[int], Schedule]) -> None:
        """`schedule_for` takes a world size."""
        passes = [Pass.decode(one, schedule_for(one["world_size"])) for one in values["passes"]]
        resumed = values["resumed"] and SamplerPlace(**values["resumed"])
        self.position = Position(values["epoch"], values["started"], resumed)
        self.was_set = values["was_set"]
        self.has_made_a_pass = values["has_made_a_pass"]
        self.current = None if values["current"] is None else passes[values["current"]]
        self._resumed_passes = [passes[number] for number in values["resumed_passes"]]
        self._count = values["count"]
        self._ahead = values["ahead"]
        self._has_moved = values["has_moved"]

    def upcoming(self) -> SamplerPlace:
        """Where the next pass would begin."""
        return self.position.next_place or SamplerPlace(self.position.next_epoch)

    def set_epoch(self, epoch: int) -> None:
        self._discard_primed_pass()
        if self.position.resumed and self._is_used_up():
            self.position = self.position.use_up()
        if epoch != self.position.epoch:
            self.current = None
        self.position = self.position.set_epoch(epoch)
        self.was_set = True

    def set_loaders_epoch(self, epoch: int) -> None:
        """The user or a trainer has set it through the loader, whose count is then true."""
        self._discard_primed_pass()
        if self.current and not self.was_set and epoch > self.position.epoch:
            warn(
                f"The loader had begun epoch {self.position.epoch} when epoch {epoch} was set. "
                "After a restart under Lightning, this epoch then gets that one's batches, or "
                "none. Save sampler.state_after(steps) with the checkpoint, and call "
                "sampler.resume."
            )
        self._count = epoch
        self._ahead = 0
        self._has_moved = False
        self.set_epoch(epoch)

    def follow_count(self, count: int) -> None:
        """A loader begins its pass number `count`. Its count goes on from a resumed epoch."""
        if self.position.resumed and not self.position.has_begun:
            self._ahead = self.position.epoch - count
        elif self._has_moved and self._count is not None:
            self._ahead = self.position.epoch - self._count
        self._count = count
        self._has_moved = False
        self.set_epoch(max(count + self._ahead, 0))

    def resume(self, place: SamplerPlace) -> None:
        self._discard_primed_pass()
        self.position = Position.resuming(place)
        self.current = None
        self._resumed_passes = []

    def resume_iterator(self, place: SamplerPlace) -> None:
        """The iterator ends its own epoch, even with no batch left."""
        self.current = None
        self.resume(place)
        self.position = self.position.set_epoch(place.epoch)
        self._has_moved = True

    def begin_pass(self, begun: Pass) -> None:
        self.position = self.position.begin()
        self._resumed_passes = [*self._resumed_passes[-1:], begun] if self.position.resumed else []
        self.current = begun
        self.has_made_a_pass = True

    def _is_used_up(self) -> bool:
        """Whether a loop has had all of the resumed epoch. A look at one batch does not count."""
        if not self._resumed_passes or not (last := self._resumed_passes[-1]).is_exhausted:
            return False
        steps = last.run.steps
        read_ahead = 1 if last.loader.is_prepared else 0
        if last.loader.prefetcher is not None:
            if batches_given(last.loader.prefetcher) < steps:
                return False
            read_ahead += 1
        # Prefetching can drain a short epoch in one `next(iter(loader))`. Don't count that the
        # first time.
        return steps > read_ahead or steps == 0 or len(self._resumed_passes) > 1

    def _discard_primed_pass(self) -> None:
        primed = self.current and self.current.loader.primed
        loader = primed() if primed else None
        if loader is not None and discard_primed_pass(loader):
            self._resumed_passes = [one for one in self._resumed_passes if one is not self.current]
            self.current = None
            self.position = replace(self.position, has_begun=False)
