"""Give each rank a batch at each step, of about the same cost."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches
from seqbatch._plan.planner import Planner


@dataclass(frozen=True)
class Epoch:
    """All ranks' work: at step `s`, rank `r` takes batch `table[s, r]`."""

    batches: Batches
    table: Array
    widths: Array | None = None  # of each batch, where they are planned

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def digest(self) -> int:
        digest = 0
        for part in (self.batches.indices, self.batches.edges, self.table):
            digest = zlib.crc32(np.ascontiguousarray(part, "<i4").data, digest)
        return digest

    def samples_before(self, step: int) -> Array:
        chosen = np.zeros(len(self.batches), bool)
        chosen[self.table[:step]] = True
        samples: Array = self.batches.indices[np.repeat(chosen, self.batches.sizes)]
        return samples


def deal(planner: Planner, batches: Batches, rng: Generator) -> Epoch:
    if not planner.options.shuffle:
        return Epoch(batches, np.arange(len(batches)).reshape(-1, planner.world_size))
    order = rng.permutation(len(batches))
    if planner.world_size == 1:
        return Epoch(batches, order.reshape(-1, 1))
    # A step lasts as long as its costliest batch, so batches of like cost go together.
    order = order[np.argsort(planner.cost.of_batches(batches)[order], kind="stable")]
    table = rng.permuted(order.reshape(-1, planner.world_size), axis=1)
    return Epoch(batches, table[rng.permutation(len(table))])
