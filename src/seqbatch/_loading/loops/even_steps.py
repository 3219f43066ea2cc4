"""`even_steps`, and the stored form of its position, which docs/formats.md describes."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any, ClassVar, Generic, Literal, TypeVar

from seqbatch._base.arguments import require_choice, require_int
from seqbatch._base.messages import counted
from seqbatch._base.pickling import Pickled, Values
from seqbatch._base.states import check_fields, check_version, damaged
from seqbatch._frameworks.lightning import fitting_trainer
from seqbatch._loading.lightning.callback import require_callback
from seqbatch._loading.loops.even_pass import Count, EvenPass, Step
from seqbatch._loading.position import Place, Position, has_state, pass_on_epoch
from seqbatch._loading.ranks import Ranks

FORMAT_VERSION = 2  # which added has_wrapped

Batch = TypeVar("Batch")

_log = logging.getLogger("seqbatch")


def even_steps(
    loader: Iterable[Batch],
    *,
    end: Literal["repeat", "stop"] = "repeat",
    group: Any = None,
    prefetched: int = 0,
) -> "EvenSteps[Batch]":
    """Give every rank the same number of batches, so that DDP does not hang at an epoch's end.

    The result can be iterated again. It never shards, and has no `len`. Its `set_epoch` reaches the
    loader, or else the loader's dataset and samplers. If the loader has `state_dict` and
    `load_state_dict`, so does the result. Call them on every rank, and save any one rank's state.

    If the loader fails on one rank, every rank raises the error, at most one step later. It is also
    an error if a rank has no batch at all, or if two ranks have the same batches.

    Args:
        loader: this rank's batches.
        end: with "repeat", a rank that has run out starts its loader again, until all ranks have
            run out. A loader that can be read only once, such as a generator, repeats up to 16 of
            its last batches, and then fails. With "stop", all ranks stop when the first runs out.
        group: the data-parallel process group, by default all ranks.
        prefetched: how many batches your loop reads ahead, which a saved state then counts as
            unseen. Lightning's one batch is allowed for without this argument.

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
    if has_state(loader):
        return StatefulEvenSteps(loader, repeats, group, prefetched)
    return EvenSteps(loader, repeats, group)


