"""A batch's real steps in the order of a `PackedSequence`, and where in the data each one is."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from seqbatch._base.arguments import Array


@dataclass(frozen=True, eq=False)
class StepOrder:
    """Time by time, and at each the longest row first. The arrays are contiguous int64."""

    rows: Array  # (B,): the batch's rows, longest first
    batch_sizes: Array  # (longest,): how many of them are active at each time
    # With the data's leading axes flattened, row r at time t is at `offsets[t] + r * spacing`.
    offsets: Array
    spacing: int
    shape: tuple[int, ...]  # of those axes
    real_steps: int

    @property
    def has_padding(self) -> bool:
        return self.real_steps < math.prod(self.shape)

    @property
    def lengths(self) -> Array:
        """Each row's length, in the batch's order."""
        lengths = np.empty_like(self.rows)
        lengths[self.rows] = np.searchsorted(-self.batch_sizes, -np.arange(len(self.rows)))
        return lengths

    @property
    def places(self) -> Array:
        """Each real step's position in the data, with its leading axes flattened."""
        firsts = np.repeat(_starts(self.batch_sizes), self.batch_sizes)
        rows = self.rows[np.arange(self.real_steps) - firsts]
        places: Array = np.repeat(self.offsets, self.batch_sizes) + rows * self.spacing
        return places

    def padded(self, rows: Array, width: int) -> "StepOrder":
        """The same steps in (B, width, ...) data, whose rows from the longest on are `rows`."""
        times = np.arange(len(self.batch_sizes), dtype=np.int64)
        return StepOrder(rows, self.batch_sizes, times, width, (len(rows), width), self.real_steps)

    def steps_in_groups(self, groups: int) -> list[int]:
        """The real steps of each group, if the rows are dealt to the groups in turn."""
        sizes = self.batch_sizes + groups - 1
        return [int(((sizes - group) // groups).sum()) for group in range(groups)]


def order_of_padded(lengths: Sequence[int], width: int) -> StepOrder:
    """For (B, width, ...) data that is padded on the right.

    >>> order_of_padded([1, 3], 3).places.tolist()
    [3, 0, 4, 5]
    """
    if not (lengths and min(lengths) >= 0 and 0 < max(lengths) <= width):
        raise ValueError(f"lengths must be from 0 to the data's width, {width}, and not all 0.")
    negated = -np.array(lengths)
    times = np.arange(max(lengths), dtype=np.int64)
    rows = negated.argsort(kind="stable")
    batch_sizes = negated[rows].searchsorted(-times)
    return StepOrder(rows, batch_sizes, times, width, (len(lengths), width), sum(lengths))


def order_of_packed(batch_sizes: list[int], shape: tuple[int, ...]) -> StepOrder:
    """For data without padding that is in this order already, and has leading axes of `shape`."""
    steps = math.prod(shape)
    falling = batch_sizes == sorted(batch_sizes, reverse=True)
    if not (batch_sizes and falling and batch_sizes[-1] > 0 and sum(batch_sizes) == steps):
        raise ValueError(
            f"This PackedSequence has {steps:,} steps of data, but its batch_sizes are "
            f"{reprlib.repr(batch_sizes)}. They must be above 0, never rise, and add up to that. "
            "Build it with pack_padded_sequence or pack_sequence."
        )
    rows = np.arange(batch_sizes[0], dtype=np.int64)
    sizes = np.array(batch_sizes, np.int64)
    return StepOrder(rows, sizes, _starts(sizes), 1, shape, steps)


def _starts(batch_sizes: Array) -> Array:
    starts: Array = batch_sizes.cumsum() - batch_sizes
    return starts
