"""`Pad` and `Stack`: how one field's values become a tensor."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.arguments import Array, optional_int, require_choice
from seqbatch._base.pickling import Pickled, Values
from seqbatch._batch.collate.channels import CHANNEL_COUNTS, convert_channels, find_channel_axis
from seqbatch._batch.collate.dtypes import check_pad_value, dense
from seqbatch._batch.collate.errors import CHECK_HINT, SampleError
from seqbatch._batch.collate.fill import BatchSpec, fill_data, fill_joined, fill_rows
from seqbatch._batch.collate.ragged import group_parts, nested_depth, pad_parts
from seqbatch._batch.collate.rows import FieldArrays, common_dtype, join_integer_lists, read_rows
from seqbatch._batch.collate.shapes import check_fixed_axes, refuse_padded_channels, shapes_of
from seqbatch._batch.collate.width import Crops, SharedWidth
from seqbatch._batch.padded.axes import Axis, Side, as_axes, resolve_axes
from seqbatch._batch.padded.padded import Padded
from seqbatch._samples.values import has_parts, is_image


class _Inherit:
    """Stands for an option that a `Pad` leaves to its collator."""

    def __repr__(self) -> str:
        return "<the collator's>"

    def __reduce__(self) -> str:
        return "INHERIT"


INHERIT: Any = _Inherit()
_INHERITED = ("pad_value", "axis", "side", "multiple_of")  # the options that may be left so


@dataclass(frozen=True, kw_only=True, repr=False)
class _Rule(Pickled):
    dtype: torch.dtype | None = None
    channels: int | None = None
    channel_axis: int | None = None
    # The (process, field) pairs that have had their warning of mixed dtypes.
    _warned: set[tuple[int, str]] = field(default_factory=set, init=False, compare=False)

    _ENCODED = ("_warned", *_INHERITED)

    def _encode(self) -> Values:
        options = {name: getattr(self, name, INHERIT) for name in _INHERITED}
        return {name: value for name, value in options.items() if value is not INHERIT}

    def _decode(self, values: Values) -> None:
        vars(self).update(values, _warned=set())

    def __post_init__(self) -> None:
        if self.dtype is not None and not isinstance(self.dtype, torch.dtype):
            raise TypeError(
                f"dtype must be a torch dtype, like torch.float32, but is {self.dtype!r}."
            )
        if self.channels is not None and self.channels not in CHANNEL_COUNTS:
            raise ValueError(
                f"channels must be 1, 3 or 4 (grey, RGB, RGBA), but is {self.channels!r}."
            )
        if self.channel_axis is not None and self.channel_axis not in range(-3, 3):
            raise ValueError(f"channel_axis must be from -3 to 2, but is {self.channel_axis!r}.")
        if self.channel_axis is not None and self.channels is None:
            raise ValueError("channel_axis has no effect without channels. Pass both, or neither.")

    def __repr__(self) -> str:
        given = (option for option in fields(self) if option.init)
        shown = [
            f"{o.name}={getattr(self, o.name)!r}"
            for o in given
            if getattr(self, o.name) != o.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _read(
        self, values: Sequence[Any], name: str
    ) -> tuple[FieldArrays, torch.dtype | None, int | None]:
        """The rows, their dtype, and their channel axis if they are images."""
        if not len(values):
            raise ValueError("there are no samples to collate.")
        rows = read_rows(values, self.dtype, in_colour=self.channels is not None)
        axis = None
        if self.channels is not None:
            given = self.channel_axis
            given = -1 if given is None and any(map(is_image, values)) else given
            axis = find_channel_axis([item.shape for item in rows.items], given)
            numbered = enumerate(rows.items)
            rows.items = [convert_channels(item, self.channels, axis, at) for at, item in numbered]
        return rows, self.dtype or common_dtype(rows, name, self._warned), axis


@dataclass(frozen=True, kw_only=True, repr=False)
class Stack(_Rule):
    """The rule for a field of fixed shape, which becomes a plain tensor.

    Args:
        dtype: the result's dtype. A value that it cannot hold is an error.
        channels: convert images to 1 (grey), 3 (RGB) or 4 (RGBA) channels, as in `Pad`.
        channel_axis: where a sample's channels are, if its shape does not tell.

    Examples:
        >>> Stack(dtype=torch.float32)([[1, 2], [3, 4]]).tolist()
        [[1.0, 2.0], [3.0, 4.0]]
    """

    def __call__(self, values: Sequence[Any]) -> Tensor:
        return self._collate(values, _alone())

    def _collate(self, values: Sequence[Any], context: "FieldContext") -> Tensor:
        types = set(map(type, values))
        plain = self.dtype in (None, torch.int64) and not self.channels
        if types == {int} and plain and (labels := join_integer_lists([values])) is not None:
            return torch.from_numpy(labels.copy())
        are_numbers = len(types) == 1 and issubclass(types.pop(), int | float | np.number)
        if are_numbers and not self.channels:
            try:
                return self._stack([list(values)], context.name)[0]
            except ValueError:
                pass  # one at a time, the error names the sample
        return self._stack(values, context.name)

    def _stack(self, values: Sequence[Any], name: str) -> Tensor:
        rows, dtype, _ = self._read(values, name)
        shapes, _ = shapes_of(rows.items)
        check_fixed_axes(shapes, ())
        dtype = dtype or torch.get_default_dtype()
        spec = BatchSpec(shapes[:, :0], (), tuple(shapes[0].tolist()), False, dtype, 0)
        return fill_data(rows.items, spec)


@dataclass(frozen=True, kw_only=True, repr=False)
class Pad(_Rule):
    """The rule for a field of varying length, which becomes a `Padded`.

    `pad_value`, `axis`, `side` and `multiple_of` are the collator's unless given. A subclass that
    overrides `__call__` cannot get those options, so a collator that has any refuses it.

    A sampler's state holds no random generator, so a resumed run gets other random crops. To repeat
    them without workers, save `torch.get_rng_state()`, and restore it after `iter(loader)`. With
    workers, crop in your dataset, with a generator such as `np.random.default_rng([epoch, index])`.

    Args:
        pad_value: fills the padding.
        axis: a sample's length axis or axes. `(0, 1)` also takes ragged lists, such as words of
            characters. With `channels`, the default is the height and width.
        side: where the padding goes, "right" or "left".
        multiple_of: rounds the padded width up to a multiple of this.
        truncate: the most steps to keep.
        keep: the steps that `truncate` keeps: the "start", the "end", or a "random" stretch, drawn
            by torch's generator. A sample's random crops all begin at the same share of the way,
            and at exactly the same time where one length is a multiple of the other. A `Pad` inside
            a function of your own draws its crops alone.
        dtype: the result's dtype. A value that it cannot hold is an error. By default, uint16 and
            wider unsigned integers become int64, and empty lists alone take `pad_value`'s type.
        channels: convert images to 1 (grey, by ITU-R 601), 3 (RGB) or 4 (RGBA) channels. Alpha is
            dropped, or added as opaque. A PIL image gets its channels last; without `channels`, a
            palette image gives its indices.
        channel_axis: where a sample's channels are. Pass it if some images have only two axes.

    Examples:
        >>> Pad(pad_value=-100, truncate=2)([[1, 2, 3], [4]]).data.tolist()
        [[1, 2], [4, -100]]
        >>> Pad(axis=(0, 1))([[[1], [2, 3]], [[4]]]).data.tolist()
        [[[1, 0], [2, 3]], [[4, 0], [0, 0]]]
    """

    pad_value: float = INHERIT
    axis: Axis | None = INHERIT
    side: Side = INHERIT
    multiple_of: int | None = INHERIT
    truncate: int | None = None
    keep: Literal["start", "end", "random"] = "start"

    def __post_init__(self) -> None:
        super().__post_init__()
        if getattr(self.pad_value, "ndim", None) == 0:
            object.__setattr__(self, "pad_value", self.pad_value.item())  # type: ignore[attr-defined]
        if self.pad_value is not INHERIT and not isinstance(self.pad_value, numbers.Number):
            raise TypeError(f"pad_value must be a number, but is {self.pad_value!r}.")
        if self.axis is not INHERIT and self.axis is not None:
            as_axes(self.axis)
        if self.side is not INHERIT:
            require_choice("side", self.side, ("right", "left"))
        if self.multiple_of is not INHERIT:
            optional_int("multiple_of", self.multiple_of)
        optional_int("truncate", self.truncate)
        keep = require_choice("keep", self.keep, ("start", "end", "random"))
        if keep != "start" and self.truncate is None:
            raise ValueError("keep has no effect without truncate. Pass both, or neither.")

    def __call__(self, values: Sequence[Any]) -> Padded:
        return self._collate(values, _alone())

    def _collate(self, values: Sequence[Any], context: "FieldContext") -> Padded:
        axis = context.defaults.axis if self.axis is INHERIT else self.axis
        may_be_ragged = isinstance(axis, tuple | list) and self.channels is None
        depth = nested_depth(values, as_axes(axis)) if may_be_ragged else 0
        return self._pad(values, axis, depth, context)

    def _pad(self, values: Sequence[Any], axis: Any, depth: int, context: "FieldContext") -> Padded:
        """The first `depth` axes are those of lists whose parts may differ in length."""
        if self.truncate and depth:
            lengths = np.array([len(value) if has_parts(value) else 0 for value in values])
            pairs = zip(values, self._kept(lengths, context, 0), strict=True)
            values = [value[kept] if has_parts(value) else value for value, kept in pairs]
        if depth > 1:
            if odd := [at for at, value in enumerate(values) if not has_parts(value)]:
                raise SampleError(odd[0], f" must be a list. {CHECK_HINT}")
            inner = context._replace(width=None, crops=Crops())
            parts = pad_parts(values, lambda some: self._pad(some, 0, depth - 1, inner))
            counts = np.fromiter(map(len, values), np.int64, len(values))[:, None]
            spec = self._spec(counts, (0,), parts.data.dtype, context)
            return group_parts(parts, replace(spec, shape=spec.shape + parts.data.shape[1:]))
        plain = self.channels is None and self.dtype in (None, torch.int64)
        plain = plain and (self.truncate is None or depth > 0)
        if plain and axis in (None, 0, -1) and set(map(type, values)) == {list}:
            joined = join_integer_lists(values)
            if joined is not None:
                shapes = np.fromiter(map(len, values), np.int64, len(values))[:, None]
                return fill_joined(joined, self._spec(shapes, (0,), torch.int64, context))
        rows, dtype, channel_axis = self._read(values, context.name)
        shapes, axes = self._shapes(rows, axis, channel_axis, context)
        return fill_rows(rows.items, self._spec(shapes, axes, dtype, context))

    def _shapes(
        self, rows: FieldArrays, axis: Any, channel_axis: int | None, context: "FieldContext"
    ) -> tuple[Array, tuple[int, ...]]:
        """Check the rows' shapes, and bring the rows to their final lengths."""
        shapes, blank = shapes_of(rows.items, blanks_fit=True)
        if axis is None and channel_axis is not None:
            axis = tuple(at for at in range(3) if at != channel_axis)
        wanted = as_axes(0 if axis is None else axis)
        if len(blank) == len(shapes):
            rank = max(len(wanted), *(at + 1 if at >= 0 else -at for at in wanted))
            shapes = np.zeros((len(shapes), rank), np.int64)
        if not shapes.shape[1]:
            raise ValueError("Pad needs sequences, but these are single numbers. Use Stack().")
        axes = resolve_axes(wanted, tuple(shapes[0].tolist()))
        if axis is None:
            refuse_padded_channels(shapes)
        check_fixed_axes(shapes, axes)
        for index in blank:
            shapes[index, axes] = 0
            rows.items[index] = np.zeros(shapes[index], bool)
        if self.truncate is not None:
            by_axis = [[slice(None)] * len(shapes)] * (axes[-1] + 1)
            for number, at in enumerate(axes):
                by_axis[at] = self._kept(shapes[:, at], context, number)
            cuts = zip(*by_axis, strict=True)
            rows.items = [dense(item)[cut] for item, cut in zip(rows.items, cuts, strict=True)]
            shapes[:, axes] = np.minimum(shapes[:, axes], self.truncate)
        return shapes, axes

    def _kept(self, lengths: Array, context: "FieldContext", axis_number: int) -> list[slice]:
        """Each sample's steps on one length axis."""
        size = self.truncate or 0
        context.crops.note(context.name, axis_number, lengths, size, self.keep == "random")
        if self.keep == "random":
            return [slice(at, at + size) for at in context.crops.starts(context.name, axis_number)]
        return [slice(size) if self.keep == "start" else slice(-size, None)] * len(lengths)

    def _spec(
        self, shapes: Array, axes: tuple[int, ...], dtype: Any, context: "FieldContext"
    ) -> BatchSpec:
        defaults = context.defaults
        pad_value = self.pad_value
        if pad_value is INHERIT:
            pad_value = 0 if context.is_mask or dtype == torch.bool else defaults.pad_value
        dtype = dtype or (torch.int64 if isinstance(pad_value, int) else torch.get_default_dtype())
        side = defaults.side if self.side is INHERIT else self.side
        multiple = (defaults.multiple_of if self.multiple_of is INHERIT else self.multiple_of) or 1
        widths = shapes.max(axis=0).tolist()
        if context.width is not None and self.multiple_of is INHERIT:
            widths[axes[0]] = context.width.fit(widths[axes[0]])
        elif context.width is not None and self.multiple_of:
            widths[axes[0]] = max(widths[axes[0]], 1)  # empty rows alone must make no new shape
        for at in axes:
            widths[at] += -widths[at] % multiple  # up to the next multiple
        shape = tuple(widths)
        pad_value = check_pad_value(pad_value, dtype)
        return BatchSpec(shapes[:, axes], axes, shape, side == "left", dtype, pad_value)


DEFAULTS = Pad(pad_value=0, axis=None, side="right", multiple_of=None)


class FieldContext(NamedTuple):
    """What a collator tells the rule of one field."""

    name: str
    defaults: Pad
    is_mask: bool
    width: SharedWidth | None  # under `shapes`
    crops: Crops


def _alone() -> FieldContext:
    """For a rule that is called without a collator."""
    return FieldContext("the field", DEFAULTS, False, None, Crops())
