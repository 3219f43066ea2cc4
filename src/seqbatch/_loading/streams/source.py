"""Read the user's source from an epoch's start, or from one of its own states."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, starmap
from typing import Any

import numpy as np
import torch

from seqbatch._base.messages import warn
from seqbatch._loading.position import has_state, pass_on_epoch
from seqbatch._samples.scan.measure import Length, Measurer

MAX_STATE = 2**20  # characters; a source with a larger state is resumed by replaying
_KIND = "$"  # the key under which a value that JSON lacks names its type


def extend_checksum(checksum: int, lengths: list[Length]) -> int:
    return zlib.crc32(np.array(lengths, "<f8").tobytes(), checksum)


@dataclass(frozen=True)
class EpochStart:
    """The source's state there, and its first lengths, by which to know that place again."""

    epoch: int
    state: str | None
    samples: int
    checksum: int


class Source:
    def __init__(self, iterable: Any, measurer: Measurer) -> None:
        self.iterable = iterable
        self.measurer = measurer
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

    def jump(self, state: str, start: EpochStart) -> None:
        """Make its next pass go on from `state`."""
        self.set_epoch(start.epoch)
        self._load(state)
        self.reset_state = self._find_reset(start)
        self._load(state)

    def measured(self, first: int = 0) -> Iterator[tuple[int, Any, Length]]:
        """Each sample's place, counted from `first`, the sample and its length.

        Unlike a generator, it goes on after an error that the caller has caught.
        """
        samples = self.iterable
        if not hasattr(samples, "__iter__") and hasattr(samples, "__len__"):
            # It need not raise IndexError.
            samples = map(samples.__getitem__, range(len(samples)))
        return starmap(self._with_length, enumerate(samples, first))

    def _with_length(self, place: int, sample: Any) -> tuple[int, Any, Length]:
        return place, sample, self.measurer(sample, f"sample {place} of the stream")

    def _find_reset(self, start: EpochStart) -> str | None:
        """Sources differ in how they forget a loaded state, so each way is tried on this one.

        `datasets` and torchdata take an empty state to mean none. Others need the state from the
        epoch's start, and some use a loaded state only once.
        """
        for state in ["{}", start.state, None]:
            with suppress(Exception):
                self._load(state)
                lengths = [length for _, _, length in islice(self.measured(), start.samples)]
                if extend_checksum(0, lengths) == start.checksum:
                    return state
        warn(
            f"The {type(self.iterable).__name__} does not begin as it did when the state was "
            "saved. Either it has other samples, or it cannot forget a loaded state, and its later "
            "passes may then lack some."
        )
        return start.state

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
