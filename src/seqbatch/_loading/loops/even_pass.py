"""One pass over a loader, in which all ranks take the same number of batches."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import first_few, warn
from seqbatch._base.ranks import Ranks
from seqbatch._frameworks.torchdata import is_finished_on_resuming
from seqbatch._loading.duplicates import two_ranks_hold
from seqbatch._loading.streams.stream import Stream

Count = Callable[[Any], float] | None  # None where no weights are wanted

_NOTHING: Any = object()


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
        found = self._ranks.objects(own)
        self._may_borrow = is_resumed or any(finished is not None for finished in found)
        # Such a loader would begin its next epoch, while other ranks are still in this one.
        self.has_run_out = bool(own) and False in found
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
            new = [] if self._error else self._read(most)
            terms = [count(batch) if count else 0 for batch in new]
        except Exception as error:
            self._error = error
        is_first = not self.counts.any()
        own = _Report(
            self._error is not None, self._last is _NOTHING, len(new), len(new) < most, sum(terms)
        )
        answer = self._ranks.post(list(own))
        # Where ranks repeat, one that has a batch will use it whatever the others say. So it need
        # not wait, and an error on another rank is raised a step later.
        goes_ahead = self._repeats and count is None and not is_first
        if goes_ahead and (new or _Report(*answer().T).size.any()):
            self._unanswered = answer
            return Step(new or [_copy(self._last)], [0], 0)
        _, lacking, sizes, are_short, totals = self._settle(answer())
        if not sizes.any():
            return None
        if is_first and self._ranks.size > 1:
            self._check_start(new, lacking)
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
        return reports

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
                self.has_last = True
                self.state_before_last = before
        return new

    def _check_start(self, new: list[Any], lacking: Array) -> None:
        if lacking.any() and not self._may_borrow:
            raise ValueError(
                f"Rank {first_few(lacking.nonzero()[0])} has no batch at all, while another has "
                "one. Give the source at least as many shards as there are ranks."
            )
        if two_ranks_hold(self._ranks, new[0] if new else None):
            warn(
                "Two ranks begin with the same batch, so they may be training on the same samples. "
                "Shard the source among the ranks, or pass the data-parallel ones as group=."
            )
        if lacking.any() and self._repeats:
            lender = int(lacking.argmin())
            lent = self._ranks.objects(self._last if self._ranks.rank == lender else None)[lender]
            self._last = lent if self._last is _NOTHING else self._last


def _is_finished_on_resuming(loader: Any) -> bool | None:
    """Whether the state that the loader or its stream has loaded is a pass's end. None without."""
    finished = is_finished_on_resuming(loader)
    stream = loader if isinstance(loader, Stream) else getattr(loader, "dataset", None)
    if finished is None and isinstance(stream, Stream):
        return stream._is_finished_on_resuming()
    return finished


def _copy(batch: Any) -> Any:
    """A loop may take fields out of its batch, as by `batch.pop("labels")`."""
    return copy.copy(batch) if isinstance(batch, MutableMapping | list) else batch
