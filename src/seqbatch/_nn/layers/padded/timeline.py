"""The rows' lengths at one point of a model."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import mask_of_lengths
from seqbatch._batch.padded.transfer import send
from seqbatch._frameworks.torch import assert_in_graph
from seqbatch._frameworks.torch_graphs import is_capturing, is_exporting_to_onnx, is_in_graph
from seqbatch._nn.layers.call import GAPS

# (factor, offset, stride): a length n has become (factor × n + offset) // stride.
Scale = tuple[int, int, int]
UNCHANGED: Scale = (1, 0, 1)

# ONNX has no assertions, so there the route must make a call with such rows fail.
wrong_rows: ContextVar[list[Tensor]] = ContextVar("wrong_rows")


class RefusalError(ValueError):
    """The padded route cannot vouch for an operation, or for its arguments.

    A rule's words follow the names of the operation and its module, which the tracker adds.
    """


class ShortRowError(RefusalError):
    """A row is too short for a layer, so no route could run it."""


class WrongAxisError(RefusalError):
    """An operation works along time, where it may have been meant for the features."""


class Timeline:
    """`lengths` (B, k) and `mask` (B, k widths) are on the host, or in a graph beside the data.

    The rows are padded on the right, unless the mask has gaps.
    """

    def __init__(
        self,
        lengths: Tensor,
        mask: Tensor,
        device_mask: Tensor,
        source: int,
        history: Any = None,
        may_have_gaps: bool = False,
    ) -> None:
        self.lengths = lengths
        self.mask = mask
        self.device_mask = device_mask
        self.source = source  # the number of the `Padded` argument that it comes from
        # For each axis, the scales that lead here from that argument, or None if none do. With
        # these, a graph can tell that two timelines are equal without reading them.
        self.history: tuple[tuple[Scale, ...], ...] | None = history
        self._may_have_gaps = may_have_gaps

    @property
    def rows(self) -> int:
        return self.lengths.shape[0]

    def require_no_gaps(self) -> None:
        """Raises unless each row's real steps are together, and as many as its length says."""
        if self._may_have_gaps:
            if not is_in_graph():
                raise ValueError(GAPS)
            expected = mask_of_lengths(self.lengths, list(self.mask.shape[1:]))
            assert_in_graph((expected == self.mask).all(), GAPS)
            self._may_have_gaps = False

    def scaled_lengths(self, scales: list[Scale]) -> Tensor:
        """An empty row stays empty."""
        columns = [
            (self.lengths[:, number] * factor + offset).div(stride, rounding_mode="floor")
            for number, (factor, offset, stride) in enumerate(scales)
        ]
        return torch.stack(columns, dim=1).masked_fill(self.lengths <= 0, 0)

    def vanishing(self, scales: list[Scale]) -> Tensor:
        """(B,): the rows that have steps, and would have none left."""
        return ((self.scaled_lengths(scales) < 1) & (self.lengths > 0)).any(dim=1)

    def scaled(self, scales: list[Scale], widths: list[int]) -> "Timeline":
        self.require_no_gaps()
        if all(scale == UNCHANGED for scale in scales):
            return self
        history = self.history and tuple(
            [
                _followed_by(earlier, scale)
                for earlier, scale in zip(self.history, scales, strict=True)
            ]
        )
        return self.with_lengths(self.scaled_lengths(scales), widths, history)

    def with_lengths(self, lengths: Tensor, widths: list[int], history: Any = None) -> "Timeline":
        mask = mask_of_lengths(lengths, widths)
        return Timeline(lengths, mask, self.beside(mask), self.source, history)

    def without_time(self) -> "Timeline":
        """For one value of each row, such as a recurrent layer's final state."""
        return self.with_lengths(self.lengths[:, :0], [])

    def equals(self, other: "Timeline") -> bool:
        if self.mask.shape != other.mask.shape:
            return False
        if (
            self.history is not None
            and self.history == other.history
            and self.source == other.source
        ):
            return True
        if is_capturing():  # it cannot read the lengths, so it checks them at each call
            refuse_rows((self.lengths != other.lengths).any(dim=1), "combines unequal lengths.")
            return True
        return not is_in_graph() and torch.equal(self.mask, other.mask)

    def beside(self, tensor: Tensor) -> Tensor:
        """What was computed from `lengths` or `mask`, on the data's device."""
        return send(tensor, self.device_mask.device)


def _followed_by(scales: tuple[Scale, ...], later: Scale) -> tuple[Scale, ...]:
    """Two scales are one, unless the later multiplies what the earlier has rounded."""
    factor, offset, stride = scales[-1]
    later_factor, later_offset, later_stride = later
    if later_factor > 1 and stride > 1:
        return (*scales, later)
    offset = offset * later_factor + later_offset * stride
    return (*scales[:-1], (factor * later_factor, offset, stride * later_stride))


def refuse_rows(
    are_wrong: Tensor, reason: str, error: Callable[[int], RefusalError] | None = None
) -> None:
    """Raises `error(row)`, if there is such a function. A graph cannot name the row."""
    if is_exporting_to_onnx():
        wrong_rows.get().append(are_wrong)
    elif is_in_graph():
        assert_in_graph(are_wrong.logical_not().all(), f"An operation under run_layers {reason}")
    elif are_wrong.any():
        raise RefusalError(reason) if error is None else error(int(are_wrong.nonzero()[0, 0]))
