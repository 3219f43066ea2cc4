"""The rows' lengths at one point of a model."""

from collections.abc import Callable

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import Side, check_lengths, mask_of_lengths, spread
from seqbatch._batch.padded.layout import Layout
from seqbatch._batch.padded.transfer import send
from seqbatch._frameworks.torch import assert_in_graph
from seqbatch._frameworks.torch_graphs import is_in_graph

# (offset, stride): a length n has become (n + offset) // stride. Windows and pads all do that.
Scale = tuple[int, int]
UNCHANGED: Scale = (0, 1)

_GAPS = (
    "A convolution, pool or pad needs each row's real steps together, but this mask has gaps. For "
    "a ragged batch, run the layers on padded.inner()."
)


class RefusalError(Exception):
    """An operation cannot be exact. Its words follow the names of the operation and its module."""


class Timeline:
    """`lengths` (B, k) and `mask` (B, k widths) are on the host, or in a graph beside the data.

    In a graph, the rows are padded on the right.
    """

    def __init__(
        self,
        lengths: Tensor,
        mask: Tensor,
        device_mask: Tensor,
        scales: tuple[Scale, ...],
        side: Side | None = None,
    ) -> None:
        self.lengths = lengths
        self.mask = mask
        self.device_mask = device_mask
        self.scales = scales  # on each axis, from the lengths that the model was given
        self._side = side

    def side(self) -> Side:
        """Raises unless each row's real steps are together, and as many as its length says."""
        if self._side is None:
            self._side = self._checked_side()
        return self._side

    def _checked_side(self) -> Side:
        widths = list(self.mask.shape[1:])
        if is_in_graph():
            assert_in_graph((mask_of_lengths(self.lengths, widths) == self.mask).all(), _GAPS)
            return "right"
        check_lengths(self.lengths, widths)
        side = Layout(self.lengths, self.mask, tuple(range(1, self.mask.ndim))).side
        if not torch.equal(mask_of_lengths(self.lengths, widths, side), self.mask):
            raise ValueError(_GAPS)
        return side

    def scaled_lengths(self, scales: list[Scale]) -> Tensor:
        """An empty row stays empty."""
        columns = [
            (self.lengths[:, number] + offset).div(stride, rounding_mode="floor")
            for number, (offset, stride) in enumerate(scales)
        ]
        return torch.stack(columns, dim=1).masked_fill(self.lengths <= 0, 0)

    def scaled(self, scales: list[Scale], widths: list[int]) -> "Timeline":
        if all(scale == UNCHANGED for scale in scales):
            return self
        lengths = self.scaled_lengths(scales)
        mask = mask_of_lengths(lengths, widths, self.side())
        combined = tuple(
            (offset + later_offset * stride, stride * later_stride)
            for (offset, stride), (later_offset, later_stride) in zip(
                self.scales, scales, strict=True
            )
        )
        return Timeline(lengths, mask, self.beside(mask), combined, self.side())

    def without_time(self) -> "Timeline":
        """For one value of each row, such as a recurrent layer's final state."""
        lengths = self.lengths[:, :0]
        mask = mask_of_lengths(lengths, [])
        return Timeline(lengths, mask, self.beside(mask), (), "right")

    def equals(self, other: "Timeline") -> bool:
        if self.mask.shape != other.mask.shape:
            return False
        if self.scales == other.scales:
            return True
        return not is_in_graph() and torch.equal(self.mask, other.mask)

    def beside(self, tensor: Tensor) -> Tensor:
        """What was computed from `lengths` or `mask`, on the data's device."""
        return send(tensor, self.device_mask.device)


def refuse_rows(are_wrong: Tensor, reason: str, describe: Callable[[int], str]) -> None:
    """`describe(row)` is the refusal. A graph cannot name the row, and gives `reason`."""
    if is_in_graph():
        assert_in_graph(are_wrong.logical_not().all(), reason)
    elif are_wrong.any():
        raise RefusalError(describe(int(are_wrong.nonzero()[0, 0])))


def roll(data: Tensor, shifts: Tensor, batch: int, times: tuple[int, ...]) -> Tensor:
    """Rotate each row by its own (B, k) `shifts` on the axes `times`.

    A shift by its length takes a row's real steps from its end to its start.
    """
    for number, at in enumerate(times):
        width = data.shape[at]
        places = (torch.arange(width, device=data.device) - shifts[:, number, None]) % width
        data = data.gather(at, spread(places, (batch, at), data.ndim).expand(data.shape))
    return data
