"""The length of one sample, by `key` and `axis`."""

import math
import reprlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from seqbatch._base.arguments import require_int
from seqbatch._base.messages import first_few
from seqbatch._samples.scan.glimpse import Glimpse, possible_real_lengths, size_on
from seqbatch._samples.structure import (
    CONTAINERS,
    FieldPath,
    Kind,
    children,
    entries,
    field_name,
    holds_lists,
    kind_of,
    spellings,
    walk,
)
from seqbatch._samples.values import Shape, needs_rule, shape_of

Key = str | int | tuple[str | int, ...] | list[str | int] | Callable[[Any], Any] | None
Length = float | tuple[float, ...]


class Measurer:
    def __init__(self, key: Key, axis: int) -> None:
        paths = tuple(key) if isinstance(key, tuple | list) else (key,)
        named = bool(paths) and all(isinstance(path, str | int) for path in paths)
        if not (named or key is None or callable(key)):
            raise TypeError(
                "key must be a field's name or position, a tuple of them, or a function of the "
                f"sample, but is {reprlib.repr(key)}."
            )
        self.key = key
        self.axis = require_int("axis", axis, least=None)
        self.paths = tuple(map(str, paths)) if named else ()
        self.glimpses: list[Glimpse] = []  # of some samples
        self.chosen: ChosenFields | None = None  # what is measured in place of `key` and `axis`
        self.how_to_pass_key = ""  # a sentence, where the caller has no such argument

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
        if len(values) == 1:
            shape = _shape(values[0], where)
            return self._length(values[0], shape, where), shape
        shapes = [_shape(value, where) for value in values]
        lengths = tuple(self._length(*pair, where) for pair in zip(values, shapes, strict=True))
        return lengths, shapes[0]

    def outline(self, sample: Any) -> Glimpse | None:
        """None unless one of its sequences is measured, by default or by its name."""
        if callable(self.key) or len(self.paths) > 1:
            return None
        with suppress(Exception):  # a hint is not worth an error, and measuring reports its own
            sequences = [*_sequences(sample)]
            shapes = {field_name(path): shape_of(value) or () for path, value in sequences}
            name = next(iter(shapes))
            if self.paths:
                [measured] = self.fields(sample, "")
                name = next(field_name(path) for path, value in sequences if value is measured)
            return Glimpse(name, shapes, {})
        return None

    def glimpse(self, sample: Any) -> Glimpse | None:
        """Its outline, with what its length may have been before it was padded."""
        glimpse = self.outline(sample)
        # Lengths that differ are not those of padded samples.
        if glimpse and all(
            glimpse.length(self.axis) == x.length(self.axis) for x in self.glimpses[:1]
        ):
            with suppress(Exception):
                [measured] = self.fields(sample, "")
                glimpse.real_lengths.update(possible_real_lengths(sample, measured))
        return glimpse

    def look_at(self, sample: Any) -> None:
        if (glimpse := self.glimpse(sample)) is not None:
            self.glimpses.append(glimpse)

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


class ChosenFields(Measurer):
    """What is measured in place of the default. The name "" stands for what `key` picks out."""

    def __init__(self, names: list[Any], axis: int, key: Key) -> None:
        super().__init__(key if names == [""] else tuple(map(str, names)), axis)
        self.names = names
        self.in_place_of: Length | None = None  # the default's one length, in a stream

    def measure(self, sample: Any, where: str) -> tuple[Length, Shape]:
        """The user has not named these fields, so one that a sample lacks is empty."""
        if self.names == [""]:
            return super().measure(sample, where)
        shapes = (shape_of(_follow(sample, path, top=True)) for path in self.paths)
        lengths = tuple(size_on(shape, self.axis) for shape in shapes)
        return (lengths[0] if len(lengths) == 1 else lengths), ()

    def outline(self, sample: Any) -> None:
        return None


def _shape(value: Any, where: str) -> Shape:
    if (shape := shape_of(value)) is None:
        raise TypeError(
            f"{where} has {reprlib.repr(value)} where a sequence or a length should be. Check key, "
            "or run seqbatch.check_dataset(dataset) to list every such sample."
        )
    return shape


def _sequences(sample: Any) -> Iterator[tuple[FieldPath, Any]]:
    """Arrays and lists of numbers, then what only a rule would make one."""
    later = []
    for path, kind, value in walk(sample):
        if kind in (Kind.SEQUENCE, Kind.EMPTY):
            yield path, value
        elif kind is Kind.OBJECT:
            later.append((path, value))
    yield from ((path, value) for path, value in later if needs_rule(value) and shape_of(value))


def _first_sequence(sample: Any, where: str) -> Any:
    for _, value in _sequences(sample):
        return value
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
        if holds_lists(sample):
            fields = [*map(str, range(len(sample)))]
        raise ValueError(
            f"key names the field {path!r}, which {where} does not have. Its fields are: "
            f"{first_few(fields, 20) or 'none'}."
        )
    return value


def _follow(value: Any, path: str, top: bool = False) -> Any:
    kind = Kind.TUPLE if holds_lists(value) else kind_of(value, top)
    if kind in CONTAINERS:
        fields = children(value, kind)
        for name, rest in entries(path, spellings(fields, kind)):
            found = _follow(fields[name], rest) if rest else fields[name]
            if found is not _MISSING:
                return found
    return _MISSING
