"""The order in which the kernel takes a batch's real steps, which is that of a `PackedSequence`."""

import math
import reprlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seqbatch._plan.lengths import Array


@dataclass(frozen=True)
class StepOrder:
    """Time step by time step, and within each the longest row first. All arrays are int64."""

    rows: Array  # (B,): the batch's rows, longest first
    starts: Array  # (longest + 1,): where each time step begins in `places`
    places: Array  # (real steps,): each one's index, with the data's leading axes flattened
    shape: tuple[int, ...]  # of those axes

    @property
    def has_padding(self) -> bool:
        return len(self.places) < math.prod(self.shape)

    @property
    def sorted_lengths(self) -> Array:
        return np.searchsorted(-self.batch_sizes, -np.arange(len(self.rows)))

    @property
    def batch_sizes(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    @cached_property
    def fields(self) -> dict[str, int]:
        """As a `Job` has them."""
        arrays = {"order": self.rows, "starts": self.starts, "places": self.places}
        found = {name: array.__array_interface__["data"][0] // 4 for name, array in arrays.items()}
        return {**found, "rows": len(self.rows), "steps": len(self.starts) - 1}

    def steps_in_groups(self, groups: int) -> list[int]:
        """The real steps of each group, if the rows are dealt to the groups in turn."""
        sizes = self.batch_sizes + groups - 1
        return [int(((sizes - group) // groups).sum()) for group in range(groups)]


def order_of_padded(lengths: Array, width: int) -> StepOrder:
    """For (B, width, ...) data that is padded on the right.

    >>> order_of_padded(np.array([1, 3]), 3).places.tolist()
    [3, 0, 4, 5]
    """
    rows = np.argsort(-lengths, kind="stable")
    if not (len(rows) and lengths[rows[-1]] >= 0 and 0 < lengths[rows[0]] <= width):
        raise ValueError(f"lengths must be from 0 to the data's width, {width}, and not all 0.")
    times, ranked = np.arange(lengths[rows[0]]), lengths[rows]
    places = (rows * width + times[:, None])[times[:, None] < ranked]
    batch_sizes = np.searchsorted(-ranked, -times)
    return StepOrder(rows, _starts(batch_sizes), places, (len(rows), width))


def order_of_packed(batch_sizes: Array, shape: tuple[int, ...]) -> StepOrder:
    """For data without padding that is in this order already, and has leading axes of `shape`."""
    falling = len(batch_sizes) and batch_sizes[-1] > 0 and (np.diff(batch_sizes) <= 0).all()
    if not (falling and batch_sizes[0] <= math.prod(shape) == batch_sizes.sum()):
        raise ValueError(
            f"This PackedSequence has {math.prod(shape):,} steps of data, but its batch_sizes are "
            f"{reprlib.repr(batch_sizes.tolist())}. They must be above 0, never rise, and add up "
            "to that. Build it with pack_padded_sequence or pack_sequence."
        )
    rows, places = np.arange(batch_sizes[0]), np.arange(math.prod(shape))
    return StepOrder(rows, _starts(batch_sizes), places, shape)


def _starts(batch_sizes: Array) -> Array:
    starts = np.zeros(len(batch_sizes) + 1, np.int64)
    np.cumsum(batch_sizes, out=starts[1:])
    return starts
