"""Notice when a stream's workers all read the same samples."""

import zlib
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from seqbatch._base.messages import warn
from seqbatch._loading.streams.state import worker_place
from seqbatch._loading.streams.workers import SharedState

_FIRST = 64  # samples that are compared in order
_TELLING = 8  # lengths that must agree before it is no coincidence
_VALUES = 16  # the values or fields of a sample that its fingerprint covers


class DuplicateWatch:
    """Compares the first samples at once, and for a source that shuffles, all at the end."""

    def __init__(self, source: Any, shared: SharedState) -> None:
        self._source = source
        self._shared = shared
        self._worker, self._workers = worker_place()
        self._is_watching = self._workers > 1
        self._first: list[tuple[Any, int]] = []  # (length, fingerprint)
        self._sum = 0

    def see(self, sample: Any, length: Any) -> None:
        if self._is_watching:
            fingerprint = zlib.crc32(repr((length, _some_values(sample))).encode())
            self._sum += fingerprint
            if len(self._first) < _FIRST:
                self._first.append((length, fingerprint))

    def compare(self, *, is_over: bool) -> None:
        if not (self._is_watching and self._first):
            return
        lengths, fingerprints = zip(*self._first, strict=True)
        # Samples that resemble each other may do so across shards too, and prove nothing.
        are_distinct = 2 * len(set(fingerprints)) > len(fingerprints)
        # Lengths agree even where samples are augmented at random.
        are_telling = len(lengths) >= _TELLING and len(set(lengths)) > 1
        if isinstance(self._source, Sequence) or not hasattr(self._source, "__iter__"):
            is_duplicated = self._worker == 0
        else:
            start = lengths if are_telling else fingerprints
            is_duplicated = (are_telling or are_distinct) and self._is_shared(0, start)
            is_duplicated |= is_over and are_distinct and self._is_shared(1, self._sum)
        if is_duplicated:
            self._is_watching = False
            warn(
                f"The {self._workers} DataLoader workers read the same samples from this "
                f"{type(self._source).__name__}, so each is duplicated. Shard the source with "
                "torch.utils.data.get_worker_info(), or use at most one worker."
            )

    def _is_shared(self, kind: int, summary: Any) -> bool:
        return self._shared.is_shared(kind, self._worker, summary)


def _some_values(value: Any, depth: int = 3) -> Any:
    """A few of its values, at a cost that does not grow with its size."""
    if isinstance(value, Tensor) and value.is_cpu and not value.is_sparse:
        value = value.reshape(-1)
        return value[:: 1 + len(value) // _VALUES].tolist()
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        return value.flat[:: 1 + value.size // _VALUES].tobytes()
    if isinstance(value, str | bytes):
        return value[: _VALUES * 8]
    if isinstance(value, Mapping | list | tuple) and depth:
        parts = value.values() if isinstance(value, Mapping) else value
        return [_some_values(part, depth - 1) for part in islice(parts, _VALUES)]
    return value if isinstance(value, int | float) else None
