"""What is noted of a few samples, to tell later whether their lengths are worth bucketing by."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from seqbatch._samples.structure import FieldPath, Kind, field_name, is_mask, is_tensor, walk
from seqbatch._samples.values import Shape, shape_of


class Glimpse(NamedTuple):
    measured: Any  # the name of the field whose length was taken, or "" for the whole sample
    shapes: dict[Any, Shape]  # of each sequence, by its field's name
    real_lengths: dict[str, int]  # what it may have been before padding, by a `key` that gives it

    def size(self, name: Any, axis: int) -> int:
        return size_on(self.shapes.get(name), axis)

    def length(self, axis: int) -> int:
        return size_on(self.shapes[self.measured], axis)

    def longer(self, axis: int) -> set[Any]:
        """The fields that are longer than the measured one."""
        length = self.length(axis)
        return {name for name, shape in self.shapes.items() if size_on(shape, axis) > length}


def size_on(shape: Shape | None, axis: int) -> int:
    """0 if it has no such axis."""
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else 0


def spell(name: Any) -> str:
    """A field's name as Python code."""
    return f'"{name}"' if isinstance(name, str) and name.isidentifier() else repr(name)


def possible_real_lengths(sample: Any, measured: Any) -> dict[str, int]:
    """What a padded sample's real length may be, keyed by the code of a `key` that gives it.

    The likeliest come first: a mask's sum, a field of one integer, the steps before the padding.
    """
    masks: dict[str, int] = {}
    numbers: dict[str, int] = {}
    unpadded: dict[str, int] = {}
    for path, kind, value in _on_host(sample):
        field = "sample" + _subscripts(sample, path)
        shape = shape_of(value) or ()
        if kind is Kind.SEQUENCE and is_mask(path) and len(shape) == 1:
            masks[f"lambda sample: sum({field})"] = int(np.count_nonzero(value))
        elif shape in ((), (1,)) and np.asarray(value).dtype.kind in "iu":
            key = f"lambda sample: {field}[0]" if shape else spell(field_name(path))
            numbers[key] = np.asarray(value).item()
        elif value is measured and len(shape) in (1, 2):
            with suppress(TypeError, ValueError, RuntimeError):  # ragged, or not for NumPy
                unpadded |= _without_padding(np.asarray(value), field)
    return masks | numbers | unpadded


def _on_host(sample: Any) -> Iterator[tuple[FieldPath, Kind, Any]]:
    for path, kind, value in walk(sample):
        if kind in (Kind.SEQUENCE, Kind.NUMBER) and (not is_tensor(value) or value.is_cpu):
            yield path, kind, value


def _subscripts(sample: Any, path: FieldPath) -> str:
    if not path:
        return ""
    if isinstance(path[0], str) and not hasattr(sample, "keys"):
        return f".{path[0]}" + _subscripts(getattr(sample, path[0]), path[1:])
    return f"[{spell(path[0])}]" + _subscripts(sample[path[0]], path[1:])


def _without_padding(values: Any, field: str) -> dict[str, int]:
    """The length without padding, if the values end in a run of one number."""
    if len(values) < 2 or not values.size or (values[-2:] != values.flat[-1]).any():
        return {}
    pad_value = values.flat[-1].item()
    differs = f"(np.asarray({field}) != {pad_value})"
    if values.ndim == 1:
        return {f"lambda sample: {differs}.sum()": int((values != pad_value).sum())}
    real_rows = int((values != pad_value).any(axis=1).sum())
    return {f"lambda sample: {differs}.any(axis=1).sum()": real_rows}
