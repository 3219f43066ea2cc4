"""Where a sampler is: the only state that changes, and each way in which it does."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from seqbatch._base.messages import warn
from seqbatch._frameworks.loaders import Loader
from seqbatch._loading.samplers.counting import LoaderCount
from seqbatch._loading.samplers.run import Run
from seqbatch._loading.samplers.state import EpochPosition
from seqbatch._plan.heaviest import HeaviestFirst, in_the_other_order
from seqbatch._plan.schedule import Schedule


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
        """The steps that have reached the user's loop, as far as can be told."""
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
        number = values["epoch"]
        before = values["before"]
        if values.get("heaviest_first", False) != isinstance(schedule, HeaviestFirst):
            schedule = in_the_other_order(schedule)
        run = Run(schedule, number, schedule.epoch(number, before), values["start"], before)
        loader = Loader(**values["loader"])
        return cls(run, values["per_step"], loader, values["taken"], values["is_exhausted"])


@dataclass
class Resume:
    """A saved position, until its epoch is over."""

    position: EpochPosition
    passes: list[Pass] = field(default_factory=list)  # the last two that began there

    def is_used_up(self) -> bool:
        """Whether a loop has had all of the epoch. A look at one batch does not count."""
        if not self.passes or not (last := self.passes[-1]).is_exhausted:
            return False
        if last.steps_given < last.run.steps:
            return False
        # Prefetching can drain a short epoch in one `next(iter(loader))`. Don't count that the
        # first time.
        read_ahead = 1 if last.loader.is_prepared else 0
        if last.loader.prefetcher:
            read_ahead += 1
        return last.run.steps > read_ahead or last.run.steps == 0 or len(self.passes) > 1


class Cursor:
    def __init__(self) -> None:
        self.epoch = 0  # last started, set or resumed
        self.started = False  # so the next pass belongs to the next epoch
        self.was_set = False
        self.has_made_a_pass = False
        self.current: Pass | None = None  # the newest iterator's, once it has started
        self._resume: Resume | None = None
        self._counting = LoaderCount()

    def encode(self) -> dict[str, Any]:
        """As plain values, for a pickle. A pass is named by its place in `passes`."""
        resumed_passes = self._resume.passes if self._resume else []
        passes = {id(one): one for one in (*resumed_passes, self.current) if one}
        return {
            "epoch": self.epoch,
            "started": self.started,
            "was_set": self.was_set,
            "has_made_a_pass": self.has_made_a_pass,
            "resumed": self._resume and vars(self._resume.position),
            "passes": [one.encode() for one in passes.values()],
            "current": list(passes).index(id(self.current)) if self.current else None,
            "resumed_passes": list(range(len(resumed_passes))),
            **vars(self._counting),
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
        if values["resumed"]:
            resumed_passes = [passes[place] for place in values["resumed_passes"]]
            cursor._resume = Resume(EpochPosition(**values["resumed"]), resumed_passes)
        cursor._counting = LoaderCount(values["count"], values["ahead"], values["has_moved"])
        return cursor

    def upcoming(self) -> EpochPosition:
        """Where the next pass would begin."""
        number = self.epoch + 1 if self.started else self.epoch
        if self._resume and self._resume.position.epoch == number:
            return self._resume.position
        return EpochPosition(number)

    def set_epoch(self, epoch: int) -> None:
        self._discard_primed_pass()
        if self._resume and epoch != self._resume.position.epoch:
            if not self.started and epoch != self.epoch:
                warn(
                    f"set_epoch({epoch}) discards the position that was just resumed in epoch "
                    f"{self.epoch}. Start your loop at sampler.epoch."
                )
            self._resume = None
        elif self._resume and self._resume.is_used_up():
            self._resume = None
        if epoch != self.epoch:
            self.current = None
        self.epoch = epoch
        self.started = False
        self.was_set = True

    def set_loaders_epoch(self, epoch: int) -> None:
        """The user or a trainer has set it through the loader, whose count is then true."""
        self._discard_primed_pass()
        if self.current and not self.was_set and epoch > self.epoch:
            warn(
                f"The loader had begun epoch {self.epoch} when epoch {epoch} was set. After a "
                "restart under Lightning, this epoch then gets that one's batches, or none. Save "
                "sampler.state_after(steps) with the checkpoint, and call sampler.resume."
            )
        self._counting = LoaderCount(epoch)
        self.set_epoch(epoch)

    def follow_count(self, count: int) -> None:
        """A loader begins its pass number `count`. Its count goes on from a resumed epoch."""
        is_resuming = self._resume is not None and not self.started
        self.set_epoch(self._counting.epoch_at(count, self.epoch, is_resuming))

    def resume(self, position: EpochPosition) -> None:
        """A finished epoch resumes at the next."""
        self._discard_primed_pass()
        self._resume = Resume(position)
        self.current = None
        self.epoch = position.epoch + 1 if position.finished else position.epoch
        self.started = False

    def resume_iterator(self, position: EpochPosition) -> None:
        """The iterator ends its own epoch, even with no batch left."""
        self.current = None
        self.resume(position)
        self.epoch = position.epoch
        self._counting.has_moved = True

    def open_pass(self) -> None:
        self.current = None

    def begin_pass(self, begun: Pass) -> None:
        if self._resume and self._resume.position.epoch == begun.run.number:
            self._resume.passes = [*self._resume.passes[-1:], begun]
        else:
            self._resume = None
        self.current = begun
        self.epoch = begun.run.number
        self.started = True
        self.has_made_a_pass = True

    def _discard_primed_pass(self) -> None:
        if self.current and self.current.loader.discard_primed_pass():
            if self._resume:
                self._resume.passes = [
                    one for one in self._resume.passes if one is not self.current
                ]
            self.current = None
            self.started = False
