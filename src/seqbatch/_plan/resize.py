"""Change the number of batches, within the caps."""

from itertools import pairwise

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches, greedy_edges
from seqbatch._plan.bins.fill import fill
from seqbatch._plan.cost import Cost
from seqbatch._plan.planner import Planner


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
