"""A digest of a sample or a batch, by which ranks can tell whether they have the same."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from seqbatch._samples.structure import CONTAINERS, MAX_DEPTH, children, is_tensor, kind_of


def digest_of(value: Any) -> str | None:
    """None if it holds nothing, an unknown object, or a tensor that the host would wait for."""
    digest = hashlib.sha256()
    is_empty = True
    for part in _contents(value, 0):
        if part is None:
            return None
        digest.update(part)
        is_empty = False
    return None if is_empty else digest.hexdigest()


def _contents(value: Any, depth: int) -> Iterator[bytes | None]:
    if is_tensor(value) and value.is_cpu and not (value.is_sparse or value.is_nested):
        known_to_numpy = value.double() if value.is_floating_point() else value
        yield known_to_numpy.numpy(force=True).tobytes()
    elif isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        yield value.tobytes()
    elif value is None or isinstance(value, str | bytes | int | float):
        yield repr(value).encode()
    elif depth < 2 * MAX_DEPTH and isinstance(value, list):
        for part in value:
            yield from _contents(part, depth + 1)
    elif depth < 2 * MAX_DEPTH and (kind := kind_of(value)) in CONTAINERS:
        for part in children(value, kind).values():
            yield from _contents(part, depth + 1)
    else:
        yield None
