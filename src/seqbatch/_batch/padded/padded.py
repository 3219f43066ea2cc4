"""A padded batch that knows its lengths."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqbatch._base.arguments import optional_int, require_choice, require_int
from seqbatch._batch.padded.axes import (
    Axis,
    Side,
    as_axes,
    as_row_indices,
    check_lengths,
    mask_of_lengths,
    resolve_axes,
)
from seqbatch._batch.padded.layout import Layout, layout_of, length_axes, masked_axes
from seqbatch._batch.padded.misuse import NotATensor
from seqbatch._batch.padded.transfer import derive, move, on_host, send, to_host
from seqbatch._frameworks.torch import assert_in_graph
from seqbatch._frameworks.torch_graphs import (
    is_in_graph,
    is_tracing,
    name_for_export,
    never_compiled,
)


class _Fields(NamedTuple):
    data: Tensor
    lengths: Tensor
    mask: Tensor


class Padded(NotATensor, _Fields):
    """A named tuple of `data` (B, T, ...), `lengths` (B,) int64 and `mask` (B, T), True if real.

    Where time is not the sample's first axis, the mask has size 1 on the axes before it: (B, C, T)
    data has a (B, 1, T) mask. With k length axes, `lengths` is (B, k), in the order of the axes.

    It is not a tensor, so compare, index and count its `data`. `len(padded)` is an error.

    Args:
        data: the padded values, batch first.
        lengths: each row's number of real steps.
        mask: True on the real steps. `from_lengths` makes it for you.

    Examples:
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
        if isinstance(data, Tensor) and mask is None:
            raise TypeError(
                "Padded needs data, lengths and mask. Use Padded.from_lengths(data, lengths)."
            )
        # Frameworks rebuild a batch with type(x)(*items) or with type(x)(generator). An export
        # also builds one of three Nones.
        if data is not None and lengths is None and mask is None:
            data, lengths, mask = data
        return tuple.__new__(cls, (data, lengths, mask))

    @classmethod
    def from_lengths(
        cls, data: Tensor, lengths: Any, *, axis: Axis = 0, side: Side = "right"
    ) -> "Padded":
        """Wrap a tensor that is padded already.

        Args:
            data: the padded values, batch first.
            lengths: each row's number of real steps; (B, k) for k length axes.
            axis: a sample's length axis or axes, so 0 means axis 1 of `data`.
            side: where the padding is, "right" or "left".
        """
        require_choice("side", side, ("right", "left"))
        if not isinstance(data, Tensor):
            raise TypeError(f"data must be a tensor, but is a {type(data).__name__}.")
        axes = resolve_axes(as_axes(axis), tuple(data.shape[1:]))
        if not isinstance(lengths, Tensor):
            lengths = torch.as_tensor(lengths, device="cpu")
        widths = [data.shape[at + 1] for at in axes]
        known = _checked_lengths(data, lengths, widths)
        mask = mask_of_lengths(known[:, None] if len(axes) == 1 else known, widths, side)
        shape = [data.shape[at + 1] if at in axes else 1 for at in range(axes[-1] + 1)]
        if (lengths.device, lengths.dtype) != (data.device, torch.int64):
            lengths = send(known, data.device)
        return cls(data, lengths, send(mask.view(data.shape[0], *shape), data.device))

    def _replace(self, **parts: Any) -> "Padded":
        # Under torch.compile, the named tuple's own gives an empty tuple.
        return type(self)(**{**self._asdict(), **parts})

    @property
    def padding_mask(self) -> Tensor:
        """True in the padding, as `nn.Transformer`'s `key_padding_mask` wants."""
        return ~self.mask

    def with_data(self, data: Tensor) -> "Padded":
        """The same lengths and mask around new data, as after an `Embedding` or `Linear`.

        Args:
            data: a tensor with the same rows and steps, on the same axes.
        """
        kept = masked_axes(self.mask, length_axes(*self))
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
        layout = layout_of(*self)
        check_lengths(layout.lengths, [self.data.shape[at] for at in layout.axes])
        is_left = layout.side == "left"
        rows = []
        for row, lengths in zip(self.data, layout.sizes.tolist(), strict=True):
            for at, length in zip(layout.axes, lengths, strict=True):
                row = row.narrow(at - 1, row.shape[at - 1] - length if is_left else 0, length)
            rows.append(row)
        return rows

    def transpose(self, dim0: int, dim1: int) -> "Padded":
        """`data.transpose(dim0, dim1)`, with the mask following time. The batch axis stays first.

        Args:
            dim0: an axis of `data`.
            dim1: the axis that it changes places with.

        Examples:
            >>> Padded.from_lengths(torch.ones(2, 9, 4), [9, 5]).transpose(1, 2).mask.shape
            torch.Size([2, 1, 9])
        """
        data = self.data.transpose(dim0, dim1)
        one = dim0 % data.ndim
        other = dim1 % data.ndim
        if one != other and 0 in (one, other):
            raise ValueError(
                f"transpose({dim0}, {dim1}) would move the batch axis, which a Padded keeps first. "
                'Transpose its .data, or use PadCollator(output="tensor", batch_first=False).'
            )
        axes = [{one: other, other: one}.get(at, at) for at in length_axes(*self)]
        mask = broadcast_mask(self).transpose(one, other)
        order = sorted(range(len(axes)), key=axes.__getitem__)
        lengths = self.lengths
        if order != sorted(order):
            lengths = derive(lambda old: torch.stack([old[:, at] for at in order], dim=1), lengths)
        return Padded(data, lengths, mask.flatten(max(axes)))

    @never_compiled
    def slice(self, start: int | None = None, stop: int | None = None) -> "Padded":
        """Take `[start:stop]` of each row's real steps, and pad the results on the same side.

        Args:
            start: the first step to keep. A negative one counts from the row's own end.
            stop: the first step to leave out, counted in the same way.

        Examples:
            >>> tokens = Padded.from_lengths(torch.tensor([[1, 2, 3], [4, 5, 0]]), [3, 2])
            >>> tokens.slice(None, -1).data.tolist(), tokens.slice(1).data.tolist()
            ([[1, 2], [4, 0]], [[2, 3], [5, 0]])
        """
        data, _ = time_first(self, "slice")
        start = optional_int("start", start, least=None)
        stop = optional_int("stop", stop, least=None)
        layout, places = layout_of(*self).sliced(start, stop)
        return self._with_layout(_take(data, places).movedim(1, layout.axes[0]), layout)

    @never_compiled
    def split(self, size: int) -> list["Padded"]:
        """Cut the batch into pieces of `size` steps. In a piece, a row that has ended is empty.

        Args:
            size: the most steps in a piece. The last piece ends with the longest row.

        Examples:
            >>> tokens = Padded.from_lengths(torch.tensor([[1, 2, 3], [4, 0, 0]]), [3, 1])
            >>> [(piece.data.tolist(), piece.lengths.tolist()) for piece in tokens.split(2)]
            [([[1, 2], [4, 0]], [2, 1]), ([[3], [0]], [1, 0])]
        """
        data, _ = time_first(self, "split")
        layouts, places = layout_of(*self).split(require_int("size", size))
        data = data if places is None else _take(data, places)
        widths = [layout.mask.shape[-1] for layout in layouts]
        pieces = data[:, : sum(widths)].split(widths, dim=1)
        return [
            self._with_layout(piece.movedim(1, layout.axes[0]), layout)
            for piece, layout in zip(pieces, layouts, strict=True)
        ]

    def select(self, rows: Any) -> "Padded":
        """Some of the rows, at the same width, as for beam search or to drop finished rows.

        Args:
            rows: their indices, which may repeat, or a mask with one bool for each row. For a mask
                that is on a device, the host has to wait, as it needs the number of rows.

        Examples:
            >>> Padded.from_lengths(torch.ones(3, 9), [9, 5, 2]).select([2, 2, 0]).lengths.tolist()
            [2, 2, 9]
        """
        indices = as_row_indices(rows, self.data.shape[0])

        def chosen(tensor: Tensor) -> Tensor:
            return tensor[send(indices, tensor.device)]

        if not indices.is_cpu:
            return Padded(*map(chosen, self))
        return Padded(chosen(self.data), derive(chosen, self.lengths), derive(chosen, self.mask))

    def flip(self) -> "Padded":
        """Each row with its real steps in reverse order. The padding stays where it is.

        Examples:
            >>> tokens = Padded.from_lengths(torch.tensor([[1, 2, 3], [4, 5, 0]]), [3, 2])
            >>> tokens.flip().data.tolist()
            [[3, 2, 1], [5, 4, 0]]
        """
        data, mask = time_first(self, "flip")
        here = torch.arange(mask.numel(), device=mask.device).view(mask.shape)
        real_first = here.gather(1, (~mask).to(torch.uint8).argsort(dim=1, stable=True))
        later = mask.sum(dim=1, keepdim=True) - mask.cumsum(dim=1)  # real steps after each one
        places = torch.where(mask, real_first.gather(1, later * mask), here)
        return self.with_data(_take(data, places).movedim(1, self.mask.ndim - 1))

    def detach(self) -> "Padded":
        """The same batch, with `data.detach()`."""
        return Padded(self.data.detach(), self.lengths, self.mask)

    @never_compiled
    def inner(self) -> "Padded":
        """Turn a ragged batch (B, words, characters, ...) into a batch of all its real words.

        Examples:
            >>> from seqbatch import Pad
            >>> words = Pad(axis=(0, 1))([[[1], [2, 3]], [[4]]])
            >>> words.inner().data.tolist(), words.regroup(words.inner().lengths).data.tolist()
            ([[1, 0], [2, 3], [4, 0]], [[1, 2], [1, 0]])
        """
        layout, places = layout_of(*self).inner()
        return self._with_layout(_take(self.data, places), layout)

    @never_compiled
    def regroup(self, values: Tensor) -> "Padded":
        """Put one value for each word back into its sentence, as (B, words, ...).

        Args:
            values: a tensor with one row for each row of `inner()`. The padding gets zeros.
        """
        layout = layout_of(*self).outer("regroup")
        if not isinstance(values, Tensor):
            raise TypeError(
                f"regroup takes a tensor, but got a {type(values).__name__}. Pool each word first, "
                "as with last_step or masked_mean."
            )
        places = send(layout.places, values.device)
        if values.shape[:1] != places.shape:
            raise ValueError(
                f"regroup takes one value for each of the {len(places):,} rows of inner(), but got "
                f"shape {tuple(values.shape)}."
            )
        data = values.new_zeros(layout.mask.numel(), *values.shape[1:]).index_put((places,), values)
        return self._with_layout(data.unflatten(0, layout.mask.shape), layout)

    def _with_layout(self, data: Tensor, layout: Layout) -> "Padded":
        """The layout's lengths and mask go from the host to where this batch has its own."""
        lengths = send(layout.lengths, self.lengths.device)
        return Padded(data, lengths, send(layout.mask, self.mask.device))

    def to(
        self, device: Any = None, dtype: Any = None, non_blocking: bool | None = None
    ) -> "Padded":
        """As a tensor's `to`. All three tensors move, but a dtype converts `data` alone.

        The host keeps the lengths and mask too, so that no helper has to wait for the device.

        Args:
            device: where to, or a dtype, or a tensor that has both.
            dtype: the data's new dtype.
            non_blocking: as torch's. By default, only a copy from the host does not block: the
                others would hand back values that have not arrived.
        """
        if isinstance(device, torch.dtype):
            return Padded(self.data.to(dtype=device), self.lengths, self.mask)
        if isinstance(device, Tensor):  # here alone, torch takes non_blocking second
            return self.to(device.device, device.dtype, non_blocking if dtype is None else dtype)
        if isinstance(dtype, int):
            raise TypeError(f"dtype is {dtype}. Pass non_blocking={bool(dtype)} by keyword.")
        data, lengths, mask = self if device is None else self._moved(device, non_blocking)
        return Padded(data if dtype is None else data.to(dtype=dtype), lengths, mask)

    def _moved(self, device: Any, non_blocking: bool | None) -> list[Tensor]:
        if non_blocking is None and torch.device(device).type == "cpu" and not is_in_graph():
            return to_host(self)
        lengths = send(self.lengths, device, non_blocking)
        mask = send(self.mask, device, non_blocking)
        return [move(self.data, device, non_blocking), lengths, mask]

    def cpu(self) -> "Padded":
        """The same as `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: Any = None, non_blocking: bool | None = None) -> "Padded":
        """Move all three tensors to a GPU.

        Args:
            device: that GPU, or its number. By default it is the current one.
            non_blocking: as in `to`.
        """
        if device is None or isinstance(device, int):
            device = "cuda" if device is None else f"cuda:{device}"
        return self.to(device, non_blocking=non_blocking)

    def record_stream(self, stream: Any) -> None:
        """As a tensor's `record_stream`, for each of the three that is on a device.

        Args:
            stream: the stream that will use the batch. The batch's memory is kept until then.
        """
        for tensor in self:
            if not tensor.is_cpu:
                tensor.record_stream(stream)

    def to_nested(self) -> Tensor:
        """A `torch.jagged` nested tensor, with time as its ragged axis. Keeps gradients."""
        rows, _ = time_first(self, "to_nested")
        layout = layout_of(*self)
        offsets = torch.nn.functional.pad(layout.lengths.cumsum(0), (1, 0))
        nested: Tensor = torch.nested.nested_tensor_from_jagged(
            _take(rows, layout.places),
            send(offsets, rows.device),
            min_seqlen=int(layout.lengths.min()),
            max_seqlen=int(layout.lengths.max()),
        )
        for at in range(1, layout.axes[0]):
            nested = nested.transpose(at, at + 1)
        return nested


# For torch.load(weights_only=True), by each name that a release has stored it under.
torch.serialization.add_safe_globals(
    [Padded, (Padded, "seqbatch.Padded"), (Padded, "seqbatch._collate.padded.Padded")]
)
name_for_export(Padded, "seqbatch.Padded")


def _take(data: Tensor, places: Tensor) -> Tensor:
    """From the first two axes of `data`, flattened."""
    return data.flatten(0, 1)[send(places, data.device)]


def _checked_lengths(data: Tensor, lengths: Tensor, widths: list[int]) -> Tensor:
    """As int64: on the host, or in a graph beside the data."""
    expected = (data.shape[0],) if len(widths) == 1 else (data.shape[0], len(widths))
    if not is_tracing() and lengths.shape != expected:
        raise ValueError(
            f"lengths must have shape {expected} for data of shape {tuple(data.shape)}, which "
            f"is batch first, but has shape {tuple(lengths.shape)}."
        )
    if is_in_graph():
        if lengths.is_floating_point():
            assert_in_graph((lengths == lengths.floor()).all(), "lengths must be whole numbers.")
        return move(lengths.long(), data.device)
    [lengths] = on_host(lengths)
    if lengths.is_floating_point() and bool((lengths != lengths.floor()).any()):
        raise ValueError(f"lengths must be whole numbers, but is {lengths}. Round them first.")
    check_lengths(lengths, widths)
    return lengths.long()


def broadcast_mask(padded: Padded) -> Tensor:
    """The mask, with as many axes as the data."""
    return padded.mask[(..., *[None] * (padded.data.ndim - padded.mask.ndim))]


def require_padded(padded: Any, caller: str) -> None:
    if isinstance(padded, Padded):
        return
    fields = list(padded.values()) if isinstance(padded, Mapping) else padded
    if isinstance(fields, list | tuple) and any(isinstance(one, Padded) for one in fields):
        fix = "Pass the field of the batch that has the steps, as from frames, labels = batch."
    elif isinstance(padded, list):
        fix = (
            "Collate with PadCollator. It pads only numbers, and leaves a DataFrame or an array of "
            'objects in a list, so convert those in the dataset, as by .to_numpy("float32").'
        )
    else:
        fix = (
            "Use the batch from PadCollator, padded.with_data(tensor) or "
            "Padded.from_lengths(tensor, lengths)."
        )
    raise TypeError(f"{caller} takes a Padded, but got a {type(padded).__name__}. {fix}")


def time_first(padded: Any, caller: str) -> tuple[Tensor, Tensor]:
    """The data as (B, T, ...) and the mask as (B, T) on its device, wherever time was."""
    require_padded(padded, caller)
    if padded.lengths.ndim != 1:
        raise ValueError(
            f"{caller} needs one length axis, but lengths has shape {tuple(padded.lengths.shape)}."
        )
    [time] = length_axes(*padded)
    mask = send(padded.mask, padded.data.device)
    if time == 1:
        return padded.data, mask
    return padded.data.movedim(time, 1), mask.flatten(1)
