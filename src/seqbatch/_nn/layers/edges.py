"""From a `Padded` to the tensor that a model gets, and from the model's result back."""

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import length_axes
from seqbatch._batch.padded.capture import is_in_graph
from seqbatch._batch.padded.layout import layout_of
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import send
from seqbatch._nn.layers.steps import Axes, Steps
from seqbatch._nn.layers.timeline import UNCHANGED, Timeline, roll, spread


class Edges:
    """In a graph, no code can depend on the side. There, rows are rolled to the start and back."""

    def __init__(self, padded: Padded) -> None:
        self._padded = padded
        data = padded.data
        times = length_axes(*padded)
        self._axes = Axes(-data.ndim, tuple(at - data.ndim for at in times))
        self._is_left: Tensor | None = None
        device_mask = _compact(send(padded.mask, data.device), times)
        if is_in_graph():
            lengths = _lengths_of(device_mask)
            corners = device_mask.flatten(1)
            self._is_left = (corners[:, -1:] & ~corners[:, :1]).any()
            data = roll(data, lengths * self._is_left, 0, self._axes.times)
            mask = roll(device_mask, lengths * self._is_left, 0, tuple(range(1, len(times) + 1)))
            device_mask = mask
        else:
            layout = layout_of(*padded)
            lengths = layout.lengths.long().reshape(len(layout.lengths), len(times))
            mask = _compact(layout.mask, times)
            _check_shapes(padded, times, len(lengths), mask, layout.mask)
        self._timeline = Timeline(lengths, mask, device_mask, (UNCHANGED,) * len(times))
        self._data = data

    def given(self) -> Steps:
        """A copy, which the model may change in place."""
        steps = Steps(self._data, self._timeline, self._axes)
        return steps.with_data(steps.filled(0), is_zero=True)

    def result(self, steps: Steps) -> Padded:
        data = steps.zeroed()
        timeline = steps.timeline
        times = steps.axes.times
        mask = timeline.device_mask
        if self._is_left is not None:
            shifts = -timeline.lengths * self._is_left
            data = roll(data, shifts, 0, times)
            mask = roll(mask, shifts, 0, tuple(range(1, mask.ndim)))
        places = tuple(at + data.ndim for at in times)
        if timeline is self._timeline and places == length_axes(*self._padded):
            return Padded(data, self._padded.lengths, self._padded.mask)
        order = sorted(range(len(times)), key=lambda column: times[column])
        lengths = torch.stack([timeline.lengths[:, column] for column in order], dim=1).squeeze(1)
        return Padded(data, timeline.beside(lengths), spread(mask, (0, *places), max(places) + 1))


def _compact(mask: Tensor, times: tuple[int, ...]) -> Tensor:
    """The mask without its axes of size 1 that are not time."""
    index = [slice(None) if at == 0 or at in times else 0 for at in range(mask.ndim)]
    return mask[tuple(index)].bool()


def _lengths_of(mask: Tensor) -> Tensor:
    reached = [mask.movedim(at, 1)[..., None].flatten(2).any(dim=2) for at in range(1, mask.ndim)]
    return torch.stack([steps.sum(dim=1) for steps in reached], dim=1)


def _check_shapes(
    padded: Padded, times: tuple[int, ...], rows: int, compact: Tensor, mask: Tensor
) -> None:
    sizes = tuple(padded.data.shape[at] for at in (0, *times) if at < padded.data.ndim)
    fits = compact.shape == sizes and rows == sizes[0]
    if not fits or (compact.numel() < mask.numel() and _varies(mask, compact, times)):
        raise ValueError(
            f"run_layers got data of shape {tuple(padded.data.shape)} with a mask of shape "
            f"{tuple(mask.shape)} and {rows} lengths. Use Padded.from_lengths."
        )


def _varies(mask: Tensor, compact: Tensor, times: tuple[int, ...]) -> bool:
    """Whether a mask that was built by hand differs from one channel to the next."""
    return bool((spread(compact, (0, *times), mask.ndim) != mask).any())
