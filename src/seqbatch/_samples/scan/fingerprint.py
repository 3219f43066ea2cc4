"""What a cache of lengths remembers of its dataset: all that is in memory, and no sample read."""

import hashlib
import logging
import os
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

from seqbatch._samples.reading import is_torchs
from seqbatch._samples.scan.files import Folders, file_state
from seqbatch._samples.scan.measure import Measurer
from seqbatch._samples.structure import is_tensor

_DEPTH = 24
_WRAPPERS = 3  # datasets inside datasets, whose attributes each get a digest
_PLAIN = (type(None), int, float, complex, range, slice, np.generic, np.dtype)


def fingerprint(
    dataset: Any, measurer: Measurer, cache_key: str | None, is_cache: Callable[[str], bool]
) -> dict[str, str]:
    """Digests of the question asked, and of each attribute, unless the user names the data."""
    parts = {
        "the number of samples": len(dataset),
        "key": measurer.key,
        "axis": measurer.axis,
        "cache_key": cache_key and cache_key.encode(errors="backslashreplace"),
    }
    if cache_key is None:
        parts |= _attributes(dataset, "dataset", _WRAPPERS)
    folders = Folders(is_cache)
    digests = {}
    for name, value in parts.items():
        if name != "key":
            folders.allow([value])
        digests[name] = _Reader(folders).digest([value], _DEPTH)
    return digests


def _attributes(dataset: Any, name: str, wrappers: int) -> dict[str, Any]:
    parts: dict[str, Any] = {
        f"{name}'s type": type(dataset),
        f"{name}'s __getitem__": getattr(type(dataset), "__getitem__", None),
    }
    if isinstance(dataset, list | tuple | dict | np.ndarray) or is_tensor(dataset):
        parts[f"{name}'s samples"] = dataset
    bases = (vars(base) for base in reversed(type(dataset).__mro__))
    of_class = {key: value for base in bases for key, value in _settings(base, base)}
    for key, value in (of_class | _state(dataset)).items():
        if wrappers and is_torchs(value, "Dataset"):
            parts |= _attributes(value, f"{name}.{key}", wrappers - 1)
        else:
            parts[f"{name}.{key}"] = value
    return parts


def _settings(names: Iterable[str], values: Any) -> list[tuple[str, Any]]:
    """Those of a class's or module's variables that are plain constants."""
    found = ((name, values.get(name)) for name in names if not name.startswith("__"))
    return [pair for pair in found if isinstance(pair[1], int | float | str)]


def _state(value: Any) -> dict[str, Any]:
    slots = (vars(base).get("__slots__", ()) for base in type(value).__mro__)
    names = [name for some in slots for name in ([some] if isinstance(some, str) else some)]
    in_slots = {name: getattr(value, name, None) for name in names if not name.startswith("__")}
    return {**in_slots, **getattr(value, "__dict__", {})}


class _Reader:
    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._met: dict[int, Any] = {}

    def digest(self, values: Iterable[Any], depth: int) -> str:
        digest = hashlib.sha256()
        for value in values:
            for fact in self._facts(value, depth):
                digest.update(ascii(fact).encode())
        return digest.hexdigest()[:16]

    def _facts(self, value: Any, depth: int) -> Iterator[Any]:
        """Plain values that stay the same from run to run."""
        met = self._met
        if isinstance(value, str | os.PathLike):
            yield os.fspath(value), file_state(value) or self._folders.state(value)
        elif isinstance(value, _PLAIN):
            yield value
        elif isinstance(value, bytes | bytearray):
            yield len(value), zlib.crc32(value)
        elif isinstance(value, type | ModuleType | logging.Logger):
            yield getattr(value, "__qualname__", None)
        elif isinstance(value, list | tuple) and set(map(type, value)) <= {int, float}:
            yield value[:]
        elif isinstance(value, set | frozenset):
            digests = (_Reader(self._folders).digest([member], depth - 1) for member in value)
            yield sorted(digests) if depth else None
        elif id(value) in met:
            yield met[id(value)][0]  # what all samples share is read once
        elif depth:
            met[id(value)] = None, value  # which keeps it alive, and so its id its own
            parts = _parts(value, self._folders)
            met[id(value)] = self.digest([type(value), *parts], depth - 1), value
            yield met[id(value)][0]


def _parts(value: Any, folders: Folders) -> Iterable[Any]:
    if isinstance(value, np.ndarray) or is_tensor(value):
        return tuple(value.shape), _contents(value)
    if isinstance(value, list | tuple | deque):
        return value
    if isinstance(value, dict | MappingProxyType):
        return *value.keys(), *value.values()
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, FunctionType):
        empty = CellType()
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != empty]
        constants = _settings(value.__code__.co_names, value.__globals__)
        folders.allow(constant for _, constant in constants)
        return value.__code__, value.__defaults__, value.__kwdefaults__, cells, constants
    package = type(value).__module__.partition(".")[0]
    if package == "pandas" and hasattr(value, "to_numpy"):
        return [*value.items()] if value.ndim > 1 else [value.to_numpy()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if package in ("operator", "array", "re"):
        return [repr(value).encode()]
    state = _state(value)
    folders.allow(state.values())
    return getattr(value, "__name__", None) if callable(value) else None, state


def _contents(array: Any) -> Any:
    if isinstance(array, np.memmap):
        return array.filename
    if is_tensor(array):
        try:
            array = array.detach().cpu().numpy()
        except (TypeError, RuntimeError):  # sparse, or of a dtype that NumPy lacks
            return None
    if array.dtype.kind in "OU":
        return array.ravel().tolist()  # paths, perhaps
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
