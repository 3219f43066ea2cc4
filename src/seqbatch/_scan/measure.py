"""The length of one sample, by `key` and `axis`."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from seqbatch._arguments import whole
from seqbatch._messages import listing
from seqbatch._samples.structure import (
    CONTAINERS,
    MAX_DEPTH,
    Kind,
    children,
    field_name,
    kind_of,
    spellings,
    walk,
)

Key = str | int | tuple[str | int, ...] | list[str | int] | Callable[[Any], Any] | None
Length = float | tuple[float, ...]
Shape = tuple[int, ...]


class Measurer:
    def __init__(self, key: Key, axis: int) -> None:
        paths = tuple(key) if isinstance(key, tuple | list) else (key,)
        named = bool(paths) and all(isinstance(path, str | int) for path in paths)
        if not (named or key is None or callable(key)):
            raise TypeError(
                "key must be a field's name or position, a tuple of them, or a function of the "
                f"sample, but is {reprlib.repr(key)}."
            )
        self.key, self.axis = key, whole("axis", axis, least=None)
        self.paths = tuple(map(str, paths)) if named else ()

    def __call__(self, sample: Any, where: str) -> Length:
        return self.measure(sample, where)[0]

    def fields(self, sample: Any, where: str) -> list[Any]:
        """The values that `key` picks out."""
        if callable(self.key):
            result = self.key(sample)
            return list(result) if isinstance(result, tuple) else [result]
        if self.key is None:
            return [_first_sequence(sample, where)]
        return [_look_up(sample, path, where) for path in self.paths]

    def measure(self, sample: Any, where: str) -> tuple[Length, Shape]:
        """The length, and the shape of the first field that it came from."""
        values = self.fields(sample, where)
        shapes = [_shape(value, where) for value in values]
        lengths = tuple(self._length(*pair, where) for pair in zip(values, shapes, strict=True))
        return (lengths[0] if len(lengths) == 1 else lengths), shapes[0]

    def _length(self, value: Any, shape: Shape, where: str) -> float:
        if not shape:  # a field that is itself the length, such as a duration
            number: float = value.item() if hasattr(value, "item") else value
            if isinstance(number, bool | complex) or not 0 <= number < math.inf:
                raise ValueError(
                    f"{where} has length {number}, but a length must be a finite number, not "
                    "negative. Check key, or correct that sample."
                )
            return number
        if shape == (0,):
            return 0
        if not -len(shape) <= self.axis < len(shape):
            raise ValueError(
                f"axis={self.axis} is out of range for {where}, whose shape is {shape}. Run "
                "seqbatch.check_dataset(dataset) to list the fields' shapes."
            )
        return shape[self.axis]


def _shape(value: Any, where: str) -> Shape:
    if hasattr(value, "shape"):
        return tuple(value.shape)
    if isinstance(value, int | float | np.number):
        return ()
    if not hasattr(value, "__len__"):
        raise TypeError(
            f"{where} has {reprlib.repr(value)} where a sequence or a length should be. Check key, "
            "or run seqbatch.check_dataset(dataset) to list every such sample."
        )
    shape = [len(value)]
    while isinstance(value, list | tuple) and value and len(shape) < MAX_DEPTH:
        value = value[0]
        shape += [len(value)] if isinstance(value, list | tuple) else getattr(value, "shape", ())
    return tuple(shape)


def _first_sequence(sample: Any, where: str) -> Any:
    for _, kind, value in walk(sample):
        if kind in (Kind.SEQUENCE, Kind.EMPTY):
            return value
        if kind is Kind.NONE and value is sample:
            break
    raise ValueError(
        f"{where} has no array or list of numbers to measure: it is {reprlib.repr(sample)}. Pass "
        "key: a field's name, or a function that gives a sample's length."
    )


_MISSING = object()


def _look_up(sample: Any, path: str, where: str) -> Any:
    value = _follow(sample, path, top=True)
    if value is _MISSING:
        fields = [
            repr(field_name(at)) for at, kind, _ in walk(sample) if at and kind not in CONTAINERS
        ]
        raise ValueError(
            f"key names the field {path!r}, which {where} does not have. Its fields are: "
            f"{listing(fields, 20) or 'none'}."
        )
    return value


def _follow(value: Any, path: str, top: bool = False) -> Any:
    kind = kind_of(value, top)
    if kind in CONTAINERS:
        fields = children(value, kind)
        for position, name in enumerate(fields):
            for spelling in spellings(name, position, len(fields), kind):
                if path == spelling:
                    return fields[name]
                if path.startswith(spelling + "."):
                    found = _follow(fields[name], path[len(spelling) + 1 :])
                    if found is not _MISSING:
                        return found
    return _MISSING
