"""A batch's weight beside the usual batch, and who else is weighting the loss just now."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from torch import Tensor

FORMAT_VERSION = 1

# A count that was made on a device stays there, as reading it would wait for the device.
Number = float | Tensor
Weigher = Literal["with_loss_weights", "Trainer"]

# For the whole process, as `nn.DataParallel` runs the model in other threads.
weighers: list[Weigher] = []


@contextmanager
def weighted_by(weigher: Weigher) -> Iterator[None]:
    """Meanwhile, an `UnbiasedLoss` knows that a weight of its own would be a second one."""
    weighers.append(weigher)
    try:
        yield
    finally:
        weighers.remove(weigher)


class RunningMean:
    """The mean number of loss terms in the batches so far. A batch without any is left out."""

    def __init__(self) -> None:
        self._terms: Any = 0.0
        self._batches: Any = 0.0
        self.scale: Number = 1.0  # of the latest batch: its terms over the mean

    def add(self, terms: Number) -> Number:
        """Count one more batch, and give its scale. No branch depends on a count."""
        if isinstance(terms, Tensor) and isinstance(self._terms, Tensor):
            self._terms = self._terms.to(terms)
            self._batches = self._batches.to(terms)
        self._terms = self._terms + terms
        self._batches = self._batches + terms / _nonzero(terms)
        scale: Number = terms * self._batches / _nonzero(self._terms)
        self.scale = scale
        return scale

    def state(self) -> list[float]:
        """The format's version, the mean, and the number of batches."""
        batches = float(self._batches)
        return [FORMAT_VERSION, float(self._terms) / _nonzero(batches), batches]

    def load(self, state: list[float]) -> None:
        if state and round(state[0]) > FORMAT_VERSION:
            raise ValueError(
                f"The loss weights were saved in format {state[0]:.0f}, and this seqbatch reads up "
                f"to format {FORMAT_VERSION}. Upgrade seqbatch."
            )
        if len(state) != 3 or not all(0 <= number < float("inf") for number in state):
            raise ValueError(
                f"The saved running mean of the loss weights is damaged: {state!r:.80}. Delete "
                "that entry from the checkpoint, and the mean starts again."
            )
        _, mean, self._batches = state
        self._terms = mean * self._batches


def _nonzero(number: Any) -> Any:
    """The number, or 1 in place of 0."""
    return number + (number == 0)
