"""`even_steps`."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Generic, Literal, TypeVar

from seqbatch._base.arguments import require_choice, require_int
from seqbatch._base.messages import warn
from seqbatch._base.ranks import Ranks
from seqbatch._frameworks.loaders import lightnings_epoch
from seqbatch._loading.loops.even_pass import Count, EvenPass, Step
from seqbatch._loading.loops.even_state import History, Place, read_state, write_state

Batch = TypeVar("Batch")


def even_steps(
    loader: Iterable[Batch],
    *,
    end: Literal["repeat", "stop"] = "repeat",
    group: Any = None,
    prefetched: int = 0,
) -> "EvenSteps[Batch]":
    """The loader's batches, in equal numbers on all ranks, so that none waits for ever in DDP.

    The result can be iterated again, and has `set_epoch`. If the loader has `state_dict` and
    `load_state_dict`, so does it: call them on every rank, and any one can save the state of all.
    It never shards, and has no `len`.

    Args:
        loader: this rank's batches.
        end: with "repeat", a rank that has run out gives its last batch again until all have.
            With "stop", all end with the first. Either warns once.
        group: the data-parallel process group, by default all ranks.
        prefetched: the batches that your loop reads ahead, which a state then leaves for later.
            Lightning reads one.

    Returns:
        An iterable of batches.

    Examples:
        >>> list(even_steps([[1, 2], [3]]))
        [[1, 2], [3]]
    """
    if not hasattr(loader, "__iter__") and not hasattr(loader, "__getitem__"):
        raise TypeError(f"loader must be an iterable of batches, but is a {type(loader).__name__}.")
    repeats = require_choice("end", end, ("repeat", "stop")) == "repeat"
    prefetched = require_int("prefetched", prefetched, least=0)
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return StatefulEvenSteps(loader, repeats, group, prefetched)
    return EvenSteps(loader, repeats, group)


class EvenSteps(Generic[Batch]):
    def __init__(self, loader: Iterable[Batch], repeats: bool, group: Any) -> None:
        self._loader: Any = loader
        self._repeats = repeats
        self._group = group
        self._running: EvenPass | None = None
        self._epoch: int | None = None  # last set
        self._is_epoch_waiting = False  # for the next pass to begin
        self._is_epoch_used = False  # by a pass, so that the next one's is not known
        self._has_warned = False

    @property
    def sampler(self) -> "EvenSteps[Batch]":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, in the loader, or else in its dataset and samplers."""
        self._epoch = require_int("epoch", epoch, least=0)
        self._is_epoch_waiting = True
        self._is_epoch_used = False
        if self._running is None:  # after a restart, Lightning sets it when the pass has begun
            self._pass_on_epoch()

    def __iter__(self) -> Iterator[Batch]:
        for step in self._steps(1, None, self._group, warns=True):
            yield from step.batches

    def _steps(self, most: int, count: Count, group: Any, warns: bool) -> Iterator[Step]:
        if self._is_epoch_used:
            self._epoch = None
        self._is_epoch_used = True
        current = self._begin(Ranks(group or self._group))
        self._running = current
        try:
            while (step := self._take(current, most, count)) is not None:
                yield step
        finally:
            if self._running is current:
                self._running = None
        if min(current.counts) < max(current.counts) and (warns or not self._repeats):
            self._warn_of(current)

    def _begin(self, ranks: Ranks) -> EvenPass:
        current = EvenPass(self._loader, ranks, self._repeats, keeps_state=False)
        current.open(self._prepare_whole_pass)
        return current

    def _take(self, current: EvenPass, most: int, count: Count) -> Step | None:
        return current.take(most, count)

    def _prepare_whole_pass(self) -> None:
        # After a restart between epochs, Lightning loads no state, and reads a batch before it
        # sets the epoch.
        if self._epoch is None:
            self._epoch = lightnings_epoch(self)
            self._is_epoch_waiting = self._epoch is not None
        self._pass_on_epoch()

    def _pass_on_epoch(self) -> None:
        if not self._is_epoch_waiting:
            return
        self._is_epoch_waiting = False
        loader = self._loader
        parts: list[Any] = [
            getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")
        ]
        for part in [loader] if hasattr(loader, "set_epoch") else parts:
            if hasattr(part, "set_epoch"):
                part.set_epoch(self._epoch)

    def _warn_of(self, ended: EvenPass) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        fewest = int(min(ended.counts))
        most = int(max(ended.counts))
        if self._repeats:
            warn(
                f"The ranks had from {fewest:,} to {most:,} batches, so those that ran out gave "
                "their last one again. with_loss_weights gives such repeats no weight."
            )
        else:
            longer = sum(count > fewest for count in ended.counts)
            warn(
                f"All ranks stopped after {fewest:,} batches, and {longer} of {len(ended.counts)} "
                'had more, which were left out. With end="repeat", nothing is.'
            )


