"""What a batch costs, which `max_tokens` caps and by which ranks are balanced."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches
from seqbatch._plan.caps import column_budgets, largest_batch, sample_caps
from seqbatch._plan.lengths import MAX_LENGTH, as_lengths, public_lengths
from seqbatch._plan.options import PlanOptions

_PROBES = 10_000  # pairs on which the cost of a longer column is tried


@dataclass(frozen=True)
class Cost:
    table: Array  # (N, k): each sample's own cost
    options: PlanOptions
    is_sum: bool = False  # a bin costs its sum, and a padded batch count × longest

    def of_batches(self, batches: Batches) -> Array:
        return batches.real_sizes(self.table) if self.is_sum else batches.padded_sizes(self.table)

    def of_samples(self, indices: Array) -> Array:
        costs: Array = self.table[indices].sum(axis=1, dtype=float)
        return costs

    @cached_property
    def caps(self) -> Array | int:
        """The size of the largest padded batch that each sample, or every one, may be in."""
        most = largest_batch(len(self.table), self.options)
        if self.options.max_tokens is None:
            return most
        return sample_caps(self.table, self.options, most)

    @cached_property
    def keys(self) -> Array:
        """(N,): a sample fits in any batch where one with a greater key does."""
        if len(set(self.options.max_tokens or ())) > 1:
            return -np.asarray(self.caps)
        return self.table[:, 0] if self.table.shape[1] == 1 else np.asarray(self.table.max(axis=1))

    @cached_property
    def budget(self) -> float:
        """The most that a bin may sum to."""
        budget = column_budgets(self.options, 1)[0][1]
        if self.table.dtype.kind != "f":
            return math.floor(budget)
        # The sum must fit in whatever order it is taken.
        return budget * (1 - 1e-10) if (self.table % 2**-10).any() else budget


def require_cost_function(cost: Any, options: PlanOptions) -> None:
    if not callable(cost):
        raise TypeError(
            "cost must be a function of an array of lengths, like lambda n: n + n**2 / 1024, but "
            f"is a {type(cost).__name__}."
        )
    if len(options.max_tokens or ()) > 1:
        raise ValueError("With cost, a sample has one cost, so max_tokens must be one number.")


def users_costs(cost: Any, lengths: Array, options: PlanOptions) -> Array:
    """Each sample's cost, (N, 1). The user's function is not kept, as a sampler must pickle."""
    require_cost_function(cost, options)
    costs = _call(cost, lengths)
    if lengths.shape[1] == 1:
        order = np.argsort(lengths[:, 0], kind="stable")
        _refuse_a_fall(lengths[order[:-1]], costs[order[:-1]], lengths[order[1:]], costs[order[1:]])
    else:
        some = lengths[:: 1 + len(lengths) // _PROBES]
        for column in range(lengths.shape[1]):
            # Only lengths that occur are tried, as the function may look them up in a table.
            seen = np.unique(lengths[:, column])
            longer = some.copy()
            longer[:, column] = seen.take(np.searchsorted(seen, some[:, column]) + 1, mode="clip")
            _refuse_a_fall(some, _call(cost, some), longer, _call(cost, longer))
    return as_lengths(costs)


def _call(cost: Any, lengths: Array) -> Array:
    given = public_lengths(lengths).copy()
    costs = np.asarray(cost(given))
    if costs.shape != (len(lengths),) or costs.dtype.kind not in "iuf":
        raise ValueError(
            f"cost must give one number for each sample, of shape ({len(lengths)},), but for "
            f"lengths of shape {given.shape} it gave {costs.dtype} of shape {costs.shape}."
        )
    fine = (costs >= 0) & (costs <= np.float64(MAX_LENGTH))
    if not fine.all():
        raise ValueError(
            "cost must be finite, not negative and at most 2**53, but it is "
            f"{costs[fine.argmin()]} for length {lengths[fine.argmin()].squeeze().tolist()}."
        )
    return costs


def _refuse_a_fall(lengths: Array, costs: Array, longer: Array, longer_costs: Array) -> None:
    if (falls := longer_costs < costs).any():
        at = falls.argmax()
        raise ValueError(
            f"cost must never fall as a length grows, but it is {costs[at]} for "
            f"{lengths[at].squeeze().tolist()} and {longer_costs[at]} for "
            f"{longer[at].squeeze().tolist()}."
        )
