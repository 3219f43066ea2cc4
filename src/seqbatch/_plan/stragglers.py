"""Even out an epoch's costliest step, where a few very long samples keep the other ranks idle."""

import numpy as np

from seqbatch._plan.batches import Batches, greedy_edges
from seqbatch._plan.lengths import Array

_WORTH_IT = 0.02  # the share of the epoch that ranks must spend waiting in that step
_FEWEST_STEPS = 20  # that step's samples get sorted, so it must be a small part of the epoch


def even_out(batches: Batches, lengths: Array, world_size: int, batch_size: int) -> Batches:
    """Cut the costliest `world_size` batches again, so that the worst of them costs least.

    The result may have fewer batches than before.
    """
    costs = batches.padded_sizes(lengths)
    order = np.argsort(costs, kind="stable")
    worst = costs[order[-world_size:]]
    waiting = (worst[-1] - worst).sum()
    if len(batches) < _FEWEST_STEPS * world_size or waiting <= _WORTH_IT * costs.sum():
        return batches
    rest, pool = batches.take(order[:-world_size]), batches.take(order[-world_size:]).indices
    sizes = lengths[pool].sum(axis=1, dtype=float)
    pool, sizes = pool[np.argsort(-sizes, kind="stable")], np.sort(sizes)[::-1]

    def cut(limit: float) -> Array:
        caps = np.clip(limit // np.maximum(sizes, limit / 2**40), 1, min(batch_size, len(pool)))
        return greedy_edges(np.array([0, len(pool)]), caps.astype(np.int32))

    low, high = 0.0, float(sizes[0] * (len(pool) + 1))
    for _ in range(24):
        middle = (low + high) / 2
        low, high = (low, middle) if len(cut(middle)) - 1 <= world_size else (middle, high)
    edges = np.concatenate([rest.edges, rest.edges[-1] + cut(high)[1:]])
    return Batches(np.concatenate([rest.indices, pool]), edges)