class StatefulEvenSteps(EvenSteps[Batch]):
    """A rank's state is its loader's from before its last batch, which it may have to repeat."""

    def __init__(self, loader: Iterable[Batch], repeats: bool, group: Any, prefetched: int) -> None:
        super().__init__(loader, repeats, group)
        self._history = History(prefetched)
        self._loaded: Place | None = None  # until its pass begins
        self._loaded_epoch: int | None = None

    def state_dict(self) -> dict[str, Any]:
        """Every rank's position. Call it on all of them."""
        place = self._loaded or self._history.place() or Place(self._loader.state_dict())
        epoch = self._loaded_epoch if self._loaded else self._history.epoch(self._epoch)
        return write_state(Ranks(self._group).objects(place), epoch)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make the next pass go on with the very same batches, on as many ranks."""
        ranks = Ranks(self._group)
        place, epoch = read_state(state, ranks.rank, ranks.size)
        self._loader.load_state_dict(place.loader)
        self._loaded = place
        self._loaded_epoch = epoch
        self._running = None
        self._is_epoch_waiting = False
        self._epoch = None

    def _steps(self, most: int, count: Count, group: Any, warns: bool) -> Iterator[Step]:
        is_set_again = self._epoch is not None and self._epoch == self._loaded_epoch
        if self._loaded and self._loaded.has_ended and is_set_again:
            self._epoch = None  # nothing is left of it, and the next pass is the next epoch's
            return
        yield from super()._steps(most, count, group, warns)

    def _begin(self, ranks: Ranks) -> EvenPass:
        loaded = self._loaded
        self._loaded = None
        current = EvenPass(self._loader, ranks, self._repeats, keeps_state=True)
        if loaded is None:
            current.open(self._prepare_whole_pass)
        elif loaded.has_ended or self._leaves_loaded_epoch():
            current.open(partial(self._pass_over, loaded))
        else:
            if self._epoch is None:
                self._epoch = self._loaded_epoch
            self._is_epoch_waiting = False
            load_again = partial(self._loader.load_state_dict, loaded.loader)  # after any set_epoch
            current.open(load_again, rereads=loaded.rereads, is_resumed=True)
        self._history.begin(Place(current.state_before_last, current.has_last))
        return current

    def _leaves_loaded_epoch(self) -> bool:
        if self._epoch is None or self._loaded_epoch in (None, self._epoch):
            return False
        warn(
            f"set_epoch({self._epoch}) discards the position that was just resumed in epoch "
            f"{self._loaded_epoch}. Start your loop at that epoch."
        )
        return True

    def _pass_over(self, loaded: Place) -> None:
        """Make the loader's next pass a whole one: of the epoch that is set, or else the next."""
        self._loader.load_state_dict(loaded.loader)
        self._is_epoch_waiting = self._epoch is not None
        if self._is_epoch_waiting or not loaded.has_run_out:
            iter(self._loader)  # which uses the state up
        self._pass_on_epoch()

    def _take(self, current: EvenPass, most: int, count: Count) -> Step | None:
        step = current.take(most, count)
        if step is None:
            end = Place(self._loader.state_dict(), has_ended=True, has_run_out=current.has_run_out)
            self._history.end(end, self._epoch)
        else:
            self._history.add(Place(current.state_before_last, current.has_last))
        return step
