"""For each kind of training loader, how its place in an epoch is saved and found again."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from seqbatch._loading.loops.even_steps import EvenSteps, StatefulEvenSteps
from seqbatch._loading.parts import own_part
from seqbatch._loading.position import has_state
from seqbatch._loading.ranks import Ranks, world_size
from seqbatch._loading.samplers import state as stored
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.samplers.loader import refuse_state_out_of_order
from seqbatch._loading.samplers.run import place_by_old_plan, run_from
from seqbatch._loading.samplers.state import SamplerPlace
from seqbatch._loading.streams.stream import Stream


class Tracker:
    """For a loader that is not ours, and the base of those for ours."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader
        self.needs_lightnings_state = True

    def has_begun_another(self, has_fetched: bool) -> bool:
        """Whether the iterator that Lightning made for epoch 0 is of another epoch."""
        return False

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass a whole one."""

    def note(self, fetched: int, oldest: int) -> None:
        """That many batches have been fetched, and no state from before `oldest` is needed."""

    def state(self, used: int) -> Any:
        """After that many batches of the iterator. It is called on every rank."""

    def resume(self, state: Any, epoch: int, batches: int) -> Any:
        """What to iterate for the rest of the epoch. Without a state, only `batches` is known."""
        return self.loader

    def steps_done(self) -> tuple[int, int] | None:
        """After `resume`: a whole epoch's steps, and those of them that are not left to do."""
        return None


class _OfSampler(Tracker):
    def __init__(self, loader: Any, sampler: EpochSampler, cycles: bool) -> None:
        super().__init__(loader)
        self.needs_lightnings_state = has_state(getattr(loader, "dataset", None))
        self._sampler = sampler
        self._cycles = cycles
        self._run = sampler._upcoming_run()  # a validation loop may move the sampler on

    def has_begun_another(self, has_fetched: bool) -> bool:
        has_begun = has_fetched or getattr(self.loader, "num_workers", 0) > 0
        return has_begun and self._sampler._cursor.current is None

    def set_epoch(self, epoch: int) -> None:
        self._go_to(SamplerPlace(epoch))

    def state(self, used: int) -> Any:
        refuse_state_out_of_order(self.loader)
        run = self._run
        place = run.place_at(run.start + used)
        if self._cycles and used > run.steps:
            laps, steps = divmod(used - run.steps, len(run.schedule))
            place = run_from(run.schedule, SamplerPlace(run.number + 1 + laps)).place_at(steps)
        return stored.write_place(place, self._sampler._identity)

    def resume(self, state: Any, epoch: int, batches: int) -> Any:
        sampler = self._sampler
        if state is not None:
            try:
                self._go_to(stored.read_place(state, sampler._identity))
            except ValueError as error:
                raise ValueError(
                    "The checkpoint is from the middle of an epoch, and does not fit this loader. "
                    "Resume with the same data, or from a checkpoint at the end of an epoch."
                ) from error
        else:  # the user's own hook, or a StatefulDataLoader, may have given it a place
            place = sampler._cursor.position.next_place
            self._go_to(place or place_by_old_plan(self._run.schedule, epoch, batches))
        return self.loader

    def steps_done(self) -> tuple[int, int]:
        length = len(self._run.schedule)
        return length, length - self._run.steps

    def _go_to(self, place: SamplerPlace) -> None:
        self._sampler._cursor.resume_iterator(place)
        self._run = self._sampler._upcoming_run()


class _Replayed(Tracker):
    """Its place is in workers that have no state to give, so the epoch so far is read again."""

    def __init__(self, loader: Any, stream: Stream | None) -> None:
        super().__init__(loader)
        self.needs_lightnings_state = False
        self._stream = stream
        self._skipped = 0

    def has_begun_another(self, has_fetched: bool) -> bool:
        return self._stream is not None and self._stream._position.epoch != 0

    def set_epoch(self, epoch: int) -> None:
        (self.loader if self._stream is None else self._stream).set_epoch(epoch)

    def _set_up(self) -> dict[str, Any]:
        return {
            "ranks": world_size(),
            "workers": max(getattr(self.loader, "num_workers", 0), 1),
            "settings": None if self._stream is None else self._stream._batching.identity.settings,
        }

    def state(self, used: int) -> Any:
        refuse_state_out_of_order(self.loader)
        return {"set_up": self._set_up()}

    def resume(self, state: Any, epoch: int, batches: int) -> Any:
        if state is not None and state["set_up"] != self._set_up():
            raise ValueError(
                f"The checkpoint is from the middle of a stream with {state['set_up']}, and there "
                f"is now one with {self._set_up()}. Resume with the same settings, or from a "
                "checkpoint at the end of an epoch."
            )
        self.set_epoch(epoch)
        self._skipped = batches
        return self

    def __iter__(self) -> Iterator[Any]:
        """A loader that is shorter than another starts again, and then skips nothing."""
        batches = islice(self.loader, self._skipped, None)
        self._skipped = 0
        return batches


class _OfStream(_Replayed):
    """Lightning reads a batch ahead, so the state that counts is the one from a step earlier."""

    def __init__(self, loader: Any, stream: Stream, holder: Any) -> None:
        super().__init__(loader, stream)
        self._holder = holder
        self._states: dict[int, Any] = {}  # by the number of batches that had been fetched

    def note(self, fetched: int, oldest: int) -> None:
        self._states[fetched] = self._holder.state_dict()
        self._states.pop(oldest - 1, None)

    def state(self, used: int) -> Any:
        return super().state(used) | {"states": Ranks(None).objects(self._states.get(used))}

    def resume(self, state: Any, epoch: int, batches: int) -> Any:
        replayed = super().resume(state, epoch, batches)
        states = (state or {}).get("states", [None])
        if None in states:
            return replayed
        self._states[0] = states[Ranks(None).rank]
        self._holder.load_state_dict(self._states[0])
        return self.loader


class _OfEvenSteps(Tracker):
    """Lightning saves its state too, but cannot go back to the last optimizer step."""

    def __init__(self, loader: StatefulEvenSteps[Any]) -> None:
        super().__init__(loader)
        self._places: dict[int, Any] = {}  # by the number of batches that had been used

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def note(self, fetched: int, oldest: int) -> None:
        if len(history := self.loader._history) > 1:
            self._places.setdefault(fetched + 1 - len(history), history[0])
        self._places.pop(oldest - 1, None)

    def state(self, used: int) -> Any:
        place = self._places.get(used)
        return None if place is None else self.loader._state_at(place)

    def resume(self, state: Any, epoch: int, batches: int) -> Any:
        if state is not None:
            self.loader.load_state_dict(state | {"epoch": epoch})
        return self.loader


def is_ours(loader: Any) -> bool:
    return isinstance(loader, EvenSteps) or own_part(loader) is not None


def tracker_for(loader: Any, cycles: bool) -> Tracker:
    """With `cycles`, a loader starts again while a longer one goes on."""
    if isinstance(loader, StatefulEvenSteps):
        return _OfEvenSteps(loader)
    if isinstance(loader, EvenSteps):
        return _Replayed(loader, None)
    part = own_part(loader)
    if isinstance(part, EpochSampler):
        return _OfSampler(loader, part, cycles)
    if part is None:
        return Tracker(loader)
    if has_state(loader):
        return _OfStream(loader, part, loader)
    return _Replayed(loader, part) if loader.num_workers else _OfStream(loader, part, part)
