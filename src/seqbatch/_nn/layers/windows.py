"""Convolutions and pools, which slide a window along time and may change the lengths."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._nn.layers.layer_input import LayerInput
from seqbatch._padded.axes import Side, is_left_padded
from seqbatch._padded.padded import Padded

_PLANAR = (nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d)


@dataclass(frozen=True)
class Window:
    """On one axis."""

    reach: int  # the kernel's size, with its dilation
    stride: int
    before: int
    after: int
    rounds_up: bool

    def outputs(self, lengths: Tensor) -> Tensor:
        room = lengths + self.before + self.after - self.reach + (self.stride - 1) * self.rounds_up
        count = room.div(self.stride, rounding_mode="floor") + 1
        if self.rounds_up:  # no window starts past the last real step
            count = count - ((count - 1) * self.stride >= lengths + self.before).long()
        return count * (lengths > 0)

    def divisors(self, lengths: Tensor, count: int, with_padding: bool) -> Tensor:
        """(B, count): by what an average pool divides each window's sum."""
        starts = torch.arange(count, device=lengths.device) * self.stride - self.before
        stops = torch.minimum(starts + self.reach, lengths[:, None] + self.after * with_padding)
        return (stops - (starts if with_padding else starts.clamp(min=0))).clamp(min=1)


def _window(layer: Any, place: int) -> Window:
    def option(name: str, default: int = 1) -> Any:
        value = getattr(layer, name, default)
        return value[place % len(value)] if isinstance(value, tuple | list) else value

    reach = option("dilation") * (option("kernel_size") - 1) + 1
    before = after = option("padding")
    if isinstance(before, str):
        total = reach - 1 if before == "same" else 0
        before, after = total // 2, total - total // 2
    if (before or after) and getattr(layer, "padding_mode", "zeros") != "zeros":
        raise ValueError(
            f"padding_mode={layer.padding_mode!r} would take a short row's edge from the batch's "
            'padding. Use padding_mode="zeros", or pad each sample before it is collated.'
        )
    return Window(reach, option("stride"), before, after, getattr(layer, "ceil_mode", False))


def run_window(layer: Any, batch: LayerInput) -> LayerInput:
    rank = 4 if isinstance(layer, _PLANAR) else 3
    if batch.data.ndim != rank or getattr(layer, "return_indices", False):
        raise ValueError(
            f"run_layers runs {type(layer).__name__} on {rank} axes (batch, channels, then the "
            f"rest) and without return_indices, but the data has shape {tuple(batch.data.shape)}."
        )
    batch.refuse_lengths_on([1], layer)
    windows = {at: _window(layer, at - 2) for at in batch.axes}
    lengths = batch.padded.lengths.to(batch.data.device).reshape(len(batch.data), len(windows))
    shorter = torch.stack([w.outputs(lengths[:, n]) for n, w in enumerate(windows.values())], dim=1)
    _refuse_short_rows(layer, lengths, shorter)
    side = _side(batch)
    data, reads_padding = batch.data, any(w.after or w.rounds_up for w in windows.values())
    has_lowest = reads_padding and isinstance(layer, nn.MaxPool1d | nn.MaxPool2d)
    if has_lowest:
        data = batch.filled(-math.inf if data.is_floating_point() else torch.iinfo(data.dtype).min)
    elif reads_padding:
        data = batch.zeroed().data
    data = _roll(data, lengths, batch.axes, 1) if side == "left" else data
    if isinstance(layer, nn.AvgPool1d | nn.AvgPool2d):
        data = _average(layer, data, lengths, windows)
    else:
        data = layer(data)
    data = _roll(data, shorter, batch.axes, -1) if side == "left" else data
    axis = tuple(at - 1 for at in batch.axes)
    padded = Padded.from_lengths(data, shorter.squeeze(1), axis=axis, side=side)
    return LayerInput(padded).zeroed() if has_lowest else LayerInput(padded, is_finite=True)


def _refuse_short_rows(layer: nn.Module, lengths: Tensor, shorter: Tensor) -> None:
    if len(short := (shorter < 1).any(dim=1).nonzero()):
        row = int(short[0])
        raise ValueError(
            f"row {row} has length {lengths[row].squeeze().tolist()} when it reaches {layer}, "
            "which is too short for its kernel. Leave out or lengthen such samples, or add "
            "padding to the layer."
        )


def _side(batch: LayerInput) -> Side:
    _, lengths, mask = batch.padded
    side: Side = "left" if is_left_padded(mask, lengths, batch.axes) else "right"
    axis = tuple(at - 1 for at in batch.axes)
    plain = Padded.from_lengths(batch.data, lengths, axis=axis, side=side).mask
    if not bool((plain == mask.to(plain.device)).all()):
        raise ValueError(
            "A convolution or pool needs each row's real steps together, but this mask has gaps. "
            "For a ragged batch, run the layers on padded.inner()."
        )
    return side


def _roll(data: Tensor, lengths: Tensor, axes: tuple[int, ...], sign: int) -> Tensor:
    """Move real steps from each row's end to its start, or with a sign of -1 back."""
    for column, at in zip(lengths.T, axes, strict=True):
        width = data.shape[at]
        places = (torch.arange(width, device=data.device) - sign * column[:, None]) % width
        data = data.gather(at, _spread(places, at, data.ndim).expand(data.shape))
    return data


def _spread(values: Tensor, axis: int, rank: int) -> Tensor:
    """(B, T) values, with T on that axis."""
    return values.view(len(values), *[-1 if at == axis else 1 for at in range(1, rank)])


def _average(layer: Any, data: Tensor, lengths: Tensor, windows: dict[int, Window]) -> Tensor:
    """The layer divides as at the batch's edge, which a shorter row meets sooner."""
    pooled: Tensor = layer.forward(data)  # hooks should not see this, as it is not yet the result
    if getattr(layer, "divisor_override", None):
        return pooled
    for column, (at, window) in zip(lengths.T, windows.items(), strict=True):
        if window.rounds_up or (window.after and not layer.count_include_pad):
            used, due = (
                window.divisors(some, pooled.shape[at], layer.count_include_pad)
                for some in (torch.full_like(column, data.shape[at]), column)
            )
            pooled = pooled * _spread(used.to(pooled.dtype) / due, at, data.ndim)
    return pooled
