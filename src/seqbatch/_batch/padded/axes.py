"""The axes and rows that a user names, and the masks that lengths on those axes give."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.arguments import require_int
from seqbatch._batch.padded.transfer import on_host
from seqbatch._frameworks.torch_graphs import is_in_graph

Side = Literal["right", "left"]
Axis = int | tuple[int, ...] | list[int]


def as_axes(axis: Any) -> tuple[int, ...]:
    axes = tuple(axis) if isinstance(axis, tuple | list) and axis else (axis,)
    return tuple(require_int("axis", at, least=None) for at in axes)


def resolve_axes(axes: tuple[int, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """`axes` counted from 0 and sorted, for a sample of `shape`."""
    resolved = {at % len(shape) for at in axes if -len(shape) <= at < len(shape)}
    if len(resolved) != len(axes):
        raise ValueError(
            f"axis={axes[0] if len(axes) == 1 else axes} is out of range or repeats an axis, for "
            f"samples of shape {shape}. Axes count within one sample; for one field's own, pass "
            "fields={name: Pad(axis=...)}."
        )
    return tuple(sorted(resolved))


def as_row_indices(rows: Any, count: int) -> Tensor:
    """From indices or a mask. Indices on a device stay there, unchecked, so that nothing waits."""
    rows = rows if isinstance(rows, Tensor) else torch.from_numpy(np.array(rows))
    is_mask = rows.dtype == torch.bool
    is_fraction = rows.is_floating_point() and rows.numel()
    if rows.ndim != 1 or is_fraction or (is_mask and rows.shape[0] != count):
        raise ValueError(
            f"rows must be a list of indices, or a mask of {count} bools, but has shape "
            f"{tuple(rows.shape)} and dtype {rows.dtype}."
        )
    if is_mask:
        return on_host(rows)[0].nonzero()[:, 0]
    indices: Tensor = rows.long()
    if rows.is_cpu and not is_in_graph() and ((indices < -count) | (indices >= count)).any():
        raise IndexError(
            f"rows has indices from {rows.min()} to {rows.max()}, but the batch has {count} rows."
        )
    return indices


def length_mask(lengths: Tensor, width: int, side: str = "right") -> Tensor:
    steps = torch.arange(width, device=lengths.device)
    return steps < lengths[:, None] if side == "right" else steps >= width - lengths[:, None]


def mask_of_lengths(lengths: Tensor, widths: list[int], side: str = "right") -> Tensor:
    """(B, *widths), for (B, k) lengths on k axes of those widths."""
    rows = lengths.shape[0]
    mask = None
    for number, width in enumerate(widths):
        shape = [width if other == number else 1 for other in range(len(widths))]
        here = length_mask(lengths[:, number], width, side).view(rows, *shape)
        mask = here if mask is None else mask & here
    return lengths.new_ones(rows, dtype=torch.bool) if mask is None else mask


def length_list(lengths: Tensor) -> list[int]:
    try:
        return lengths.tolist()
    except RuntimeError:  # under torch.func, in torch 2.6
        return [*map(int, lengths)]


def check_lengths(lengths: Tensor, widths: list[int]) -> None:
    """For lengths of shape (B,) or (B, k), on axes of those widths."""
    columns = [lengths] if lengths.ndim == 1 else lengths.unbind(1)
    for column, width in zip(columns, widths, strict=True):
        values = length_list(column)
        if values and not 0 <= min(values) <= max(values) <= width:
            row = next(row for row, length in enumerate(values) if not 0 <= length <= width)
            raise ValueError(
                f"row {row} has length {int(column[row])}, but lengths must be from 0 to the "
                f"data's width, {width}. After a layer that shortens time, compute the new lengths "
                "too."
            )


def spread(values: Tensor, axes: tuple[int, ...], rank: int) -> Tensor:
    """A view with `rank` axes, where those of `values` are `axes`, and the others have size 1."""
    widened = values[(..., *[None] * (rank - values.ndim))]
    return widened.movedim(tuple(range(len(axes))), axes)
