"""Cut batches again within the caps: into fewer, into more, or into more even ones."""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches, greedy_edges
from seqbatch._plan.bins import fill
from seqbatch._plan.cost import Cost
from seqbatch._plan.planner import Planner

_WORTH_IT = 0.02  # the share of the epoch that ranks must spend waiting in its costliest step
_FEWEST_STEPS = 20  # that step's samples get sorted, so it must be a small part of the epoch


def fewest_batches(planner: Planner, indices: Array, groups: Array | None = None) -> Batches:
    """Of these draws, costliest first, and never across two buckets or `groups`."""
    cost = planner.cost
    buckets = planner.minimum.bucket_of(indices)
    parts = [buckets] if groups is None else [groups, buckets]
    parts = [part for part in parts if part.any()]
    order = np.lexsort([cost.keys[indices], *parts])[::-1]
    changes = [np.flatnonzero(np.diff(part[order])) + 1 for part in parts]
    indices = indices[order]
    bucket_edges = np.unique(np.concatenate([[0, len(order)], *changes]))
    del order
    if not cost.is_sum:
        caps = np.broadcast_to(np.asarray(cost.caps, np.int32), len(cost.table))[indices]
        return Batches(indices, greedy_edges(bucket_edges, caps))
    edges = [np.zeros(1, np.int64)]
    for start, stop in pairwise(bucket_edges):
        rising = indices[start:stop][::-1]
        ranks, inner = fill(cost.table[rising, 0], cost.budget, np.zeros(0, np.int64), 0)
        indices[start:stop] = rising[ranks]
        edges.append(start + inner[1:])
    return Batches(indices, np.concatenate(edges))


def split_to(planner: Planner, batches: Batches, count: int, rng: Generator) -> Batches:
    """Split the costliest batches until there are `count`, or else repeat samples."""
    draws = len(batches.indices)
    if count > draws:
        repeats = np.resize(rng.permutation(batches.indices), count - draws)
        return Batches(np.concatenate([batches.indices, repeats]), np.arange(count + 1))
    while len(batches) < count:
        divisible = np.flatnonzero(batches.sizes > 1)
        costs = planner.cost.of_batches(batches)[divisible]
        costliest = divisible[np.argsort(-costs, kind="stable")]
        costliest = planner.minimum.may_split(batches, costliest)
        assert len(costliest)
        batches = _split(batches, costliest[: count - len(batches)], planner.cost)
    return batches


def _split(batches: Batches, which: Array, cost: Cost) -> Batches:
    """Part each of these batches into its longer and shorter samples, at about equal cost."""
    indices = batches.indices.copy()
    middles = []
    for start, stop in zip(batches.edges[which], batches.edges[which + 1], strict=True):
        sizes = cost.of_samples(indices[start:stop])
        order = np.argsort(-sizes, kind="stable")
        indices[start:stop] = indices[start:stop][order]
        sizes = sizes[order]
        counts = np.arange(1, stop - start)
        costs = np.maximum(counts * sizes[0], counts[::-1] * sizes[1:])
        middles.append(start + counts[costs.argmin()])
    return Batches(indices, np.sort(np.concatenate([batches.edges, middles])))


def even_out(planner: Planner, batches: Batches) -> Batches | None:
    """Cut the costliest step's batches again, so that the worst of them costs least.

    A few very long samples would otherwise keep the other ranks idle. The result may have fewer
    batches than before. It is None where that is not worth doing.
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
