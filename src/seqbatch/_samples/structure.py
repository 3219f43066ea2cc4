"""What a sample or a batch is made of, and the one way through it.

`walk` reads a structure, and `map_fields` rebuilds it. Each asks its `kind_at` what a value is, and
enters those that are `CONTAINERS`. Code that goes through several structures side by side takes
the same steps itself: `check_depth`, `children` and `rebuild`.
"""

import copy
import dataclasses
import numbers
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any

import numpy as np

from seqbatch._base.messages import first_few

FieldPath = tuple[Any, ...]

MAX_DEPTH = 32


class Kind(Enum):
    """The values are how messages name each kind."""

    MAPPING = "a mapping"
    NAMED_TUPLE = "a named tuple"
    DATACLASS = "a dataclass"
    TUPLE = "a tuple"
    LIST = "a list"  # of any values, in a batch. A sample's lists are one of the kinds below.
    SEQUENCE = "an array"
    NUMBER = "a number"
    EMPTY = "an empty list"  # fits a sequence of any rank, and a list of objects
    NONE = "None"
    OBJECT = "a string or other object"


class Unread:
    """An array in a file, of which a slice reads only those steps."""

    ndim = 1

    def __init__(self, length: int, read: Callable[[slice], Any]) -> None:
        self.shape = (length,)
        self._read = read

    def __getitem__(self, steps: slice) -> Any:
        return self._read(steps)


KindAt = Callable[[Any, FieldPath], Kind]  # from a value and its place

CONTAINERS = (Kind.MAPPING, Kind.NAMED_TUPLE, Kind.DATACLASS, Kind.TUPLE, Kind.LIST)
_COMMON_TYPES = {dict: Kind.MAPPING, tuple: Kind.TUPLE, int: Kind.NUMBER, str: Kind.OBJECT}
_NUMBERS = (int, float, complex, np.bool_, np.number, numbers.Real)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def kind_of(value: Any, top: bool = False) -> Kind:
    """`top` says that `value` is a whole sample, where a list of arrays counts as a tuple."""
    if type(value) in _COMMON_TYPES:  # quicker than the tests below
        return _COMMON_TYPES[type(value)]
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "biufc":
            return Kind.OBJECT
        return Kind.SEQUENCE if value.ndim else Kind.NUMBER
    if isinstance(value, list):
        return _kind_of_list(value, top)
    if is_tensor(value):
        return Kind.SEQUENCE if value.ndim else Kind.NUMBER
    if isinstance(value, _NUMBERS):
        return Kind.OBJECT if isinstance(value, np.timedelta64) else Kind.NUMBER
    if isinstance(value, tuple):
        return Kind.NAMED_TUPLE if hasattr(value, "_fields") else Kind.TUPLE
    if isinstance(value, Mapping):
        return Kind.MAPPING
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return Kind.DATACLASS
    if isinstance(value, Unread):
        return Kind.SEQUENCE
    return Kind.NONE if value is None else Kind.OBJECT


def _kind_of_list(value: list[Any], top: bool) -> Kind:
    if not value:
        return Kind.EMPTY
    if top and _holds_fields(value):
        return Kind.TUPLE
    if type(value[0]) in (int, float):
        return Kind.SEQUENCE
    first: Any = value
    for _ in range(MAX_DEPTH):
        if not isinstance(first, list | tuple):
            return Kind.SEQUENCE if kind_of(first) is Kind.NUMBER else Kind.OBJECT
        first = next((item for item in first if type(item) is not list or item), 0)
    raise _too_deep("a list")


def _holds_fields(value: list[Any]) -> bool:
    """Whether a list is like [features, label] rather than one sequence."""
    one_of_each = dict(zip(map(type, value), value, strict=True)).values()
    if all(isinstance(item, list) for item in one_of_each):
        return False
    kinds = {kind_of(item) for item in one_of_each}
    return Kind.SEQUENCE in kinds


def holds_lists(value: Any) -> bool:
    """Such as [words, tags]. It is one sequence, unless a key or a rule names a position in it."""
    return isinstance(value, list) and any(isinstance(item, list) for item in value)


def children(value: Any, kind: Kind) -> Mapping[Any, Any]:
    """A container's fields by key, position or attribute."""
    if kind is Kind.MAPPING:
        return value  # type: ignore[no-any-return]
    if kind is Kind.NAMED_TUPLE:
        return dict(zip(value._fields, value, strict=True))
    if kind is Kind.DATACLASS:
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(enumerate(value))


def rebuild(like: Any, kind: Kind, fields: dict[Any, Any]) -> Any:
    """A container of the same type as `like`. A mapping that cannot be rebuilt becomes a dict."""
    if kind is Kind.TUPLE:
        return tuple(fields.values())
    if kind is Kind.LIST:
        return list(fields.values())
    if kind is Kind.NAMED_TUPLE:
        return like._make(fields.values())
    if kind is Kind.DATACLASS:
        result = object.__new__(type(like))  # __post_init__ was written for one sample
        for name, value in fields.items():
            object.__setattr__(result, name, value)
        return result
    return fields if type(like) is dict else _rebuild_mapping(like, fields)


