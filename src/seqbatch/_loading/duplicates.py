"""Notice that ranks or DataLoader workers hold the same data, by comparing digests of it."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch

from seqbatch._base.messages import warn
from seqbatch._base.ranks import Ranks
from seqbatch._loading.workers import SharedState, worker_place
from seqbatch._samples.structure import CONTAINERS, FieldPath, walk

_FIRST = 64  # samples of each worker that are compared in order
_TELLING = 8  # lengths that must agree before it is no coincidence
_VALUES = 16  # of each array, by which a worker knows a sample
_FIELDS = 64  # of a sample, likewise
_PLAIN = (str, bytes, int, float, bool, type(None))


def digest_of(value: Any, *, is_quick: bool = False) -> int:
    """A number for the contents of a sample or a batch, which is the same in every process.

    It passes over unknown objects, and tensors that the host would wait for. With `is_quick`, it
    reads only a few values of each field, so that its cost does not grow with their size.
    """
    parts = islice(_contents(value, _VALUES), _FIELDS) if is_quick else _contents(value, None)
    digest = hashlib.sha256()
    for part in filter(None, parts):
        digest.update(b"%d:" % len(part))  # so that it matters where a field ends
        digest.update(part)
    return int.from_bytes(digest.digest()[:7], "little")  # which fits an int64


def _contents(value: Any, most: int | None) -> Iterator[bytes | None]:
    """Each field's size and up to `most` of its values, or None where they cannot be read."""
    try:
        for field in _fields(value, most, ()):
            yield _bytes_of(field, most)
    except ValueError:  # it contains itself
        yield None


def _fields(value: Any, most: int | None, path: FieldPath) -> Iterator[Any]:
    """A list of plain values is one field. Any other list is entered."""
    for place, kind, field in walk(value, path):
        if isinstance(field, list) and kind not in CONTAINERS:
            items = _spread(field, most)
            yield len(field)
            if set(map(type, items)).issubset(_PLAIN):
                yield repr(items)
            else:
                yield from _fields(tuple(items), most, place)
        elif kind not in CONTAINERS:
            yield field


def _bytes_of(field: Any, most: int | None) -> bytes | None:
    if isinstance(field, str | bytes):
        return repr((len(field), _spread(field, most))).encode()
    if isinstance(field, _PLAIN):
        return repr(field).encode()
    if isinstance(field, np.ndarray | np.generic) and field.dtype != object:
        return b"%d:%b" % (field.size, _spread(field.flat, most).tobytes())
    is_dense = isinstance(field, torch.Tensor) and field.layout == torch.strided
    if is_dense and field.is_cpu and not field.is_nested:
        values = _spread(field.reshape(-1), most)
        known_to_numpy = values.double() if values.is_floating_point() else values
        return b"%d:%b" % (field.numel(), known_to_numpy.numpy(force=True).tobytes())
    return None


def _spread(values: Any, most: int | None) -> Any:
    """From end to end, as samples may share their start."""
    return values[:: 1 + len(values) // most if most else 1]


def all_alike(digests: Iterable[int]) -> bool:
    return len(set(digests)) <= 1


def any_alike(digests: Iterable[int | None]) -> bool:
    known = list(filter(None, digests))
    return len(set(known)) < len(known)


def all_ranks_hold(ranks: Ranks, value: Any) -> bool:
    """Collective: whether the value is the same on every rank, as far as it can be read."""
    return all_alike(ranks.objects(digest_of(value)))


def two_ranks_hold(ranks: Ranks, value: Any) -> bool:
    """Collective: whether two ranks are sure to have the same value. None is no value."""
    is_known = value is not None and None not in _contents(value, None)
    return any_alike(ranks.objects(digest_of(value) if is_known else None))


class WorkerWatch:
    """Compares workers' first samples at once, and for a source that shuffles, all at the end."""

    def __init__(self, source: Any, shared: SharedState) -> None:
        self._source = source
        self._shared = shared
        self._worker, self._workers = worker_place()
        self._is_watching = self._workers > 1
        self._first: list[tuple[Any, int]] = []  # (length, digest)
        self._sum = 0  # of all the digests, whatever their order

    def see(self, sample: Any, length: Any) -> None:
        if self._is_watching:
            digest = digest_of((length, sample), is_quick=True)
            self._sum += digest
            if len(self._first) < _FIRST:
                self._first.append((length, digest))

    def compare(self, *, is_over: bool) -> None:
        if self._is_watching and self._first and self._is_duplicated(is_over):
            self._is_watching = False
            warn(
                f"The {self._workers} DataLoader workers read the same samples from this "
                f"{type(self._source).__name__}, so each is duplicated. Shard the source with "
                "torch.utils.data.get_worker_info(), or use at most one worker."
            )

    def _is_duplicated(self, is_over: bool) -> bool:
        if isinstance(self._source, Sequence) or not hasattr(self._source, "__iter__"):
            return self._worker == 0
        lengths, digests = zip(*self._first, strict=True)
        # Samples that resemble each other may do so across shards too, and prove nothing.
        are_distinct = 2 * len(set(digests)) > len(digests)
        # Lengths agree even where samples are augmented at random.
        are_telling = len(lengths) >= _TELLING and len(set(lengths)) > 1
        summaries = [lengths if are_telling else digests] if are_telling or are_distinct else []
        if is_over and are_distinct:
            summaries.append(self._sum)
        posted = [self._shared.post(row, digest_of(one)) for row, one in enumerate(summaries)]
        return any(map(any_alike, posted))
