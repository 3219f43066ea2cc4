"""Notice a sample of a stream that is over the cap, and cut it into pieces that fit."""

from bisect import bisect_right
from functools import lru_cache
from typing import Any

from seqbatch._plan.cost import apply_oversize, column_budgets, users_costs
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planning import CostFunction
from seqbatch._samples.scan.measure import ChosenFields, Length, Measurer
from seqbatch._samples.structure import (
    CONTAINERS,
    FieldPath,
    Kind,
    field_name,
    holds_lists,
    kind_in_sample,
    label,
    map_fields,
    walk,
)
from seqbatch._samples.values import has_parts, shape_of


class Oversize:
    def __init__(self, options: PlanOptions, cost: CostFunction = None) -> None:
        self._options = options
        self._cost = cost
        self._has_logged = False
        self._piece_length = 0  # the greatest that fits, once a sample has been over it
        self.excess = lru_cache(2**14)(self._excess)

    def is_over(self, length: Length, place: int) -> bool:
        """It refuses such a sample, or logs the first, as `oversize` says."""
        excess = self.excess(length)
        if excess and not self._has_logged:
            apply_oversize(f"sample {place} of the stream has {excess}", self._options)
            self._has_logged = True
        return bool(excess)

    def _excess(self, length: Length) -> str:
        """How the sample is over the cap, in words, or "" if it fits."""
        columns = length if isinstance(length, tuple) else (length,)
        noun = "length"
        if self._cost is not None:
            columns = tuple(users_costs(self._cost, as_lengths([columns]), self._options)[0])
            noun = "cost"
        for column, budget in column_budgets(self._options, len(columns)):
            if columns[column] > budget:
                return f"{noun} {columns[column]}, over max_tokens={budget}"
        return ""

    def last_piece(self, length: Length, place: int) -> int:
        """The length that is left of a sample, after its pieces of the greatest length."""
        if not isinstance(length, int):
            raise _cannot_split(place, f"its length is {length}, not a number of steps")
        if not self._piece_length:
            sizes = range(1, length)
            self._piece_length = bisect_right(sizes, False, key=lambda n: bool(self.excess(n)))
        if not self._piece_length:
            raise _cannot_split(place, "even one step is over max_tokens")
        return (length - 1) % self._piece_length + 1

    def pieces(self, sample: Any, length: int, place: int, measurer: Measurer) -> list[Any]:
        where = f"a piece of sample {place} of the stream"
        chosen = measurer.chosen
        main = ChosenFields(chosen.names[:1], chosen.axis, measurer.key) if chosen else measurer
        measured = main.fields(sample, where)[0]
        cutter = _Cutter(sample, measured, length, place, measurer)
        pieces = []
        for start in range(0, length, self._piece_length):
            steps = slice(start, min(start + self._piece_length, length))
            pieces.append(cutter.cut(steps))
            if main(pieces[-1], where) != steps.stop - steps.start:
                raise _cannot_split(place, "its length is not that of a field that can be cut")
        return pieces


class _Cutter:
    """Takes some steps of every field that has `length` of them, and keeps the other fields.

    Each field is looked at once, as that can take as long as the field is.
    """

    def __init__(
        self, sample: Any, measured: Any, length: int, place: int, measurer: Measurer
    ) -> None:
        self._sample = sample
        self._measured = measured
        self._length = length
        self._place = place
        self._measurer = measurer
        self._kinds: dict[FieldPath, Kind] = {}
        self._axes: list[int | None] = []  # of each field, in the walker's order
        for path, kind, value in walk(sample, (), self._kind_at):
            self._kinds[path] = kind
            if kind not in CONTAINERS:
                self._axes.append(self._axis(path, value))

    def cut(self, steps: slice) -> Any:
        axes = iter(self._axes)

        def part_of(value: Any) -> Any:
            axis = next(axes)
            return value if axis is None else _along(value, steps, axis)

        return map_fields(self._sample, part_of, lambda _, path: self._kinds[path])

    def _kind_at(self, value: Any, path: FieldPath) -> Kind:
        if value is self._measured:
            return Kind.SEQUENCE
        if holds_lists(value) and any(item is self._measured for item in value):
            return Kind.TUPLE
        return kind_in_sample(value, path)

    def _axis(self, path: FieldPath, value: Any) -> int | None:
        is_measured = value is self._measured
        # A name or an id may be as long by chance.
        is_measured_text = isinstance(value, str | bytes) and (is_measured or not path)
        shape = (shape_of(value) or ()) if has_parts(value) or is_measured_text else ()
        if is_measured and shape:
            return (self._measurer.chosen or self._measurer).axis % len(shape)
        axes = [at for at, size in enumerate(shape) if size == self._length]
        axes = [at for at in axes if not self._is_fixed(field_name(path), at)]
        if len(axes) > 1:
            raise ValueError(
                f'oversize="split" cannot tell which axis of {label(path)} to cut: in sample '
                f"{self._place} of the stream it has the shape {shape}, and the length is "
                f"{self._length}. Split such samples in your source."
            )
        return axes[0] if axes else None

    def _is_fixed(self, name: Any, axis: int) -> bool:
        """Whether the first samples have this size there, whatever their lengths."""
        glimpses = self._measurer.glimpses
        chosen = self._measurer.chosen
        sizes = {one.size(name, axis) for one in glimpses}
        if chosen is None:
            lengths = {one.length(self._measurer.axis) for one in glimpses}
        else:
            lengths = {one.size(chosen.names[0], chosen.axis) for one in glimpses}
        return sizes == {self._length} and lengths != sizes


def _along(value: Any, steps: slice, axis: int) -> Any:
    value = getattr(value, "iloc", value)  # pandas would go by label
    if not axis:
        return value[steps]
    if isinstance(value, list | tuple):
        return [_along(part, steps, axis - 1) for part in value]
    return value[(*[slice(None)] * axis, steps)]


def _cannot_split(place: int, cause: str) -> ValueError:
    return ValueError(
        f'oversize="split" cannot split sample {place} of the stream, as {cause}. Let key name '
        "the array or list of its steps, and check max_tokens."
    )
