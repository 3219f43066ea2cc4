"""A padded batch that knows its lengths."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqbatch._arguments import optional_int, require_choice
from seqbatch._padded.axes import (
    Axis,
    Side,
    as_axes,
    check_lengths,
    extents,
    is_left_padded,
    length_axes,
    length_mask,
    masked_axes,
    resolve_axes,
)
from seqbatch._padded.capture import is_tracing
from seqbatch._padded.misuse import NotATensor
from seqbatch._pickling.base import public_in


class _Fields(NamedTuple):
    data: Tensor
    lengths: Tensor
    mask: Tensor


@public_in("seqbatch")
class Padded(NotATensor, _Fields):
    """A named tuple of `data` (B, T, ...), `lengths` (B,) int64 and `mask` (B, T), True if real.

    Where time is not the sample's first axis, the mask has size 1 on the axes before it: (B, C, T)
    data has a (B, 1, T) mask. With k length axes, `lengths` is (B, k), in the order of the axes.

    >>> padded = Padded.from_lengths(torch.tensor([[5, 0, 6], [7, 0, 0]]), [3, 1])
    >>> padded.mask.tolist()
    [[True, True, True], [True, False, False]]
    >>> padded.unbind()
    [tensor([5, 0, 6]), tensor([7])]
    """

    __slots__ = ()

    def __new__(
        cls, data: Tensor | Iterable[Any], lengths: Any = None, mask: Any = None
    ) -> "Padded":
        # Frameworks rebuild a batch with type(x)(*items) or with type(x)(generator).
        if lengths is None and mask is None:
            if isinstance(data, Tensor):
                raise TypeError(
                    "Padded needs data, lengths and mask. Use Padded.from_lengths(data, lengths)."
                )
            data, lengths, mask = data
        elif mask is None:
            raise TypeError("Padded needs a mask too. Use Padded.from_lengths(data, lengths).")
        return tuple.__new__(cls, (data, lengths, mask))

    @classmethod
    def from_lengths(
        cls, data: Tensor, lengths: Any, *, axis: Axis = 0, side: Side = "right"
    ) -> "Padded":
        """Wrap batch-first `data`. `axis` is a sample's length axis, so 0 means `data`'s axis 1."""
        require_choice("side", side, ("right", "left"))
        if not isinstance(data, Tensor):
            raise TypeError(f"data must be a tensor, but is a {type(data).__name__}.")
        axes = resolve_axes(as_axes(axis), tuple(data.shape[1:]))
        lengths = lengths if isinstance(lengths, Tensor) else torch.as_tensor(lengths)
        if not is_tracing():
            _check_given_lengths(data, lengths, axes)
        lengths, mask, rows = move(lengths.long(), data.device, None), None, data.shape[0]
        for number, at in enumerate(axes):
            column, width = lengths if len(axes) == 1 else lengths[:, number], data.shape[at + 1]
            shape = [rows] + [width if other == at else 1 for other in range(axes[-1] + 1)]
            here = length_mask(column, width, side).view(shape)
            mask = here if mask is None else mask & here
        return cls(data, lengths, mask)

    @property
    def padding_mask(self) -> Tensor:
        """True in the padding, as `nn.Transformer`'s `key_padding_mask` wants."""
        return ~self.mask

    def with_data(self, data: Tensor) -> "Padded":
        """The same lengths and mask around new data, as after an `Embedding` or `Linear`."""
        kept = masked_axes(*self)
        if data.ndim < self.mask.ndim or any(data.shape[at] != self.mask.shape[at] for at in kept):
            raise ValueError(
                f"data of shape {tuple(data.shape)} does not fit a mask of shape "
                f"{tuple(self.mask.shape)}. If time has moved to another axis, as for a "
                "convolution, move the mask with it: padded.transpose(1, 2).with_data(data). If "
                "the batch size or the lengths have changed, use Padded.from_lengths(data, "
                "new_lengths), with axis=-1 where time is last."
            )
        return Padded(data, self.lengths, self.mask)

    def unbind(self) -> list[Tensor]:
        """Each sample without its padding, as a view of `data`."""
        if not len(self.data):
            return []
        sizes = self.lengths.reshape(len(self.data), -1)
        left, axes, rows = self._side() == "left", length_axes(*self), []
        for at, column in zip(axes, sizes.T, strict=True):
            check_lengths(column, self.data.shape[at])
        for row, lengths in zip(self.data, sizes.tolist(), strict=True):
            for at, length in zip(axes, lengths, strict=True):
                row = row.narrow(at - 1, row.shape[at - 1] - length if left else 0, length)
            rows.append(row)
        return rows

    def transpose(self, dim0: int, dim1: int) -> "Padded":
        """`data.transpose(dim0, dim1)`, with the mask following time. The batch axis stays first.

        >>> Padded.from_lengths(torch.ones(2, 9, 4), [9, 5]).transpose(1, 2).mask.shape
        torch.Size([2, 1, 9])
        """
        data = self.data.transpose(dim0, dim1)
        one, other = dim0 % data.ndim, dim1 % data.ndim
        if one != other and 0 in (one, other):
            raise ValueError(
                f"transpose({dim0}, {dim1}) would move the batch axis, which a Padded keeps first. "
                'Transpose its .data, or use PadCollator(output="tensor", batch_first=False).'
            )
        axes = [{one: other, other: one}.get(at, at) for at in length_axes(*self)]
        mask = broadcast_mask(self).transpose(one, other)
        order = sorted(range(len(axes)), key=axes.__getitem__)
        lengths = self.lengths if self.lengths.ndim == 1 else self.lengths[:, order]
        return Padded(data, lengths, mask.flatten(max(axes)))

    def slice(self, start: int | None = None, stop: int | None = None) -> "Padded":
        """`row[start:stop]` of each row's own steps, padded as this batch is, to the longest.

        >>> tokens = Padded.from_lengths(torch.tensor([[1, 2, 3], [4, 5, 0]]), [3, 2])
        >>> tokens.slice(None, -1).data.tolist(), tokens.slice(1).data.tolist()
        ([[1, 2], [4, 0]], [[2, 3], [5, 0]])
        """
        data, mask = time_first(self, "slice")
        start, stop = (optional_int(*b, least=None) for b in (("start", start), ("stop", stop)))
        first = _position(start or 0, self.lengths)
        lengths = self.lengths if stop is None else _position(stop, self.lengths)
        lengths = (lengths - first).clamp(min=0)
        kept = length_mask(lengths, int(lengths.max()) if len(lengths) else 0, self._side())
        steps = mask.cumsum(dim=1).to(lengths.device) - 1 - first[:, None]
        chosen = mask.to(lengths.device) & (steps >= 0) & (steps < lengths[:, None])
        # Only the batch's own padding knows the pad value. Without any, the result needs none.
        padding = mask.flatten().logical_not().nonzero()[:1]
        places = torch.full_like(kept, int(padding.sum()), dtype=torch.int64)
        places[kept] = chosen.flatten().nonzero()[:, 0]
        sliced, [time] = data.flatten(0, 1)[places], length_axes(*self)
        kept = kept.to(mask.device).view(*self.mask.shape[:-1], kept.shape[1])
        return Padded(sliced.movedim(1, time), lengths, kept)

    def inner(self) -> "Padded":
        """A ragged batch (B, W, C, ...) as (all real words, C, ...), in order.

        >>> from seqbatch import Pad
        >>> words = Pad(axis=(0, 1))([[[1], [2, 3]], [[4]]])
        >>> words.inner().data.tolist(), words.regroup(words.inner().lengths).data.tolist()
        ([[1, 0], [2, 3], [4, 0]], [[1, 2], [1, 0]])
        """
        real = self._outer_mask("inner")
        mask = self.mask[real]
        lengths = extents(mask, self._side())[:, [at - 2 for at in length_axes(*self)[1:]]]
        return Padded(self.data[real], lengths.squeeze(1), mask)

    def regroup(self, values: Tensor) -> "Padded":
        """One value for each row of `inner()`, as (B, W, ...) with zeros in the padding."""
        real = self._outer_mask("regroup")
        if not isinstance(values, Tensor):
            raise TypeError(
                f"regroup takes a tensor, but got a {type(values).__name__}. Pool each word first, "
                "as with last_step or masked_mean."
            )
        if values.shape[:1] != (count := int(real.sum()),):
            raise ValueError(
                f"regroup takes one value for each of the {count:,} rows of inner(), but got shape "
                f"{tuple(values.shape)}."
            )
        data = values.new_zeros(*real.shape, *values.shape[1:]).index_put((real,), values)
        return Padded(data, self.lengths[:, 0], real)

    def _outer_mask(self, caller: str) -> Tensor:
        if len(axes := length_axes(*self)) < 2 or axes[0] != 1:
            raise ValueError(
                f"{caller} needs lengths on the data's axis 1 and a later one, as from "
                f"Pad(axis=(0, 1)), but this batch has them on {axes}."
            )
        return length_mask(
            self.lengths[:, 0].to(self.mask.device), self.mask.shape[1], self._side()
        )

    def _side(self) -> Side:
        return "left" if is_left_padded(self.mask, self.lengths, length_axes(*self)) else "right"

    def to(
        self, device: Any = None, dtype: Any = None, non_blocking: bool | None = None
    ) -> "Padded":
        """As a tensor's `to`. All three tensors move, but a dtype converts `data` alone.

        By default only a copy from the host to a CUDA device does not block: the others would hand
        back values that have not arrived.
        """
        if isinstance(dtype, int):  # to(device, non_blocking)
            dtype, non_blocking = None, bool(dtype)
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        elif isinstance(device, Tensor):
            device, dtype = device.device, device.dtype
        data, lengths, mask = (
            self if device is None else (move(t, device, non_blocking) for t in self)
        )
        return Padded(data if dtype is None else data.to(dtype=dtype), lengths, mask)

    def to_nested(self) -> Tensor:
        """A `torch.jagged` nested tensor, with time as its ragged axis. Keeps gradients."""
        rows, mask = time_first(self, "to_nested")
        offsets = torch.nn.functional.pad(self.lengths.to(rows.device).cumsum(0), (1, 0))
        nested: Tensor = torch.nested.nested_tensor_from_jagged(
            rows[mask],
            offsets,
            min_seqlen=int(self.lengths.min()),
            max_seqlen=int(self.lengths.max()),
        )
        for at in range(1, length_axes(*self)[0]):
            nested = nested.transpose(at, at + 1)
        return nested


