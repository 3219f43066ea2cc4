"""Read the user's source from an epoch's start, or from one of its own states."""

import json
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any

import numpy as np
import torch

from seqbatch._loading.duplicates import digest_of
from seqbatch._loading.position import has_state, pass_on_epoch
from seqbatch._samples.reading import refuse_table
from seqbatch._samples.scan.measure import Length, Measurer
from seqbatch._samples.scan.stream import length_in_stream, looking_ahead

MAX_STATE = 2**20  # characters; a source with a larger state is resumed by replaying
_KIND = "$"  # the key under which a value that JSON lacks names its type
_WATCHED = 9  # samples, so that a ring of up to 8 buffers is noticed

# Gives this process's share of the samples. It is told whether they go on from a loaded state.
Own = Callable[[bool], Iterator[Any]]


def extend_checksum(checksum: int, lengths: list[Length]) -> int:
    return zlib.crc32(np.array(lengths, "<f8").tobytes(), checksum)


@dataclass(frozen=True)
class EpochStart:
    """The source's state there, and its first lengths, by which to know that place again."""

    epoch: int
    state: str | None
    samples: int
    checksum: int


class ChangedSourceError(ValueError):
    """No way of resuming can go on from that state."""


class _NotOverwritten:
    """A source's samples. It is an error if reading one of the first few changes the very first."""

    def __init__(self, samples: Iterator[Any], name: str) -> None:
        self._samples = samples
        self._name = name
        self._read: list[Any] = []

    def __iter__(self) -> "_NotOverwritten":
        return self

    def __next__(self) -> Any:
        if len(self._read) == _WATCHED:
            return next(self._samples)
        before = digest_of(self._read[:1], is_quick=True)
        sample = next(self._samples)
        if digest_of(self._read[:1], is_quick=True) != before:
            raise ValueError(
                f"The {self._name} overwrites its earlier samples with each new one, so a buffer "
                "would hold copies of the last. Yield a new dict and new arrays each time."
            )
        self._read.append(None if self._read else sample)
        return sample


class Source:
    def __init__(self, iterable: Any, measurer: Measurer, is_capped: bool) -> None:
        refuse_table(iterable)
        if isinstance(iterable, str | bytes | os.PathLike):
            raise TypeError(
                f"source must be an iterable of samples, but is the text or path {iterable!r:.60}. "
                "Open the file first, as by datasets.load_dataset(..., streaming=True)."
            )
        self.iterable = iterable
        self.name = type(iterable).__name__
        is_indexed = isinstance(iterable, Sequence) or not hasattr(iterable, "__iter__")
        is_stepwise = isinstance(iterable, deque) or has_state(iterable)
        self.has_index = is_indexed and hasattr(iterable, "__len__") and not is_stepwise
        self.measurer = measurer
        self.is_capped = is_capped  # by max_tokens, which must then hold for every field
        self.reset_state: str | None = None  # makes it forget the state that it was given

    def set_epoch(self, epoch: int) -> None:
        pass_on_epoch(self.iterable, epoch)

    def state(self) -> str | None:
        """None if it has none that can be kept."""
        with suppress(Exception):  # its own code runs, and replaying always remains
            text = to_text(self.iterable.state_dict()) if has_state(self.iterable) else None
            if text is not None and len(text) <= MAX_STATE:
                return text
        return None

    def prepare(self, epoch: int) -> None:
        """Make its next pass a whole one of `epoch`."""
        self._load(self.reset_state)
        self.reset_state = None
        self.set_epoch(epoch)

    def jump(self, state: str, start: EpochStart, own: Own) -> None:
        """Make its next pass go on from `state`."""
        unloaded = self.state()
        self.set_epoch(start.epoch)
        self._load(state)
        self.reset_state = self._find_reset(start, unloaded, own)
        self._load(state)

    def samples(self, first: int = 0, step: int = 1) -> Iterator[Any]:
        """Unlike a generator, it goes on after an error that the caller has caught.

        `first` and `step` are for a source that has an index.
        """
        if self.has_index:  # it need not raise IndexError
            return map(self.iterable.__getitem__, range(first, len(self.iterable), step))
        return _NotOverwritten(iter(self.iterable), self.name)

    def measured(self, first: int = 0, own: Own | None = None) -> Iterator[tuple[int, Any, Length]]:
        """Each sample's place, counted from `first`, the sample and its length."""
        samples = self.samples() if own is None else own(first > 0)
        samples = looking_ahead(samples, self.measurer, self.is_capped)
        return starmap(self._with_length, enumerate(samples, first))

    def _with_length(self, place: int, sample: Any) -> tuple[int, Any, Length]:
        length = length_in_stream(sample, self.measurer, f"sample {place} of the stream")
        return place, sample, length

    def _find_reset(self, start: EpochStart, unloaded: str | None, own: Own) -> str | None:
        """Sources differ in how they forget a loaded state, so each way is tried on this one.

        `datasets` and torchdata take an empty state to mean none. Others need the state from the
        epoch's start or from before any was loaded, and some use a loaded state only once.
        """
        for state in ["{}", start.state, unloaded, None]:
            with suppress(Exception):
                self._load(state)
                first = islice(self.measured(0, own), start.samples)
                if extend_checksum(0, [length for _, _, length in first]) == start.checksum:
                    return state
        raise ChangedSourceError(
            f"The {self.name} does not begin as it did when the state was saved. Either it has "
            "other samples, or it cannot forget a loaded state, so later epochs would lose "
            "samples. Resume with the same data, and make the source's load_state_dict affect "
            "only its next pass."
        )

    def _load(self, state: str | None) -> None:
        if state is not None:
            self.iterable.load_state_dict(from_text(state))


def to_text(state: Any) -> str:
    """A source's state as JSON, so that a stream's state stays plain whatever is in it.

    Raises TypeError for anything but numbers, strings, bytes, arrays and containers of them.
    """
    return json.dumps(_tagged(state), separators=(",", ":"))


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != _KIND for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {_KIND: "dict", "value": _tagged(list(value.items()))}
    if isinstance(value, tuple | set | bytes):
        return {_KIND: type(value).__name__, "value": _tagged(list(value))}
    if isinstance(value, torch.Tensor):
        return {_KIND: "tensor", "value": _tagged(value.numpy(force=True))}
    if isinstance(value, np.ndarray):
        return {_KIND: "array", "value": value.tolist(), "dtype": value.dtype.str}
    return value.item() if isinstance(value, np.generic) else value


def _untagged(fields: dict[str, Any]) -> Any:
    if _KIND not in fields:
        return fields
    if fields[_KIND] == "array":
        return np.array(fields["value"], fields["dtype"])
    makers: dict[str, Any] = {"dict": dict, "set": set, "bytes": bytes, "tensor": torch.from_numpy}
    return makers.get(fields[_KIND], tuple)(fields["value"])