class EvenSteps(Pickled, Generic[Batch]):
    batch_sampler = None  # which Lightning reads from any loader that has a `sampler`

    _ENCODED: ClassVar[tuple[str, ...]] = (
        *("_loader", "_repeats", "_group", "_running"),
        *("_position", "_is_epoch_waiting", "_new_batches"),
    )

    def __init__(self, loader: Iterable[Batch], repeats: bool, group: Any) -> None:
        self._loader: Any = loader
        self._repeats = repeats
        self._group = group
        self._running: EvenPass | None = None
        self._position: Position[Place] | None = None  # None while the loader counts the epochs
        self._is_epoch_waiting = False  # to be passed on when the next pass begins
        self._new_batches = 0  # in the latest pass, without its repeats

    def _encode(self) -> Values:
        """A pass that is running is left behind."""
        return {
            "loader": self._loader,
            "repeats": self._repeats,
            "group": self._group,
            "position": self._position and asdict(self._position),
            "is_epoch_waiting": self._is_epoch_waiting,
        }

    def _decode(self, values: Values) -> None:
        EvenSteps.__init__(self, values["loader"], values["repeats"], values["group"])
        if position := values["position"]:
            resumed = position["resumed"] and Place(**position["resumed"])
            self._position = Position(position["epoch"], position["has_begun"], resumed)
        self._is_epoch_waiting = values["is_epoch_waiting"]

    @property
    def sampler(self) -> "EvenSteps[Batch]":
        """Where Lightning looks for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, in the loader, or else in its dataset and samplers."""
        epoch = require_int("epoch", epoch, least=0)
        if (trainer := fitting_trainer(self)) is not None:
            require_callback(trainer)
        self._position = (self._position or Position()).set_epoch(epoch)
        self._is_epoch_waiting = True
        if self._running is None:  # after a restart, Lightning sets it when the pass has begun
            self._pass_on_epoch()

    def __iter__(self) -> Iterator[Batch]:
        for step in self._steps(1, None, self._group):
            yield from step.batches

    def _steps(self, most: int, count: Count, group: Any) -> Iterator[Step]:
        if self._position and self._position.has_begun:
            self._position = None
        current = self._begin(Ranks(group or self._group))
        self._position = self._position and self._position.begin().use_up()
        self._running = current
        try:
            while (step := self._take(current, most, count)) is not None:
                self._new_batches = current.new_batches
                yield step
        finally:
            if self._running is current:
                self._running = None
        if min(current.counts) < max(current.counts):
            self._report_uneven(current, is_weighted=count is not None)

    def _begin(self, ranks: Ranks) -> EvenPass:
        current = EvenPass(self._loader, ranks, self._repeats, keeps_state=False)
        current.open(self._prepare_whole_pass)
        return current

    def _take(self, current: EvenPass, most: int, count: Count) -> Step | None:
        return current.take(most, count)

    def _prepare_whole_pass(self) -> None:
        if self._is_epoch_waiting:
            self._pass_on_epoch()

    def _pass_on_epoch(self) -> None:
        self._is_epoch_waiting = False
        if self._position is None:
            return
        loader = self._loader
        parts = [getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler")]
        for part in [loader] if hasattr(loader, "set_epoch") else parts:
            pass_on_epoch(part, self._position.epoch)

    def _report_uneven(self, ended: EvenPass, is_weighted: bool) -> None:
        fewest = int(min(ended.counts))
        if not self._repeats:
            longer = sum(count > fewest for count in ended.counts)
            _log.info(
                f"All ranks stopped after {fewest:,} batches, and {longer} of {len(ended.counts)} "
                'had more, which were left out. To use every batch, pass end="repeat".'
            )
        elif not is_weighted:
            _log.info(
                f"The ranks had from {fewest:,} to {int(max(ended.counts)):,} batches, so those "
                "that ran out began their loaders again."
            )


@dataclass(frozen=True)
class _RankState:
    """Its loader's state is from before its last batch, which it may have to repeat."""

    loader: Any
    rereads: bool = False  # the loader's next batch has been given already
    has_ended: bool = False  # the pass, on all ranks
    has_run_out: bool = False  # at that end, this loader too
    has_wrapped: bool = False  # the loader has started again, so its batches are repeats

    @classmethod
    def of(cls, running: EvenPass) -> "_RankState":
        return cls(running.state_before_last, running.has_last, has_wrapped=running.has_wrapped)


class StatefulEvenSteps(EvenSteps[Batch]):
    _ENCODED = (*EvenSteps._ENCODED, "_history", "_is_loaded", "_saved_epoch")

    def __init__(self, loader: Iterable[Batch], repeats: bool, group: Any, prefetched: int) -> None:
        super().__init__(loader, repeats, group)
        # After each of the last few steps. The first is that of the step which the loop has used.
        self._history: deque[_RankState] = deque(maxlen=prefetched + 1)
        self._is_loaded = False  # the history is one loaded state, whose pass has not begun
        self._saved_epoch: int | None = None  # of that state, or of the pass that has ended

    def _encode(self) -> Values:
        return super()._encode() | {
            "history": [vars(one) for one in self._history],
            "history_size": self._history.maxlen,
            "is_loaded": self._is_loaded,
            "saved_epoch": self._saved_epoch,
        }

    def _decode(self, values: Values) -> None:
        super()._decode(values)
        history = (_RankState(**one) for one in values["history"])
        self._history = deque(history, values["history_size"])
        self._is_loaded = values["is_loaded"]
        self._saved_epoch = values["saved_epoch"]

    def state_dict(self) -> dict[str, Any]:
        """The positions of all ranks. Call this method on every rank."""
        history = self._history or [_RankState(self._loader.state_dict())]
        return self._state_at(history[0])

    def _state_at(self, own: _RankState) -> dict[str, Any]:
        # Between passes, the next one's epoch may have been set.
        has_ended = bool(self._history) and self._history[-1].has_ended
        epoch = self._saved_epoch if self._is_loaded or has_ended else self._epoch
        ranks = Ranks(self._group).objects(dict(vars(own)))
        return {"format_version": FORMAT_VERSION, "epoch": epoch, "ranks": ranks}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on with the very same batches. The number of ranks must not have changed."""
        own = _read_state(state, Ranks(self._group))
        epoch = state["epoch"]
        self._loader.load_state_dict(own.loader)
        self._restart_history(own)
        self._is_loaded = True
        self._saved_epoch = epoch
        self._position = None if epoch is None else Position.resuming(Place(epoch, own.has_ended))
        self._running = None
        self._is_epoch_waiting = False

    @property
    def _epoch(self) -> int | None:
        return self._position.epoch if self._position else None

    def _restart_history(self, first: _RankState) -> None:
        self._history.clear()
        self._history.append(first)

    def _steps(self, most: int, count: Count, group: Any) -> Iterator[Step]:
        position = self._position
        if position and position.next_place and position.next_place.finished:
            self._position = position.begin()  # and nothing is left of that epoch
            return
        yield from super()._steps(most, count, group)

    def _begin(self, ranks: Ranks) -> EvenPass:
        loaded = self._history[0] if self._is_loaded else None
        self._is_loaded = False
        if self._history.maxlen == 1 and fitting_trainer(self) is not None:
            self._history = deque(maxlen=2)  # as Lightning reads a batch ahead
        # A state that does not know its epoch is taken for one of any epoch that is set.
        is_kept = self._saved_epoch is None or (self._position and self._position.next_place)
        current = EvenPass(self._loader, ranks, self._repeats, keeps_state=True)
        if loaded is None:
            current.open(self._prepare_whole_pass)
        elif loaded.has_ended or not is_kept:
            current.open(partial(self._pass_over, loaded))
        else:
            load_again = partial(self._loader.load_state_dict, loaded.loader)  # after any set_epoch
            current.open(load_again, rereads=loaded.rereads, is_resumed=True)
            current.has_wrapped = loaded.has_wrapped
        self._restart_history(_RankState.of(current))
        return current

    def _pass_over(self, loaded: _RankState) -> None:
        """Make the loader's next pass a whole one: of the position's epoch, or else its next."""
        self._loader.load_state_dict(loaded.loader)
        if self._position or not loaded.has_run_out:
            iter(self._loader)  # which uses the state up
        self._pass_on_epoch()

    def _take(self, current: EvenPass, most: int, count: Count) -> Step | None:
        step = current.take(most, count)
        if step is None:
            state = self._loader.state_dict()
            end = _RankState(state, has_ended=True, has_run_out=current.has_run_out)
            self._history[-1] = end  # finding the end counts as reading one step ahead
            self._history.append(end)
            self._saved_epoch = self._epoch
        else:
            self._history.append(_RankState.of(current))
        return step


def _read_state(state: Any, ranks: Ranks) -> _RankState:
    if not isinstance(state, Mapping) or "ranks" not in state:
        raise TypeError(
            "state must come from even_steps(loader).state_dict(). If this is the loader's own "
            "state, pass it to loader.load_state_dict."
        )
    check_version(state, FORMAT_VERSION)
    check_fields(state, {"ranks": list, "epoch": object})
    if len(state["ranks"]) != ranks.size:
        raise ValueError(
            f"The state is for {counted(len(state['ranks']), 'rank')}, and there are now "
            f"{ranks.size}. Resume on as many ranks, or start a new epoch without the state."
        )
    own = state["ranks"][ranks.rank]
    if not isinstance(own, Mapping):
        raise damaged(f"it has no place for rank {ranks.rank}")
    own = {"has_wrapped": False, **own} if state["format_version"] == 1 else own
    names = [field.name for field in fields(_RankState)]
    check_fields(own, {**dict.fromkeys(names, bool), "loader": object})
    return _RankState(**{name: own[name] for name in names})
