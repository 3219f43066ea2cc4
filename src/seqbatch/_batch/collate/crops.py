"""Where `keep="random"` cuts each sample of a batch, so that its fields stay aligned."""

from collections.abc import Collection

import numpy as np
import torch

from seqbatch._base.arguments import Array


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