# A program that allows Padded in torch.load(weights_only=True) allows it by today's name alone.
torch.serialization.add_safe_globals([(Padded, "seqbatch._collate.padded.Padded")])


def _position(index: int, lengths: Tensor) -> Tensor:
    """Where Python's `index` falls in rows of these lengths."""
    index = min(max(index, -(2**62)), 2**62)
    return (lengths + index).clamp(min=0) if index < 0 else lengths.clamp(max=index)


def _check_given_lengths(data: Tensor, lengths: Tensor, axes: tuple[int, ...]) -> None:
    if lengths.is_floating_point() and bool((lengths != lengths.floor()).any()):
        raise ValueError(f"lengths must be whole numbers, but is {lengths}. Round them first.")
    expected = (data.shape[0],) if len(axes) == 1 else (data.shape[0], len(axes))
    if lengths.shape != expected:
        raise ValueError(
            f"lengths must have shape {expected} for data of shape {tuple(data.shape)}, which "
            f"is batch first, but has shape {tuple(lengths.shape)}."
        )
    if not torch.compiler.is_compiling():
        for column, at in zip(lengths.reshape(len(data), len(axes)).T, axes, strict=True):
            check_lengths(column, data.shape[at + 1])


def move(tensor: Tensor, device: Any, non_blocking: bool | None) -> Tensor:
    if non_blocking is None:
        non_blocking = tensor.device.type == "cpu" and torch.device(device).type == "cuda"
    return tensor.to(device, non_blocking=non_blocking)


def broadcast_mask(padded: Padded) -> Tensor:
    """The mask, with as many axes as the data."""
    return padded.mask[(..., *[None] * (padded.data.ndim - padded.mask.ndim))]


def time_first(padded: Any, caller: str) -> tuple[Tensor, Tensor]:
    """The data as (B, T, ...) and the mask as (B, T), wherever time was."""
    if not isinstance(padded, Padded):
        raise TypeError(
            f"{caller} takes a Padded, but got a {type(padded).__name__}. Use the batch from "
            "PadCollator, padded.with_data(tensor) or Padded.from_lengths(tensor, lengths)."
        )
    if padded.lengths.ndim != 1:
        raise ValueError(
            f"{caller} needs one length axis, but lengths has shape {tuple(padded.lengths.shape)}."
        )
    [time] = length_axes(*padded)
    if time == 1:
        return padded.data, padded.mask
    return padded.data.movedim(time, 1), padded.mask.flatten(1)
