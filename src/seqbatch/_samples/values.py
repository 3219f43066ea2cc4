"""A field's value as an array, and its shape. Collating, scanning and checking all ask here.

pandas, PIL and SciPy are known by their objects alone, and never imported.
"""

import numbers
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._samples.structure import MAX_DEPTH

Shape = tuple[int, ...]

PLAIN_MODES = ("L", "RGB", "RGBA", "I", "F", "I;16", "I;16L", "I;16B", "I;16N")  # PIL's
RAGGED = (
    "is a list whose parts differ in shape. Pad those too with the rule Pad(axis=(0, 1)), make it "
    "a tuple if they are separate fields, or keep them as they are with the rule `list`."
)
_NO_INTEGERS = np.zeros(0, np.int64)


class NotNumbersError(ValueError):
    """Its words follow the name of the sample."""


class MissingValueError(NotNumbersError):
    """It holds numbers, but some are marked as missing."""


class Numbers(NamedTuple):
    array: Array
    integers: Any = _NO_INTEGERS  # large ones that are floats in `array`, and must not be rounded
    meaning: str = ""  # its columns and units of time, in which all samples must agree


def comes_from(value: Any, package: str) -> bool:
    return any(base.__module__.partition(".")[0] == package for base in type(value).__mro__)


def is_image(value: Any) -> bool:
    return hasattr(value, "getbands") and comes_from(value, "PIL")


def needs_rule(value: Any) -> str:
    """What it is, if only `Pad` or `Stack` would make a tensor of it. Otherwise ""."""
    if isinstance(value, list):
        return "a list of times" if value and _is_time(value[0]) else ""
    if isinstance(value, np.ndarray | np.generic):
        kinds = {"O": "an object array", "M": "a datetime64", "m": "a timedelta64"}
        return kinds.get(value.dtype.kind, "")
    if is_image(value):
        return "a PIL image"
    is_table = hasattr(value, "to_numpy") and comes_from(value, "pandas")
    is_sparse = hasattr(value, "toarray") and comes_from(value, "scipy")
    return f"a {type(value).__name__}" if is_table or is_sparse else ""


def _is_time(value: Any) -> bool:
    return isinstance(value, np.datetime64 | np.timedelta64)


def to_numbers(value: Any, in_colour: bool = False, large: int = 2**24) -> Numbers:
    """`in_colour` makes an image grey, RGB or RGBA, where it has a palette or other channels.

    Integers under `large` are known to survive as floats.
    """
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise MissingValueError(
            "is a masked array, whose hidden values would be used. Call its .filled(value) first."
        )
    if not isinstance(value, list | tuple | np.ndarray | numbers.Number) and needs_rule(value):
        if hasattr(value, "columns"):
            return _table(value, large)
        value = _unwrap(value, in_colour)
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError):
        raise NotNumbersError(RAGGED) from None
    if array.dtype.kind in "Mm":
        if np.isnat(array).any():
            raise MissingValueError("has NaT, which no integer stands for. Fill or drop that time.")
        return Numbers(array.astype(np.int64), meaning=array.dtype.name)
    if array.dtype.kind not in "biufc":
        raise NotNumbersError(
            "must hold only numbers of at most 64 bits. To keep a field as it is, give it the rule "
            "`list`."
        )
    if array.dtype.kind in "fc" and isinstance(value, list | tuple):
        return Numbers(array, _large_integers(value, np.abs(array) >= large))
    if array.dtype == np.int32 and not hasattr(_first_leaf(value), "dtype"):
        return Numbers(array.astype(np.int64))  # Python's integers, on Windows with NumPy 1
    return Numbers(array)


def _unwrap(value: Any, in_colour: bool) -> Any:
    if is_image(value):
        if in_colour and value.mode not in PLAIN_MODES:
            has_alpha = value.mode in ("LA", "La", "PA", "RGBa") or "transparency" in value.info
            if value.mode == "La":
                value = value.convert("LA")
            colour_mode = "RGBA" if has_alpha else "RGB"
            value = value.convert("L" if value.mode == "1" else colour_mode)
        return np.asarray(value)
    if hasattr(value, "toarray"):
        return value.toarray()
    if hasattr(getattr(value, "dtype", None), "tz"):
        return value.to_numpy(value.dtype.base)  # in UTC
    return np.asarray(value.to_numpy()) if hasattr(value, "to_numpy") else value


def _table(frame: Any, large: int) -> Numbers:
    columns = []
    names = []
    for name, column in frame.items():
        try:
            found = to_numbers(column, large=large)
            columns.append(found)
        except NotNumbersError as error:
            raise type(error)(f"has a column {name!r} that {error}") from None
        names.append(f"{name!r} ({found.meaning})" if found.meaning else repr(name))
    if len({found.array.shape for found in columns}) != 1:
        raise NotNumbersError("has no columns, or some hold lists. Make each a field of its own.")
    array = np.stack([found.array for found in columns], axis=1)
    whole = [c.array.ravel() if c.array.dtype.kind in "iu" else c.integers for c in columns]
    risky = [part[abs(part * 1.0) >= large].tolist() for part in whole if array.dtype.kind in "fc"]
    return Numbers(array, np.array([*chain(*risky)], object), f"the columns {', '.join(names)}")


def _large_integers(value: Any, large: Array) -> Any:
    """NumPy makes floats of the integers in a mixed list."""
    if not large.any():
        return _NO_INTEGERS
    items = np.array(value, object)[large]
    return np.array([int(item) for item in items if isinstance(item, numbers.Integral)], object)


def _first_leaf(value: Any) -> Any:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value


def has_parts(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def is_nested(value: Any) -> bool:
    """Whether its parts may differ in shape."""
    return isinstance(value, list | tuple) or getattr(getattr(value, "dtype", 0), "kind", 0) == "O"


def shape_of(value: Any) -> Shape | None:
    """A ragged list's largest size on each axis. None for what has no size and is no number.

    >>> shape_of([[6], [7, 8, 9]]), shape_of("word"), shape_of(1.5), shape_of(None)
    ((2, 3), (4,), (), None)
    """
    if type(value) is list and value and type(value[0]) in (int, float, str):
        return (len(value),)
    if hasattr(value, "shape") and not (is_nested(value) and len(value.shape) == 1):
        return tuple(value.shape)
    if isinstance(value, int | float):
        return ()
    if is_image(value):
        bands = len(value.getbands())
        return (value.height, value.width, bands) if bands > 1 else (value.height, value.width)
    if not hasattr(value, "__len__"):
        return None
    shape = [len(value)]
    parts = value
    while is_nested(parts) and len(parts) and len(shape) < MAX_DEPTH:
        if not has_parts(next(iter(parts))):
            break
        parts = [*filter(has_parts, parts)]
        if not any(map(is_nested, parts)):
            return (*shape, *map(max, zip(*{tuple(part.shape) for part in parts}, strict=False)))
        shape.append(max(map(len, parts)))
        inner = next((next(iter(part)) for part in parts if len(part)), None)
        # Each list once, or one that contains itself would multiply.
        parts = [*{id(part): part for part in chain(*parts)}.values()] if has_parts(inner) else ()
    return tuple(shape)
