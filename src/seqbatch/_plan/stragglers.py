"""Even out an epoch's costliest step, where a few very long samples keep the other ranks idle."""

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches, greedy_edges
from seqbatch._plan.planner import Planner

_WORTH_IT = 0.02  # the share of the epoch that ranks must spend waiting in that step
_FEWEST_STEPS = 20  # that step's samples get sorted, so it must be a small part of the epoch


def even_out(planner: Planner, batches: Batches) -> Batches | None:
    """Cut the costliest step's batches again, so that the worst of them costs least.

    The result may have fewer batches than before. It is None where that is not worth doing.
    """
    options = planner.options
    world_size = planner.world_size
    # max_tokens evens out costs by itself, and the others allow no new cuts.
    is_fixed = options.max_tokens or options.boundaries or options.drop_last or not options.shuffle
    if is_fixed or world_size == 1 or len(batches) < _FEWEST_STEPS * world_size:
        return None
    costs = planner.cost.of_batches(batches)
    batch_size = options.batch_size or 1
    order = np.argsort(costs, kind="stable")
    worst = costs[order[-world_size:]]
    waiting = (worst[-1] - worst).sum()
    if waiting <= _WORTH_IT * costs.sum():
        return None
    rest = batches.take(order[:-world_size])
    pool = batches.take(order[-world_size:]).indices
    sizes = planner.cost.of_samples(pool)
    pool = pool[np.argsort(-sizes, kind="stable")]
    sizes = np.sort(sizes)[::-1]

    def cut(limit: float) -> Array:
        caps = np.clip(limit // np.maximum(sizes, limit / 2**40), 1, min(batch_size, len(pool)))
        return greedy_edges(np.array([0, len(pool)]), caps.astype(np.int32))

    low = 0.0
    high = float(sizes[0] * (len(pool) + 1))
    for _ in range(24):
        middle = (low + high) / 2
        if len(cut(middle)) - 1 <= world_size:
            high = middle
        else:
            low = middle
    return rest.joined(Batches(pool, cut(high)))
