"""From a `Padded` to the tensor that a model gets, and from the model's result back."""

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import check_lengths, mask_of_lengths, spread
from seqbatch._batch.padded.layout import compact, is_left_padded, layout_of, length_axes, reached
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import send
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._nn.layers.padded.steps import Axes, Steps
from seqbatch._nn.layers.padded.timeline import UNCHANGED, Timeline


class Edges:
    """The rules know only padding on the right, so other rows are rolled to the start and back."""

    def __init__(self, padded: Padded, number: int) -> None:
        self._padded = padded
        self._times = length_axes(*padded)
        rank = padded.data.ndim
        self._axes = Axes(-rank, tuple(at - rank for at in self._times))
        self._is_left: Tensor | bool = False  # a graph cannot branch on it, and gets a tensor
        device_mask = compact(send(padded.mask, padded.data.device), self._times).bool()
        history = ((UNCHANGED,),) * len(self._times)
        if is_in_graph():
            axes = tuple(range(1, device_mask.ndim))
            lengths = torch.stack([reached(device_mask, at).sum(dim=1) for at in axes], dim=1)
            self._is_left = is_left_padded(device_mask, lengths, axes)
            mask = _roll(device_mask, lengths * self._is_left, axes)
            self.timeline = Timeline(lengths, mask, mask, number, history, may_have_gaps=True)
            return
        layout = layout_of(*padded)
        lengths = layout.sizes.long()
        mask = layout.checked_mask(padded.data, "run_layers", allow_copies=True).bool()
        widths = list(mask.shape[1:])
        check_lengths(lengths, widths)
        has_gaps = not torch.equal(mask_of_lengths(lengths, widths, layout.side), mask)
        self.timeline = Timeline(lengths, mask, device_mask, number, history, has_gaps)
        if layout.side == "left" and not has_gaps:
            self._is_left = True
            self.timeline = self.timeline.with_lengths(lengths, widths, history)

    def given(self) -> Steps:
        """A copy, which the model may change in place."""
        data = self._padded.data
        if self._is_left is not False:
            data = _roll(data, self._shifts(self.timeline), self._axes.times)
        steps = Steps(data, self.timeline, self._axes)
        return steps.with_data(steps.filled(0), is_zero=True)

    def result(self, steps: Steps) -> Padded:
        data = steps.zeroed()
        timeline = steps.timeline
        times = steps.axes.times
        if self._is_left is not False:
            data = _roll(data, -self._shifts(timeline), times)
        places = tuple(at + data.ndim for at in times)
        if timeline is self.timeline and places == self._times:
            return Padded(data, self._padded.lengths, self._padded.mask)
        mask = timeline.device_mask
        if self._is_left is True:
            mask = timeline.beside(mask_of_lengths(timeline.lengths, [*mask.shape[1:]], "left"))
        elif self._is_left is not False:
            mask = _roll(mask, -self._shifts(timeline), tuple(range(1, mask.ndim)))
        order = sorted(range(len(times)), key=lambda column: times[column])
        lengths = torch.stack([timeline.lengths[:, column] for column in order], dim=1).squeeze(1)
        return Padded(data, timeline.beside(lengths), spread(mask, (0, *places), max(places) + 1))

    def _shifts(self, timeline: Timeline) -> Tensor:
        return timeline.beside(timeline.lengths * self._is_left)


def _roll(data: Tensor, shifts: Tensor, times: tuple[int, ...]) -> Tensor:
    """Rotate each row by its own (B, k) `shifts` on the axes `times`.

    A shift by its length takes a row's real steps from its end to its start.
    """
    for number, at in enumerate(times):
        width = data.shape[at]
        places = torch.arange(width, device=data.device) - shifts[:, number, None]
        places = places % places.new_full((), width)  # ONNX export fails on a bare width
        data = data.gather(at, spread(places, (0, at), data.ndim).expand(data.shape))
    return data
