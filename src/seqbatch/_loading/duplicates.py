"""Notice that ranks or DataLoader workers hold the same data, by comparing digests of it."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from seqbatch._loading.ranks import Ranks
from seqbatch._samples.structure import CONTAINERS, FieldPath, Kind, walk

_VALUES = 16  # of each array, by which a worker knows a sample
_FIELDS = 64  # of a sample, likewise
_PLAIN = (str, bytes, int, float, bool, type(None))
_READABLE = (*_PLAIN, np.ndarray, torch.Tensor)


def digest_of(value: Any, *, is_quick: bool = False) -> int:
    """A number for the contents of a sample or a batch, which is the same in every process.

    Of an unknown object it reads the plain attributes. It passes over tensors that the host would
    wait for. With `is_quick`, it reads a few values of each field, so its cost is bounded.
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
        elif kind is Kind.OBJECT and not isinstance(field, _PLAIN) and hasattr(field, "__dict__"):
            yield field  # which marks the digest as incomplete
            yield from (one for one in vars(field).values() if isinstance(one, _READABLE))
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


def sure_digest(batch: Any) -> int | None:
    """None where an equal digest would prove nothing: for a bare number, or an unreadable part."""
    is_known = not isinstance(batch, _PLAIN) and None not in _contents(batch, _VALUES)
    return digest_of(batch) if is_known else None


class Summary:
    """Of some samples, whatever their order. It reads the contents only of the longest."""

    def __init__(self) -> None:
        self._lengths = 0
        self._longest: Any = None
        self._of_longest = 0
        self._first: tuple[Any, int] | None = None
        self._is_varied = False

    def add(self, sample: Any, length: Any) -> None:
        self._lengths += hash((length,))
        if self._longest is None or length > self._longest:
            self._longest = length
            self._of_longest = 0
        digest = digest_of(sample, is_quick=True) if length == self._longest else 0
        self._of_longest += digest
        self._first = self._first or (length, digest)
        self._is_varied |= (length, digest) != self._first

    def digest(self) -> int:
        """0 for samples that are all alike, as other shards' may be so too."""
        return digest_of((self._lengths, self._of_longest)) if self._is_varied else 0
