"""From a `Padded` to the tensor that a model gets, and from the model's result back."""

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import spread
from seqbatch._batch.padded.layout import compact, is_left_padded, layout_of, length_axes, reached
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import send
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._nn.layers.padded.steps import Axes, Steps
from seqbatch._nn.layers.padded.timeline import UNCHANGED, Timeline, roll


class Edges:
    """In a graph, no code can depend on the side. There, rows are rolled to the start and back."""

    def __init__(self, padded: Padded) -> None:
        self._padded = padded
        data = padded.data
        times = length_axes(*padded)
        self._times = times
        self._axes = Axes(-data.ndim, tuple(at - data.ndim for at in times))
        self._is_left: Tensor | None = None
        device_mask = compact(send(padded.mask, data.device), times).bool()
        if is_in_graph():
            mask_axes = tuple(range(1, device_mask.ndim))
            lengths = torch.stack([reached(device_mask, at).sum(dim=1) for at in mask_axes], dim=1)
            self._is_left = is_left_padded(device_mask, lengths, mask_axes)
            data = roll(data, lengths * self._is_left, 0, self._axes.times)
            mask = roll(device_mask, lengths * self._is_left, 0, mask_axes)
            device_mask = mask
        else:
            layout = layout_of(*padded)
            lengths = layout.sizes.long()
            mask = layout.checked_mask(data, "run_layers", allow_copies=True).bool()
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
        if timeline is self._timeline and places == self._times:
            return Padded(data, self._padded.lengths, self._padded.mask)
        order = sorted(range(len(times)), key=lambda column: times[column])
        lengths = torch.stack([timeline.lengths[:, column] for column in order], dim=1).squeeze(1)
        return Padded(data, timeline.beside(lengths), spread(mask, (0, *places), max(places) + 1))
