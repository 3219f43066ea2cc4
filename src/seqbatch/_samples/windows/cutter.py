"""Take some steps of a sample, for `Windows` and for a stream's `oversize="split"`."""

import copy
from typing import Any

from seqbatch._samples.scan.measure import ChosenFields, Measurer
from seqbatch._samples.structure import (
    CONTAINERS,
    FieldPath,
    Kind,
    field_name,
    holds_lists,
    is_tensor,
    kind_in_sample,
    label,
    map_fields,
    walk,
)
from seqbatch._samples.values import has_parts, shape_of


class Cutter:
    """Takes some steps of every field that has `length` of them, and keeps the other fields.

    Each field is looked at once, as that can take as long as the field is. `where` names the
    sample, and `caller` is what the user asked to cut it.
    """

    def __init__(
        self, sample: Any, length: int, measurer: Measurer, where: str, caller: str
    ) -> None:
        self._sample = sample
        self._length = length
        self._measurer = measurer
        self._where = where
        self._caller = caller
        self._main = main_field(measurer)
        self._measured = self._main.fields(sample, where)[0]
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
            return value if axis is None else _copy(along(value, steps, axis))

        piece = map_fields(self._sample, part_of, lambda _, path: self._kinds[path])
        if self._main(piece, f"a piece of {self._where}") != steps.stop - steps.start:
            raise ValueError(
                f"{self._caller} cannot split {self._where}, as its length is not that of a field "
                "that can be cut. Let key name the array or list of its steps."
            )
        return piece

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
            return self._main.axis % len(shape)
        axes = [at for at, size in enumerate(shape) if size == self._length]
        axes = [at for at in axes if not self._is_fixed(field_name(path), at)]
        if len(axes) > 1:
            raise ValueError(
                f"{self._caller} cannot tell which axis of {label(path)} to cut: in {self._where} "
                f"it has the shape {shape}, and the length is {self._length}. Split such samples "
                "in your source."
            )
        return axes[0] if axes else None

    def _is_fixed(self, name: Any, axis: int) -> bool:
        """Whether the samples that were looked at have this size there, whatever their lengths."""
        glimpses = self._measurer.glimpses
        chosen = self._measurer.chosen
        sizes = {one.size(name, axis) for one in glimpses}
        if chosen is None:
            lengths = {one.length(self._measurer.axis) for one in glimpses}
        else:
            lengths = {one.size(chosen.names[0], chosen.axis) for one in glimpses}
        return sizes == {self._length} and lengths != sizes


def main_field(measurer: Measurer) -> Measurer:
    """What measures the field that is cut: the first of those that were chosen, if any were."""
    chosen = measurer.chosen
    return ChosenFields(chosen.names[:1], chosen.axis, measurer.key) if chosen else measurer


def _copy(part: Any) -> Any:
    """A view would keep the whole sample in memory, and share its overlap with the next piece."""
    return part.clone() if is_tensor(part) else copy.copy(part)


def along(value: Any, steps: slice, axis: int) -> Any:
    value = getattr(value, "iloc", value)  # pandas would go by label
    if not axis:
        return value[steps]
    if isinstance(value, list | tuple):
        return [along(part, steps, axis - 1) for part in value]
    return value[(*[slice(None)] * axis, steps)]
