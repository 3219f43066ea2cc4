"""Where a sampler is: the only state that changes, and each way in which it does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from seqbatch._messages import warn
from seqbatch._plan.heaviest import HeaviestFirst, in_the_other_order
from seqbatch._plan.schedule import Schedule
from seqbatch._sampling.loader import Loader
from seqbatch._sampling.run import Run
from seqbatch._sampling.state import EpochPosition


@dataclass
class Pass:
    """One iterator's progress."""

    run: Run
    per_step: int = 1  # batches
    loader: Loader = field(default_factory=Loader)
    taken: int = 0  # batches, by the loader
    is_exhausted: bool = False

    @property
    def steps_given(self) -> int:
        """To the user's loop, as far as can be told."""
        given = self.loader.batches_given()
        return self.taken // self.per_step if given is None else given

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
        number, before = values["epoch"], values["before"]
        if values.get("heaviest_first", False) != isinstance(schedule, HeaviestFirst):
            schedule = in_the_other_order(schedule)
        run = Run(schedule, number, schedule.epoch(number, before), values["start"], before)
        loader = Loader(**values["loader"])
        return cls(run, values["per_step"], loader, values["taken"], values["is_exhausted"])


class Cursor:
    def __init__(self) -> None:
        self.epoch = 0  # last started, set or resumed
        self.started = False  # so the next pass belongs to the next epoch
        self.was_set = self.has_made_a_pass = False
        self.current: Pass | None = None  # the newest iterator's, once it has started
        self._resumed: EpochPosition | None = None
        self._resumed_passes: list[Pass] = []  # the last two that began there
        self._count: int | None = None  # a loader's own, when it last set the epoch
        self._ahead = 0  # how far the epoch is ahead of that count
        self._has_moved = False  # by a resume, since then

    def encode(self) -> dict[str, Any]:
        """As plain values, for a pickle. A pass is named by its place in `passes`."""
        passes = {id(one): one for one in (*self._resumed_passes, self.current) if one}
        return {
            "epoch": self.epoch,
            "started": self.started,
            "was_set": self.was_set,
            "has_made_a_pass": self.has_made_a_pass,
            "resumed": self._resumed and vars(self._resumed),
            "passes": [one.encode() for one in passes.values()],
            "current": list(passes).index(id(self.current)) if self.current else None,
            "resumed_passes": list(range(len(self._resumed_passes))),
            "count": self._count,
            "ahead": self._ahead,
            "has_moved": self._has_moved,
        }

    @classmethod
    def decode(cls, values: dict[str, Any], schedule_for: Callable[[int], Schedule]) -> "Cursor":
        """`schedule_for` takes a world size."""
        passes = [Pass.decode(one, schedule_for(one["world_size"])) for one in values["passes"]]
        cursor = cls()
        cursor.epoch = values["epoch"]
        cursor.started = values["started"]
        cursor.was_set = values["was_set"]
        cursor.has_made_a_pass = values["has_made_a_pass"]
        cursor.current = None if values["current"] is None else passes[values["current"]]
        cursor._resumed = values["resumed"] and EpochPosition(**values["resumed"])
        cursor._resumed_passes = [passes[place] for place in values["resumed_passes"]]
        cursor._count = values["count"]
        cursor._ahead = values["ahead"]
        cursor._has_moved = values["has_moved"]
        return cursor

    def upcoming(self) -> EpochPosition:
        """Where the next pass would begin."""
        number, resumed = self.epoch + self.started, self._resumed
        return resumed if resumed and resumed.epoch == number else EpochPosition(number)

    def set_epoch(self, epoch: int) -> None:
        self._discard_primed_pass()
        if self._resumed is not None and epoch != self._resumed.epoch:
            if not self.started and epoch != self.epoch:
                warn(
                    f"set_epoch({epoch}) discards the position that was just resumed in epoch "
                    f"{self.epoch}. Start your loop at sampler.epoch."
                )
            self._leave_resumed_epoch()
        elif self._is_used_up():
            self._leave_resumed_epoch()
        if epoch != self.epoch:
            self.current = None
        self.epoch, self.started, self.was_set = epoch, False, True

    def set_loaders_epoch(self, epoch: int) -> None:
        """The user or a trainer has set it through the loader, whose count is then true."""
        self._discard_primed_pass()
        if self.current and not self.was_set and epoch > self.epoch:
            warn(
                f"The loader had begun epoch {self.epoch} when epoch {epoch} was set. After a "
                "restart under Lightning, this epoch then gets that one's batches, or none. Save "
                "sampler.state_after(steps) with the checkpoint, and call sampler.resume."
            )
        self._count, self._ahead = epoch, 0
        self.set_epoch(epoch)
        self._has_moved = False

    def follow_count(self, count: int) -> None:
        """A loader begins its pass number `count`. Its count goes on from a resumed epoch."""
        if self._resumed is not None and not self.started:
            self._ahead = self.epoch - count
        elif self._has_moved and self._count is not None:
            self._ahead = self.epoch - self._count  # the loader restored its own iterator
        self._count, self._has_moved = count, False
        self.set_epoch(max(count + self._ahead, 0))

    def resume(self, position: EpochPosition) -> None:
        """A finished epoch resumes at the next."""
        self._discard_primed_pass()
        self._resumed, self._resumed_passes, self.current = position, [], None
        self.epoch, self.started = position.epoch + position.finished, False

    def resume_iterator(self, position: EpochPosition) -> None:
        """The iterator ends its own epoch, even with no batch left."""
        self.current = None
        self.resume(position)
        self.epoch, self._has_moved = position.epoch, True

    def open_pass(self) -> None:
        self.current = None

    def begin_pass(self, begun: Pass) -> None:
        if self._resumed is not None and self._resumed.epoch == begun.run.number:
            self._resumed_passes = [*self._resumed_passes[-1:], begun]
        elif self._resumed is not None:
            self._leave_resumed_epoch()
        self.current, self.epoch, self.started = begun, begun.run.number, True
        self.has_made_a_pass = True

    def _discard_primed_pass(self) -> None:
        if self.current and self.current.loader.discard_primed_pass():
            self._resumed_passes = [one for one in self._resumed_passes if one is not self.current]
            self.current, self.started = None, False

    def _is_used_up(self) -> bool:
        """Whether a loop has had all of the resumed epoch. A look at one batch does not count."""
        if not self._resumed_passes or not (last := self._resumed_passes[-1]).is_exhausted:
            return False
        if last.steps_given < last.run.steps:
            return False
        # Whoever reads ahead exhausts a very short pass in one look, so that is forgiven once.
        look = last.loader.is_prepared + bool(last.loader.prefetcher)
        return last.run.steps > look or last.run.steps == 0 or len(self._resumed_passes) > 1

    def _leave_resumed_epoch(self) -> None:
        self._resumed, self._resumed_passes = None, []
