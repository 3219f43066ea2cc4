"""The digests in a length cache of format 1. They must never change, or it would not open."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import numpy as np

from seqbatch._samples.scan.files import file_state
from seqbatch._samples.scan.measure import Measurer
from seqbatch._samples.structure import is_tensor

_DEPTH = 6


def fingerprint_1(dataset: Any, measurer: Measurer) -> dict[str, str]:
    """Digests of the question asked, and of each of the dataset's attributes."""
    parts = {
        "the dataset's type": type(dataset).__qualname__,
        "the number of samples": len(dataset),
        "key": measurer.key,
        "axis": measurer.axis,
    }
    if isinstance(dataset, list | tuple | np.ndarray):
        parts["the samples"] = dataset
    for name, value in getattr(dataset, "__dict__", {}).items():
        parts[f"dataset.{name}"] = value
    return {name: _digest(value) for name, value in parts.items()}


def _digest(value: Any) -> str:
    digest = hashlib.sha256()
    for fact in _facts(value, _DEPTH, {}):
        digest.update(fact if isinstance(fact, bytes) else ascii(fact).encode())
    return digest.hexdigest()[:16]


def _facts(value: Any, depth: int, met: dict[int, Any]) -> Iterator[Any]:
    """Plain values that stay the same from run to run, and that lengths could depend on."""
    if isinstance(value, str | os.PathLike):
        yield os.fspath(value), file_state(value)
    elif value is None or isinstance(value, int | float | range | np.generic):
        yield value
    elif isinstance(value, np.ndarray) or is_tensor(value):
        yield tuple(value.shape)
        if value.ndim == 1 and depth == _DEPTH and not isinstance(value, np.memmap):
            yield from _facts(value.tolist(), depth - 1, met)  # sizes, offsets or paths
    elif depth and id(value) not in met:
        yield type(value).__qualname__
        met[id(value)] = value  # what all samples share is read once
        for part in _parts(value):
            yield from _facts(part, depth - 1, met)


def _parts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [repr(value).encode().hex()] if set(map(type, value)) <= {int, float} else value
    if type(value) is dict:
        return [*value, *value.values()]
    if isinstance(value, CodeType):
        return value.co_code.hex(), value.co_names, value.co_consts
    if hasattr(value, "__code__"):
        cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
        return value.__code__, value.__defaults__, cells
    if hasattr(value, "__reduce__") and type(value).__module__ in ("operator", "functools"):
        return value.__reduce__()[1:]  # itemgetter, partial
    if hasattr(value, "__getitem__") and not isinstance(value, Mapping):
        return [getattr(value, "__dict__", None)]  # a wrapped dataset
    plain = getattr(value, "__dict__", {}).items()  # a transform's settings
    return [
        getattr(value, "__name__", None),
        *(p for p in plain if isinstance(p[1], int | float | str)),
    ]