def _rebuild_mapping(like: Any, fields: dict[Any, Any]) -> Any:
    try:
        if isinstance(like, dict):
            result = copy.copy(like)
            for name, value in fields.items():
                result[name] = value
        else:
            result = type(like)(fields)
        if all(result[name] is value for name, value in fields.items()):
            return result
    except Exception:  # any constructor at all may have run
        pass
    return fields


def kind_in_sample(value: Any, path: FieldPath) -> Kind:
    return kind_of(value, top=not path)


def kind_in_batch(value: Any, path: FieldPath, whole: tuple[type, ...] = ()) -> Kind:
    """Also in a model's result. Every list is entered, and the types in `whole` are not."""
    if is_tensor(value) or isinstance(value, whole):  # even a tensor's rank may cost a dispatch
        return Kind.OBJECT
    return Kind.LIST if isinstance(value, list) else kind_of(value)


def check_depth(path: FieldPath) -> None:
    """Call it before entering the container at `path`."""
    if len(path) > MAX_DEPTH:
        raise _too_deep(label(path[:3]))


def walk(
    value: Any, path: FieldPath = (), kind_at: KindAt = kind_in_sample
) -> Iterator[tuple[FieldPath, Kind, Any]]:
    """Every container and field, parents first."""
    kind = kind_at(value, path)
    yield path, kind, value
    if kind in CONTAINERS:
        check_depth(path)
        for name, child in children(value, kind).items():
            yield from walk(child, (*path, name), kind_at)


def map_fields(
    value: Any, change: Callable[[Any], Any], kind_at: KindAt, path: FieldPath = ()
) -> Any:
    """The same structure, with `change` applied to all but its containers, in `walk`'s order."""
    kind = kind_at(value, path)
    if kind not in CONTAINERS:
        return change(value)
    check_depth(path)
    fields = {
        name: map_fields(child, change, kind_at, (*path, name))
        for name, child in children(value, kind).items()
    }
    return rebuild(value, kind, fields)


def fields_of(value: Any, kind_at: KindAt) -> dict[FieldPath, Any]:
    """All but its containers, in `walk`'s order."""
    return {path: one for path, kind, one in walk(value, (), kind_at) if kind not in CONTAINERS}


def with_fields(like: Any, fields: Iterable[Any], kind_at: KindAt) -> Any:
    """The same structure, with those in place of `fields_of(like)`."""
    rest = iter(fields)
    return map_fields(like, lambda _: next(rest), kind_at)


def map_tensors(value: Any, change: Callable[[Any], Any], also: tuple[type, ...] = ()) -> Any:
    """The same structure, with `change` applied to every tensor, and to the types in `also`."""

    def changed(field: Any) -> Any:
        return change(field) if is_tensor(field) or isinstance(field, also) else field

    return map_fields(value, changed, partial(kind_in_batch, whole=also))


def tensors_in(value: Any) -> Iterator[Any]:
    return (field for _, _, field in walk(value, (), kind_in_batch) if is_tensor(field))


def shapes_in(batch: Any) -> str:
    """The shapes of a batch's tensors, in words for a message."""
    shapes = [tuple(tensor.shape) for tensor in tensors_in(batch) if not tensor.is_nested]
    return f"tensors of shape {first_few(shapes, 12)}" if shapes else "no tensor"


def _too_deep(what: str) -> ValueError:
    return ValueError(
        f"{what} is nested more than {MAX_DEPTH} levels deep, or contains itself. Return flatter "
        "samples, or give the field the rule `list`."
    )


def field_name(path: FieldPath) -> Any:
    """How `fields` and `key` spell a path: a position, a key, or their dotted join."""
    return path[0] if len(path) == 1 else ".".join(map(str, path))


def label(path: FieldPath) -> str:
    return f"field {field_name(path)!r}" if path else "the sample"


def is_mask(path: FieldPath) -> bool:
    return bool(path) and str(path[-1]).lower().endswith("mask")


def spellings(names: Collection[Any], kind: Kind) -> dict[str, Any]:
    """A container's fields, by each way to name them."""
    found = {str(name): name for name in reversed([*names])}
    if kind in (Kind.TUPLE, Kind.NAMED_TUPLE):
        for position, name in enumerate(names):
            found[str(position)] = name
            found[str(position - len(names))] = name  # counted from the end
    return found


def entries(dotted: str, spelled: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """Each field that a dotted path may enter, and the rest of the path. Longer names go first."""
    end = len(dotted)
    while end >= 0:
        if dotted[:end] in spelled:
            yield spelled[dotted[:end]], dotted[end + 1 :]
        end = dotted.rfind(".", 0, end)


def dotted_path(name: Any) -> str:
    return ".".join(map(str, name)) if isinstance(name, tuple) else str(name)


def field_names(argument: str, names: Any) -> tuple[Any, ...]:
    """One name, or a collection of them."""
    if isinstance(names, str | int) and not isinstance(names, bool):
        return (names,)
    if not isinstance(names, Iterable):
        raise TypeError(f"{argument} must name fields, like ('boxes',), but is {names!r:.40}.")
    return tuple(names)
