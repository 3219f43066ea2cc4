"""Join the rows' results into one of the same structure.

One batch does not show which axes of a result count samples and steps: its rows may all have one
length. So the model is tried on a row of another length, and on two samples at once.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from seqbatch._base.messages import printable
from seqbatch._batch.padded.layout import layout_of, length_axes
from seqbatch._batch.padded.packing import unpack
from seqbatch._batch.padded.padded import Padded
from seqbatch._samples import structure
from seqbatch._samples.structure import (
    FieldPath,
    Kind,
    field_name,
    kind_in_batch,
    tensors_in,
)

Fields = dict[FieldPath, Any]


class Form(NamedTuple):
    """Of one field of a result."""

    batch: int | None  # the axis of the samples; 0 for a list with an entry for each
    sizes: tuple[int | None, ...] | None  # None on each time axis, and for what is no tensor
    varies: bool = True  # False for a value, other than a tensor, that all rows share

    def fits(self, values: Sequence[Any]) -> bool:
        if self.sizes is None:
            return not isinstance(values[0], Tensor) and (self.varies or _are_equal(values))
        return all(
            isinstance(value, Tensor)
            and value.ndim == len(self.sizes)
            and all(size in (None, own) for size, own in zip(self.sizes, value.shape, strict=True))
            for value in values
        )


def _kind_at(value: Any, path: FieldPath) -> Kind:
    """A list of plain values is one field, as its length may be the row's own."""
    if isinstance(value, list) and next(tensors_in(value), None) is None:
        return Kind.OBJECT
    return kind_in_batch(value, path, (Padded, PackedSequence))


def fields_of(result: Any) -> Fields:
    return {
        path: unpack(value) if isinstance(value, PackedSequence) else value
        for path, value in structure.fields_of(result, _kind_at).items()
    }


def by_field(results: dict[int, Any]) -> dict[FieldPath, list[Any]]:
    """Each field's values, from the results of the rows that have these numbers."""
    rows = {number: fields_of(result) for number, result in results.items()}
    first_number, first = next(iter(rows.items()))
    for number, fields in rows.items():
        if _outline(fields) != _outline(first):
            raise ValueError(
                f"The results of rows {first_number} and {number} differ in their fields or in the "
                "number of a tensor's axes, so run_layers cannot join them. Return the same fields "
                "for every sample, stack a list of steps, and give squeeze() its dim."
            )
    return {path: [fields[path] for fields in rows.values()] for path in first}


def _outline(fields: Fields) -> dict[FieldPath, Any]:
    return {path: _rank(value) for path, value in fields.items()}


def _rank(value: Any) -> int | None:
    return value.ndim if isinstance(value, Tensor) else None


def find_form(
    path: FieldPath, values: list[Any], resized: list[Fields], doubled: Callable[[], Fields]
) -> Form:
    """From the rows' `values`, the trials at other lengths, and the trial on two samples."""
    first = values[0]
    if isinstance(first, Padded):
        return Form(0, None)
    tried = [fields[path] for fields in resized if path in fields]
    values = [*values, *(value for value in tried if _rank(value) == _rank(first))]
    if not isinstance(first, Tensor):
        is_single = all(isinstance(value, list) and len(value) == 1 for value in values)
        if is_single and isinstance(both := doubled().get(path), list) and len(both) == 2:
            return Form(0, None)
        return Form(None, None, varies=not _are_equal(values))
    columns = zip(*(value.shape for value in values), strict=True)
    sizes = tuple(column[0] if len(set(column)) == 1 else None for column in columns)
    axes = [at for at, size in enumerate(sizes) if size == 1]
    if len(axes) > 1 and _rank(both := doubled().get(path)) == len(sizes):
        axes = [at for at in axes if both.shape[at] == 2] or axes  # type: ignore[union-attr]
    if sizes and not axes:
        name = f"field {printable(repr(field_name(path)))} of the result" if path else "The result"
        raise ValueError(
            f"{name[0].upper()}{name[1:]} has shape {tuple(first.shape)} for a batch of one, with "
            "no axis for the samples. Keep that axis: do not squeeze it, or merge it with another."
        )
    return Form(axes[0] if axes else None, sizes)


def _are_equal(values: Sequence[Any]) -> bool:
    first = values[0]
    is_plain = isinstance(first, str | numbers.Number)
    return all(value is first or (is_plain and value == first) for value in values)


def rebuilt(like: Any, fields: Fields) -> Any:
    return structure.with_fields(like, fields.values(), _kind_at)


def join(form: Form, values: list[Any], is_real: list[bool], batches: list[Padded]) -> Any:
    """`values` has one for each row. An empty row has a stand-in, of which it gets only zeros."""
    first = values[0]
    if isinstance(first, Padded):
        rows = [value.unbind()[0][None] for value in values]
        return _padded(rows, length_axes(*first), is_real, batches)
    if form.sizes is None:
        return _join_objects(form, values, is_real)
    if times := [at for at, size in enumerate(form.sizes) if size is None]:
        batch = form.batch or 0
        rows = [value.movedim(batch, 0) for value in values] if batch else values
        return _padded(rows, tuple(at + (at < batch) for at in times), is_real, batches)
    pairs = zip(values, is_real, strict=True)
    rows = [
        row if real else row.masked_fill(row.new_ones((), dtype=bool), 0) for row, real in pairs
    ]
    return torch.stack(rows) if form.batch is None else torch.cat(rows, form.batch)


def _join_objects(form: Form, values: list[Any], is_real: list[bool]) -> Any:
    if not form.varies:
        return values[0]
    if all(isinstance(value, numbers.Number) for value in values):
        return torch.tensor([value * real for value, real in zip(values, is_real, strict=True)])
    if form.batch is not None:
        values = [value[0] for value in values]
    return [value if real else None for value, real in zip(values, is_real, strict=True)]


def _padded(
    rows: list[Tensor], times: tuple[int, ...], is_real: list[bool], batches: list[Padded]
) -> Padded:
    """As wide as an argument that has the same lengths, and on its side."""
    sizes = [
        [row.shape[at] * real for at in times] for row, real in zip(rows, is_real, strict=True)
    ]
    layouts = [layout_of(*batch) for batch in batches]
    widths = [max(column) for column in zip(*sizes, strict=True)]
    side = layouts[0].side
    for layout in layouts[::-1]:
        if layout.sizes.tolist() == sizes:
            widths = [layout.mask.shape[at] for at in layout.axes]
            side = layout.side
    padded = []
    for row, lengths, real in zip(rows, sizes, is_real, strict=True):
        amounts = [0] * 2 * (row.ndim - times[0])
        for at, length, width in zip(times, lengths, widths, strict=True):
            row = row if real else row.narrow(at, 0, 0)
            amounts[2 * (row.ndim - 1 - at) + (side == "right")] = width - length
        padded.append(functional.pad(row, amounts))
    axis = tuple(at - 1 for at in times)
    lengths_of_rows = torch.tensor(sizes, device="cpu").squeeze(1)
    return Padded.from_lengths(torch.cat(padded), lengths_of_rows, axis=axis, side=side)
