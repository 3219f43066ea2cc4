"""A batch's layout: the axes that have lengths, the side of the padding, and the real steps.

A `Padded` does not store these, so every helper asks here. `layout_of` gives the host's copy, on
which a helper can branch and make its index. The other functions serve a device or a graph too.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import Side, length_mask, spread
from seqbatch._batch.padded.transfer import on_host


@dataclass(frozen=True)
class Layout:
    """The host's copy of a batch's lengths and mask, with what follows from them."""

    lengths: Tensor  # (B,), or (B, k) for k length axes
    mask: Tensor  # of the shape that the batch's has
    axes: tuple[int, ...]  # the data's length axes

    @cached_property
    def side(self) -> Side:
        return "left" if is_left_padded(self.mask, self.lengths, self.axes) else "right"

    @property
    def sizes(self) -> Tensor:
        """The lengths as (B, k), also where k is 1."""
        return self.lengths.reshape(len(self.lengths), len(self.axes))

    @property
    def places(self) -> Tensor:
        """The positions of the real steps in the flattened mask."""
        return self.mask.flatten().nonzero()[:, 0]

    def checked_mask(self, data: Tensor, caller: str, *, allow_copies: bool = False) -> Tensor:
        """The mask as `compact` gives it. Raises unless it and the lengths fit the data.

        `allow_copies` accepts a mask that was built by hand with a copy for each channel.
        """
        mask = compact(self.mask, self.axes)
        kept = (0, *self.axes)
        shape = tuple(data.shape[at] for at in kept if at < data.ndim)
        fits = mask.shape == shape and len(self.lengths) == shape[0]
        if fits and mask.numel() < self.mask.numel():
            fits = allow_copies and bool((spread(mask, kept, self.mask.ndim) == self.mask).all())
        if not fits:
            raise ValueError(
                f"{caller} got data of shape {tuple(data.shape)} with a mask of shape "
                f"{tuple(self.mask.shape)} and {len(self.lengths)} lengths. Use "
                "Padded.from_lengths."
            )
        return mask

    def sliced(self, start: int | None, stop: int | None) -> tuple["Layout", Tensor]:
        """The layout of each row's slice, and (B, T): where its steps are among this one's."""
        mask = self.mask.flatten(1)
        first = _position(start or 0, self.lengths)
        end = self.lengths if stop is None else _position(stop, self.lengths)
        lengths = (end - first).clamp(min=0)
        kept = length_mask(lengths, int(lengths.max()) if len(lengths) else 0, self.side)
        steps = mask.cumsum(dim=1) - 1 - first[:, None]
        chosen = mask & (steps >= 0) & (steps < lengths[:, None])
        # Only the batch's own padding knows the pad value. Without any, the result needs none.
        padding = mask.flatten().logical_not().nonzero()[:1]
        places = torch.full_like(kept, int(padding.sum()), dtype=torch.int64)
        places[kept] = chosen.flatten().nonzero()[:, 0]
        return Layout(lengths, kept.view(*self.mask.shape[:-1], kept.shape[1]), self.axes), places

    def split(self, size: int) -> tuple[list["Layout"], Tensor | None]:
        """The pieces' layouts, and (B, T): where their steps are, or None if side by side."""
        longest = int(self.lengths.max()) if len(self.lengths) else 0
        pieces = []
        for start in range(0, max(longest, 1), size):
            lengths = (self.lengths - start).clamp(0, size)
            kept = length_mask(lengths, min(size, longest - start), self.side)
            pieces.append(
                Layout(lengths, kept.view(*self.mask.shape[:-1], kept.shape[1]), self.axes)
            )
        mask = self.mask.flatten(1)
        wanted = torch.cat([piece.mask.flatten(1) for piece in pieces], dim=1)
        wanted = torch.nn.functional.pad(wanted, (0, mask.shape[1] - longest))
        if torch.equal(wanted, mask):
            return pieces, None
        places = torch.empty_like(mask, dtype=torch.int64)
        places[wanted] = self.places
        places[~wanted] = (~mask).flatten().nonzero()[:, 0]  # which knows the pad value
        return pieces, places

    def outer(self, caller: str) -> "Layout":
        """For a ragged batch (B, W, C, ...), the layout with one step for each inner row."""
        if len(self.axes) < 2 or self.axes[0] != 1:
            raise ValueError(
                f"{caller} needs lengths on the data's axis 1 and a later one, as from "
                f"Pad(axis=(0, 1)), but this batch has them on {self.axes}."
            )
        lengths = self.lengths[:, 0]
        return Layout(lengths, length_mask(lengths, self.mask.shape[1], self.side), (1,))

    def inner(self) -> tuple["Layout", Tensor]:
        """The layout of a ragged batch's real inner rows, and their places among all B × W."""
        outer = self.outer("inner")
        mask = self.mask[outer.mask]
        axes = tuple(at - 1 for at in self.axes[1:])
        extents = []  # to the farthest real step, as a further ragged axis may have empty rows
        for at in axes:
            steps = reached(mask, at) if self.side == "left" else reached(mask, at).flip(1)
            extents.append((steps.cumsum(dim=1) > 0).sum(dim=1))
        return Layout(torch.stack(extents, dim=1).squeeze(1), mask, axes), outer.places


def layout_of(data: Tensor, lengths: Tensor, mask: Tensor) -> Layout:
    """For the three parts of a `Padded`."""
    lengths, mask = on_host(lengths, mask)
    return Layout(lengths, mask, length_axes(data, lengths, mask))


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


def masked_axes(mask: Tensor, axes: tuple[int, ...]) -> list[int]:
    """The axes on which the data must have the mask's size: all but those that the mask skips."""
    return [at for at in range(mask.ndim) if at == 0 or at in axes or mask.shape[at] != 1]


def compact(mask: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The mask with only its rows and those length axes."""
    if mask.ndim == 1 + len(axes):
        return mask
    return mask[tuple([slice(None) if at == 0 or at in axes else 0 for at in range(mask.ndim)])]


def reached(mask: Tensor, axis: int) -> Tensor:
    """(B, that axis's width): where each row has any real step."""
    return mask.movedim(axis, 1)[..., None].flatten(2).any(dim=2)


def is_left_padded(mask: Tensor, lengths: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Whether a real step follows padding, or lies past its row's length.

    The answer is a tensor, as a graph cannot branch on it.
    """
    is_left = (mask[..., -1:] & ~mask[..., :1]).any()
    for column, at in enumerate(axes[:-1]):
        beyond = ~length_mask(lengths[:, column], mask.shape[at])
        is_left = is_left | (reached(mask, at) & beyond).any()
    return is_left


def _position(index: int, lengths: Tensor) -> Tensor:
    """Where Python's `index` falls in rows of these lengths."""
    index = min(max(index, -(2**62)), 2**62)
    return (lengths + index).clamp(min=0) if index < 0 else lengths.clamp(max=index)
