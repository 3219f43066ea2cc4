"""Batches that are cut from another: a slice of each row, or a ragged batch's inner rows."""

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import extents, length_mask
from seqbatch._batch.padded.layout import Layout
from seqbatch._batch.padded.transfer import send


def slice_rows(
    layout: Layout, start: int | None, stop: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths and (B, T) mask of the slices, and each step's place in the flattened batch."""
    mask = layout.mask.flatten(1)
    first = _position(start or 0, layout.lengths)
    end = layout.lengths if stop is None else _position(stop, layout.lengths)
    lengths = (end - first).clamp(min=0)
    kept = length_mask(lengths, int(lengths.max()) if len(lengths) else 0, layout.side)
    steps = mask.cumsum(dim=1) - 1 - first[:, None]
    chosen = mask & (steps >= 0) & (steps < lengths[:, None])
    # Only the batch's own padding knows the pad value. Without any, the result needs none.
    padding = mask.flatten().logical_not().nonzero()[:1]
    places = torch.full_like(kept, int(padding.sum()), dtype=torch.int64)
    places[kept] = chosen.flatten().nonzero()[:, 0]
    return lengths, kept, places


def _position(index: int, lengths: Tensor) -> Tensor:
    """Where Python's `index` falls in rows of these lengths."""
    index = min(max(index, -(2**62)), 2**62)
    return (lengths + index).clamp(min=0) if index < 0 else lengths.clamp(max=index)


def outer_mask(layout: Layout, caller: str) -> Tensor:
    """(B, W): which of a ragged batch's inner rows are real."""
    if len(layout.axes) < 2 or layout.axes[0] != 1:
        raise ValueError(
            f"{caller} needs lengths on the data's axis 1 and a later one, as from "
            f"Pad(axis=(0, 1)), but this batch has them on {layout.axes}."
        )
    return length_mask(layout.lengths[:, 0], layout.mask.shape[1], layout.side)


def inner_rows(layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """The lengths and mask of the real inner rows, and their places among all B × W."""
    real = outer_mask(layout, "inner")
    mask = layout.mask[real]
    lengths = extents(mask, layout.side)[:, [at - 2 for at in layout.axes[1:]]]
    return lengths.squeeze(1), mask, real.flatten().nonzero()[:, 0]


def take(data: Tensor, places: Tensor) -> Tensor:
    """From the first two axes of `data`, flattened. `places` are on the host."""
    return data.flatten(0, 1)[send(places, data.device)]
