"""Which axes of a batch hold lengths, and the masks that those lengths give."""

from itertools import combinations
from typing import Any, Literal

import torch
from torch import Tensor

from seqbatch._base.arguments import require_int
from seqbatch._batch.padded.transfer import on_host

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


def check_lengths(lengths: Tensor, width: int) -> None:
    values = length_list(lengths)
    if values and not 0 <= min(values) <= max(values) <= width:
        row = next(row for row, length in enumerate(values) if not 0 <= length <= width)
        raise ValueError(
            f"row {row} has length {int(lengths[row])}, but lengths must be from 0 to the data's "
            f"width, {width}. After a layer that shortens time, compute the new lengths too."
        )


def length_axes(data: Tensor, lengths: Tensor, mask: Tensor) -> tuple[int, ...]:
    """The axes of a `Padded`'s data that its lengths describe. The batch axis is 0.

    The mask ends at the last of them, and has size 1 on the axes that it skips.

    >>> length_axes(torch.ones(4, 2, 9), torch.ones(4), torch.ones(4, 1, 9))
    (2,)
    """
    last = mask.ndim - 1
    if lengths.ndim == 1:
        return (last,)
    # A length axis of width 1 looks skipped, but there the data has that width too.
    possible = [
        at for at in range(1, min(mask.ndim, data.ndim)) if data.shape[at] == mask.shape[at]
    ]
    needed = {last, *(at for at in range(1, last) if mask.shape[at] != 1)}
    found = [axes for axes in combinations(possible, lengths.shape[1]) if needed <= set(axes)]
    if len(found) > 1 and len(lengths):
        longest = on_host(lengths, mask)[0].amax(dim=0).tolist()
        found = [
            axes
            for axes in found
            if all(length <= mask.shape[at] for at, length in zip(axes, longest, strict=True))
        ]
    if not found:
        raise ValueError(
            f"lengths of shape {tuple(lengths.shape)} do not fit data of shape {tuple(data.shape)} "
            f"and a mask of shape {tuple(mask.shape)}. Build the batch with Padded.from_lengths."
        )
    return found[-1]


def masked_axes(data: Tensor, lengths: Tensor, mask: Tensor) -> list[int]:
    """The axes on which the data must have the mask's size: all but those that the mask skips."""
    axes = (0, *length_axes(data, lengths, mask))
    return [at for at in range(mask.ndim) if at in axes or mask.shape[at] != 1]


def is_left_padded(mask: Tensor, lengths: Tensor, axes: tuple[int, ...]) -> bool:
    """Whether a real step follows padding, or lies past its row's length."""
    if not mask.numel():
        return False
    for column, at in enumerate(axes[:-1]):
        reached = mask.movedim(at, 1).flatten(2).any(dim=2)
        if (reached & ~length_mask(lengths[:, column], reached.shape[1])).any():
            return True
    return bool((mask[..., -1] & ~mask[..., 0]).any())


def extents(mask: Tensor, side: str) -> Tensor:
    """(B, k): how far each row's real steps reach on each of the mask's other axes."""
    found = []
    for at in range(1, mask.ndim):
        reached = mask.movedim(at, 1)[..., None].flatten(2).any(dim=2)
        found.append(((reached if side == "left" else reached.flip(1)).cumsum(1) > 0).sum(dim=1))
    return torch.stack(found, dim=1)
