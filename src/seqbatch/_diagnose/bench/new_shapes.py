"""Find out whether a shape's first step is slow, as under `torch.compile` or cuDNN's search."""

from collections.abc import Sequence
from statistics import median

import numpy as np

from seqbatch._base.arguments import Array

# Ratios of a shape's first step to its second.
_SLOWER = 1.03  # oneDNN's set-up for a shape costs an LSTM about 1.1
_MUCH_SLOWER = 2.0  # from here on, the result has a note
_LEAST_DELAY = 1e-3  # seconds
_LEAST_TRIED = 3
_DECIDING = 8  # only the first shapes count, as torch.compile stops recompiling after eight


class NewShapes:
    """A batch of a new shape is run twice, for as long as most such first steps are slower."""

    def __init__(self) -> None:
        self._seen: set[bytes] = set()
        self._were_slower: list[bool] = []
        self._delays: list[float] = []  # of each first step, or 0 where it was not much slower
        self._batches = 0

    def to_repeat(self, shapes: Array) -> Array:
        """Of the batches that are about to run, a mask of those to run twice."""
        is_new = np.zeros(len(shapes), bool)
        if len(self._delays) < _LEAST_TRIED or self.are_slower:
            for place, shape in enumerate(shapes):
                is_new[place] = shape.tobytes() not in self._seen
                self.see(shape)
        self._batches += len(shapes)
        return is_new

    def see(self, shape: Array) -> None:
        self._seen.add(shape.tobytes())

    def record(self, first: Array, second: Array) -> None:
        """The seconds of each repeated batch's two steps."""
        is_slow = first > np.maximum(_MUCH_SLOWER * second, second + _LEAST_DELAY)
        self._were_slower += (first > _SLOWER * second).tolist()
        self._delays += np.where(is_slow, first - second, 0).tolist()

    @property
    def any_was_slower(self) -> bool:
        return any(self._were_slower)

    @property
    def are_slower(self) -> bool:
        return _mostly(self._were_slower)

    @property
    def delay_per_batch(self) -> float:
        """The seconds lost so far, spread over all batches."""
        return sum(self._delays) / max(self._batches, 1)

    @property
    def typical_delay(self) -> float | None:
        """In seconds, if first steps are much slower."""
        if len(self._delays) < _LEAST_TRIED or not _mostly(self._delays[:_DECIDING]):
            return None
        return median(delay for delay in self._delays if delay)


def _mostly(values: Sequence[float]) -> bool:
    return bool(2 * np.count_nonzero(values) > len(values))
