"""A plan's random streams. Each depends on the seed and its own key, and on no other's draws.

The keys decide every released batch, so they never change.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator


@dataclass(frozen=True)
class RandomStreams:
    seed: int

    def first_shift(self) -> Generator:
        """Where the buckets' cuts start to move from."""
        return self._stream()

    def dues(self) -> Generator:
        """The order in which weighted samples take their turns."""
        return self._stream(0, 0, 0)

    def order(self, epoch: int) -> Generator:
        """An epoch's order of steps, and its batches' ranks."""
        return self._stream(epoch)

    def attempt(self, epoch: int, number: int) -> Generator:
        """One draw of an epoch's batches."""
        return self._stream(epoch, number)

    def apart_in_bounds(self, epoch: int) -> Generator:
        """Keeping sets apart, once the draws have been put into the bounding batches."""
        return self._stream(epoch, 0, 1)

    def repeats_in_rest(self, epoch: int) -> Generator:
        """The samples that come again, to fill the rest of a resumed epoch."""
        return self._stream(epoch, 0, 2)

    def apart_at_last(self, epoch: int) -> Generator:
        """Keeping sets apart in an epoch's final batches."""
        return self._stream(epoch, 0, 3)

    def _stream(self, *key: int) -> Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))
