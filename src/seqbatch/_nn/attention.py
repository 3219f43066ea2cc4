"""Self-attention within each of many sequences that lie end to end, with little padding.

The sequences are sorted by length, and cut into a few groups. Each group is padded to its own
longest, and is one call of `scaled_dot_product_attention`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from seqbatch._base.arguments import Array

# What one more call costs, in (pairs of steps × features). benchmarks/encoders.py tries others.
CALL_COST = 400_000


@dataclass(frozen=True)
class Group:
    count: int
    longest: int
    mask: Tensor | None  # (count, 1, 1, longest), True on real steps; None if all are


@dataclass(frozen=True)
class Groups:
    """Made once for a batch. The padded groups lie end to end too."""

    groups: list[Group]
    sources: Tensor  # for each place in the groups, the step that it takes
    places: Tensor  # for each step, its place in the groups


def group_by_length(lengths: Array, features: int, device: torch.device | None = None) -> Groups:
    """For sequences of these lengths, not all 0, whose steps have that many features."""
    starts = lengths.cumsum() - lengths
    rows = lengths.argsort(kind="stable")
    rows = rows[lengths[rows] > 0]
    groups = []
    sources = []
    are_real = []
    for some in np.split(rows, best_cuts(lengths[rows], CALL_COST / features)):
        own = lengths[some, None]
        steps = np.arange(own.max())
        is_real = steps < own
        mask = None if is_real.all() else torch.from_numpy(is_real[:, None, None]).to(device)
        groups.append(Group(len(some), len(steps), mask))
        # A row is padded with its own last step, so that a NaN cannot reach another row.
        sources.append((starts[some, None] + np.minimum(steps, own - 1)).ravel())
        are_real.append(is_real.ravel())
    all_sources = np.concatenate(sources)
    real_places = np.flatnonzero(np.concatenate(are_real))
    places = np.empty_like(real_places)
    places[all_sources[real_places]] = real_places
    return Groups(
        groups, torch.from_numpy(all_sources).to(device), torch.from_numpy(places).to(device)
    )


def best_cuts(lengths: Array, call_cost: float) -> list[int]:
    """Where to cut rising `lengths`, for the least sum of `call_cost` + count × longest².

    By dynamic programming on the distinct lengths.

    >>> best_cuts(np.array([2, 3, 3, 40, 41]), call_cost=100)
    [3]
    """
    distinct, counts = np.unique(lengths, return_counts=True)
    edges = np.concatenate([[0], counts.cumsum()])
    least = np.zeros(len(edges))  # the cost of the rows before each edge
    earlier = np.zeros(len(edges), np.int64)  # and the edge at which their last group starts
    for end, longest in enumerate(distinct.tolist(), 1):
        costs = least[:end] + call_cost + (edges[end] - edges[:end]) * float(longest) ** 2
        earlier[end] = costs.argmin()
        least[end] = costs[earlier[end]]
    cuts = []
    edge = earlier[-1]
    while edge:
        cuts.append(int(edges[edge]))
        edge = earlier[edge]
    return cuts[::-1]


def pad_groups(steps: Tensor, groups: Groups) -> list[Tensor]:
    """From (steps, ...) to each group's (count, longest, ...)."""
    sizes = [group.count * group.longest for group in groups.groups]
    padded = steps.index_select(0, groups.sources)
    parts = padded.split(sizes) if len(sizes) > 1 else [padded]
    return [
        part.unflatten(0, (group.count, group.longest))
        for group, part in zip(groups.groups, parts, strict=True)
    ]


def join_groups(padded: list[Tensor], groups: Groups) -> Tensor:
    """The inverse of `pad_groups`."""
    parts = [part.flatten(0, 1) for part in padded]
    joined = torch.cat(parts) if len(parts) > 1 else parts[0]
    return joined.index_select(0, groups.places)


def attend_by_groups(
    projected: Tensor, groups: Groups, *, dropout: float = 0.0, causal: bool = False
) -> Tensor:
    """From each step's query, key and value, (steps, 3, heads, size), to (steps, heads × size)."""
    results = []
    for group, rows in zip(groups.groups, pad_groups(projected, groups), strict=True):
        query, key, value = (one.transpose(1, 2) for one in rows.unbind(2))
        mask = None if causal else group.mask  # the padding comes after every real step
        attended = functional.scaled_dot_product_attention(
            query, key, value, mask, dropout, is_causal=causal
        )
        results.append(attended.transpose(1, 2).flatten(2))
    return join_groups(results, groups)
