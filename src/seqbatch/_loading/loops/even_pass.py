"""One pass over a loader, in which all ranks take the same number of batches."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import first_few
from seqbatch._frameworks.torchdata import is_finished_on_resuming
from seqbatch._loading.duplicates import any_alike, digest_of, sure_digest
from seqbatch._loading.parts import own_part
from seqbatch._loading.ranks import Ranks
from seqbatch._loading.streams.stream import Stream

Count = Callable[[Any], float] | None  # None where no weights are wanted

_NOTHING: Any = object()
_SPARE = 16  # batches
_COMPARED = 8  # steps; two ranks may well have one batch in common


class Step(NamedTuple):
    batches: list[Any]  # the new ones, and then any repeats
    terms: list[float]  # of each batch, and 0 for a repeat
    mean_terms: float  # of a rank's batches together, over all ranks


class _Report(NamedTuple):
    """What a rank tells the others at each step, or an array of all ranks' for each field."""

    has_failed: Any
    lacks_batch: Any
    size: Any  # of its new batches
    is_short: Any
    terms: Any
    digest: Any  # of its first few batches, or 0 if they cannot be read


class EvenPass:
    def __init__(
        self, loader: Iterable[Any], ranks: Ranks, repeats: bool, keeps_state: bool
    ) -> None:
        self._loader: Any = loader
        self._ranks = ranks
        self._repeats = repeats  # or else all stop with the first
        self._keeps_state = keeps_state
        self._batches: Iterator[Any] = iter(())
        self._last = _NOTHING
        self._may_borrow = False
        self._error: Exception | None = None  # until the other ranks have been told
        self._unanswered: Callable[[], Array] | None = None  # the last step's reports
        self._is_stopping = False
        self._digest: int | None = 1  # of the first few batches, while they can all be read
        self._steps = 0  # that all ranks have reported
        self.new_batches = 0
        self._can_restart = not _is_read_once(loader)
        # The latest batches, which stand in for a loader that cannot start again.
        spare = 1 if self._can_restart or ranks.size == 1 else _SPARE
        self._spare: deque[Any] = deque(maxlen=spare)
        self.has_wrapped = False  # so the loader now gives repeats
        self.has_run_out = False
        self.state_before_last: Any = None  # the loader's; before any batch, that at the start
        self.has_last = False  # so that state leads to a batch that has been given
        self.counts = np.zeros(ranks.size)  # of each rank's new batches

    def open(
        self, prepare: Callable[[], None], rereads: bool = False, is_resumed: bool = False
    ) -> None:
        """With `rereads`, the loader's first batch was the last one given before a restart."""
        try:
            prepare()
        except Exception as error:
            self._error = error
        own = _is_finished_on_resuming(self._loader)
        # Numbers, as they leave gloo nothing to do while the loader forks its workers.
        are_finished, are_unfinished = self._ranks.numbers([own is True, own is False]).T
        self._may_borrow = is_resumed or are_finished.any() or are_unfinished.any()
        # Such a loader would begin its next epoch, while other ranks are still in this one.
        self.has_run_out = bool(own and are_unfinished.any())
        try:
            if not self.has_run_out and self._error is None:
                self._batches = iter(self._loader)
            self.state_before_last = self._state()
            if rereads:
                self._read(1)
        except Exception as error:
            self._error = self._error or error

    def take(self, most: int, count: Count) -> Step | None:
        """Up to `most` batches, or None at the end. `count` gives a batch's loss terms."""
        if self._is_stopping:
            return None
        if self._unanswered is not None:
            self._settle(self._unanswered())
            self._unanswered = None
        new: list[Any] = []
        terms: list[float] = []
        try:
            new = [] if self._error or self.has_wrapped else self._read(most)
            terms = [count(batch) if count else 0 for batch in new]
        except Exception as error:
            self._error = error
        is_first = not self.counts.any()
        own = _Report(
            has_failed=self._error is not None,
            lacks_batch=self._last is _NOTHING,
            size=len(new),
            is_short=len(new) < most,
            terms=sum(terms),
            digest=self._note(new),
        )
        answer = self._ranks.post(list(own))
        # Where ranks repeat, one that has a batch will use it whatever the others say. So it need
        # not wait, and an error on another rank is raised a step later.
        goes_ahead = self._repeats and count is None and not is_first
        if goes_ahead and (new or _Report(*answer().T).size.any()):
            self._unanswered = answer
            return Step(new or [self._wrapped_batch()], [0], 0)
        _, lacking, sizes, are_short, totals, _ = self._settle(answer())
        if not sizes.any():
            return None
        if is_first and self._ranks.size > 1:
            self._lend_batch(lacking)
        if self._repeats and count is None:
            return Step(new or [self._wrapped_batch()], [0], 0)
        if self._repeats or not are_short.any():
            repeats = [_copy(self._last) for _ in range(min(most, int(sizes.max())) - len(new))]
            return Step(new + repeats, terms + [0] * len(repeats), totals.mean())
        self._is_stopping = True
        size = int(sizes.min())
        if not size:
            return None
        totals = self._ranks.numbers([sum(terms[:size])])
        return Step(new[:size], terms[:size], totals.mean())

    def _settle(self, table: Array) -> _Report:
        reports = _Report(*table.T)
        if reports.has_failed.any():
            self._ranks.raise_together(self._error)
        self.counts += reports.size
        self._steps += 1
        is_end = not reports.size.any()
        if self._steps == _COMPARED or (is_end and 2 < self._steps < _COMPARED):
            _refuse_duplicates(reports.digest)
        return reports

    def _note(self, new: list[Any]) -> int:
        self.new_batches += len(new)
        if self._digest and new and self._steps < _COMPARED and self._ranks.size > 1:
            own = sure_digest(new[0])
            self._digest = own and digest_of((self._digest, own)) % 2**52  # which a float holds
        return self._digest if self._digest and self.new_batches > 1 else 0

    def _wrapped_batch(self) -> Any:
        """For a rank that has run out. After an error, which the next step raises, its last."""
        try:
            if self._error is None:
                return (self._read(1) or self._start_again())[0]
        except Exception as error:
            self._error = error
        return _copy(self._last)

    def _start_again(self) -> list[Any]:
        if self._can_restart:
            _keep_epoch(self._loader)
            self._batches = iter(self._loader)
            self.has_wrapped = True
            self.has_run_out = False
            if batches := self._read(1):
                return batches
            self._can_restart = False
        if not self._spare:
            raise ValueError(
                f"Rank {self._ranks.rank} has run out of batches long before another, and its "
                "loader can be read only once. Pass one that can start again, such as a DataLoader "
                'over a dataset, or use with_loss_weights or end="stop".'
            )
        return [_copy(self._spare.pop())]

    def _state(self) -> Any:
        return self._loader.state_dict() if self._keeps_state else None

    def _read(self, most: int) -> list[Any]:
        new: list[Any] = []
        while len(new) < most and not self.has_run_out:
            before = self._state()
            batch = next(self._batches, _NOTHING)
            self.has_run_out = batch is _NOTHING
            if not self.has_run_out:
                new.append(batch)
                self._last = _copy(batch)
                self._spare.append(self._last)
                self.has_last = True
                self.state_before_last = before
        return new

    def _lend_batch(self, lacking: Array) -> None:
        if lacking.any() and not self._may_borrow:
            raise ValueError(
                f"Rank {first_few(lacking.nonzero()[0])} has no batch at all, while another has "
                "one. Give the source at least as many shards as there are ranks."
            )
        if lacking.any() and self._repeats:
            lender = int(lacking.argmin())
            lent = self._ranks.objects(self._last if self._ranks.rank == lender else None)[lender]
            self._last = lent if self._last is _NOTHING else self._last


def _refuse_duplicates(digests: Array) -> None:
    if any_alike(digests.tolist()):
        raise ValueError(
            "Two ranks have been given the same batches, so their samples count twice. Shard the "
            "data among the ranks, or pass the data-parallel ones as group=."
        )


def _is_read_once(loader: Any) -> bool:
    part = own_part(loader)
    source = part._batching.source.iterable if isinstance(part, Stream) else None
    return isinstance(loader, Iterator) or isinstance(source, Iterator)


def _keep_epoch(loader: Any) -> None:
    """Or this rank would be an epoch ahead of the others from then on."""
    if (part := own_part(loader)) is not None:
        part.set_epoch(part._position.epoch if isinstance(part, Stream) else part.epoch)


def _is_finished_on_resuming(loader: Any) -> bool | None:
    """Whether the state that the loader or its stream has loaded is a pass's end. None without."""
    finished = is_finished_on_resuming(loader)
    stream = own_part(loader)
    if finished is None and isinstance(stream, Stream):
        return stream._is_finished_on_resuming()
    return finished


def _copy(batch: Any) -> Any:
    """A loop may take fields out of its batch, as by `batch.pop("labels")`."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
