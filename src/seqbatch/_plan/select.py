"""Which samples an epoch draws.

`Counts` say how often each sample is drawn, or has been. A mask stands for counts of 0 and 1.
"""

from typing import Any

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array

Counts = Array | None  # None: each sample once
# The golden ratio of a turn, in units of 2**-32, gives nearby epochs offsets that are far apart.
GOLDEN_TURN = 0x9E3779B9


class Selection:
    """Each eligible sample once, in every epoch."""

    identity: dict[str, Any] | None = None  # of the weights, where there are any
    has_copies = False

    def __init__(self, samples: int, eligible: Array | None) -> None:
        self.samples = samples
        self.eligible = eligible
        self.size = self.total(eligible)  # the draws in an epoch

    def total(self, counts: Counts) -> int:
        return self.samples if counts is None else int(counts.sum())

    def indices(self, counts: Counts) -> Array:
        everything = np.arange(self.samples, dtype=np.int32)
        return everything if counts is None else np.repeat(everything, counts)

    def counts(self, epoch: int) -> Counts:
        return self.eligible

    def bounding(self) -> Counts:
        """Draws whose nth costliest, in each bucket, is at least as costly as any epoch's."""
        return self.eligible

    def fewest_in(self, buckets: Array) -> Array:
        """The draws that every epoch has in each bucket. `buckets` has each sample's."""
        return np.bincount(buckets, self.eligible).astype(np.int64)

    def left(self, epoch: int, done: Array) -> Array:
        left: Array = ~done if self.eligible is None else self.eligible & ~done
        return left

    def tally(self, before: Array | None, indices: Array) -> Array:
        """What is done, once `indices` are too."""
        done = np.zeros(self.samples, bool) if before is None else before.copy()
        done[indices] = True
        return done

    def without(self, counts: Counts, dropped: int, rng: Generator) -> Array:
        """Leave out that many random draws."""
        kept = np.ones(self.samples, bool) if counts is None else counts.copy()
        chosen = self.indices(kept)[rng.choice(self.total(counts), dropped, replace=False)]
        samples, times = np.unique(chosen, return_counts=True)
        kept[samples] = kept[samples] - times
        return kept
