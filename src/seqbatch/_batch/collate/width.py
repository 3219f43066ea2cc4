"""What keeps a batch's padded fields aligned: one width, and one place for random crops."""

import reprlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.messages import first_few

Shapes = list[tuple[int, int]]


def read_shapes(shapes: Any, multiple_of: Any) -> Shapes | None:
    if shapes is None:
        return None
    try:
        pairs = [(count, width) for count, width in shapes]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise TypeError(
            f"shapes must list (count, width) pairs, but is {reprlib.repr(shapes)}. Give the "
            "number to the sampler, and pass shapes=sampler.shapes here."
        )
    if multiple_of is not None:
        raise ValueError(
            "shapes and multiple_of both set the width. Leave out multiple_of, or give it to the "
            "rule of a field that is to have a width of its own."
        )
    return [
        (require_int("a shape's count", count), require_int("a shape's width", width, least=0))
        for count, width in pairs
    ]


class SharedWidth:
    """The narrowest width that is listed for this count of samples, and holds each field so far."""

    def __init__(self, shapes: Shapes, count: int) -> None:
        self._count = count
        self._listed = sorted(width for listed, width in shapes if listed == count)
        self._listed = self._listed or [max(width for _, width in shapes)]
        self.value = self._listed[0]
        self.uses = 0

    def fit(self, longest: int) -> int:
        if longest > self._listed[-1]:
            raise ValueError(
                f"a sample has length {longest:,}, but shapes allows a batch of {self._count:,} "
                f"only the widths {first_few(self._listed[::-1])}. Give the sampler the lengths of "
                "the longest field, with any added tokens, or give this field a width of its own "
                "with Pad(truncate=n, multiple_of=n)."
            )
        self.value = next(width for width in self._listed if width >= max(longest, self.value))
        self.uses += 1
        return self.value


class Crops:
    """The random draws of one batch. `sizes` has the `truncate` of each rule that crops."""

    def __init__(self, sizes: Collection[int] = ()) -> None:
        self._sizes = sizes
        self._draws: dict[int, Array] = {}  # from 0 to 1 for each sample, by the length axis

    def starts(self, lengths: Array, truncate: int, axis_number: int = 0) -> list[int]:
        """Where each sample's crop begins.

        A sample's fields of equal length begin together, so the start leaves room for the largest
        of `sizes` that fits that length.
        """
        if axis_number not in self._draws:
            draws = torch.rand(len(lengths), dtype=torch.float64, device="cpu")
            self._draws[axis_number] = draws.numpy()
        spare = np.maximum(lengths - truncate, 0)
        for size in self._sizes:
            spare = np.where(size <= lengths, np.minimum(spare, lengths - size), spare)
        starts: list[int] = (self._draws[axis_number] * (spare + 1)).astype(np.int64).tolist()
        return starts
