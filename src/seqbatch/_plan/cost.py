"""What a batch costs, and what `batch_size` and `max_tokens` allow each sample."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, first_few
from seqbatch._plan.batches import Batches
from seqbatch._plan.lengths import MAX_LENGTH, MAX_SAMPLES, as_lengths, public_lengths
from seqbatch._plan.options import PlanOptions

_log = logging.getLogger("seqbatch")

_BLOCK = 1 << 16  # bounds the float64 temporaries
_PROBES = 10_000  # pairs on which the cost of a longer column is tried


@dataclass(frozen=True)
class Cost:
    """`max_tokens` caps it, and ranks are balanced by it."""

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
        options = self.options
        # Past the size of an epoch, a cap makes no difference.
        most = max(len(self.table), options.epoch_size or 0, options.min_batch_size)
        most = min(options.batch_size or most, most)
        return most if options.max_tokens is None else sample_caps(self.table, options, most)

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


def column_budgets(options: PlanOptions, columns: int) -> list[tuple[int, float]]:
    """The (column, max_tokens) pairs that apply."""
    budgets = options.max_tokens or (None,)
    if len(budgets) not in (1, columns):
        raise ValueError(
            f"max_tokens has {len(budgets)} entries, but lengths has {counted(columns, 'column')}. "
            "Pass one number, or one for each column (None for no cap)."
        )
    budgets = budgets * columns if len(budgets) == 1 else budgets
    return [(column, budget) for column, budget in enumerate(budgets) if budget is not None]


def eligible_samples(
    lengths: Array, options: PlanOptions, wanted: Array | None = None, noun: str = "length"
) -> Array | None:
    """Apply `oversize` to the `wanted` samples. Returns a mask of those left, or None for all."""
    over = np.zeros(len(lengths), bool)
    first = ""
    for column, budget in column_budgets(options, lengths.shape[1]):
        here = lengths[:, column] > np.float64(budget)
        if wanted is not None:
            here &= wanted
        if here.any() and not first:
            index = int(here.argmax())
            where = f" in column {column}" if lengths.shape[1] > 1 else ""
            first = f"sample {index} has {noun} {lengths[index, column]}{where}, over "
            first += f"max_tokens={budget}"
        over |= here
    if not first:
        return wanted
    indices = np.flatnonzero(over)
    if len(indices) > 1:
        first += f" ({len(indices):,} samples are over: {first_few(indices)})"
    apply_oversize(first, options)
    if options.oversize == "alone":
        return wanted
    return ~over if wanted is None else wanted & ~over


def apply_oversize(cause: str, options: PlanOptions) -> None:
    """Refuse samples over the cap, or log what the user chose to have done with them."""
    if options.oversize == "error":
        raise ValueError(
            f'{cause}. Raise max_tokens, or pass oversize="alone" to give each such sample a batch '
            'of its own or oversize="skip" to leave them out.'
        )
    if options.oversize == "alone":
        _log.info("%s. Each such sample gets a batch of its own, which is over the cap.", cause)
    else:
        _log.info("%s. Such samples are skipped in every epoch.", cause)


def sample_caps(lengths: Array, options: PlanOptions, most: int) -> Array:
    """For each sample, the size of the largest batch that it may be in, from 1 to `most`."""
    most = min(most, MAX_SAMPLES)
    caps = np.full(len(lengths), most, np.int32)
    for column, budget in column_budgets(options, lengths.shape[1]):
        for start in range(0, len(lengths), _BLOCK):
            block = slice(start, start + _BLOCK)
            fits = _fits(lengths[block, column], budget, most)
            caps[block] = np.clip(fits, 1, caps[block])
    return caps


def _fits(lengths: Array, budget: float, most: int) -> Array:
    if lengths.dtype.kind != "f":
        exact = min(math.floor(budget), MAX_LENGTH * 512) // np.maximum(lengths, 1).astype(np.int64)
        return np.where(lengths == 0, most, exact)
    with np.errstate(divide="ignore", over="ignore"):
        fits: Array = np.minimum(np.floor(budget / lengths), most)
    # The promise is about the product, which can round the other way from the quotient.
    fits[(fits + 1) * lengths <= budget] += 1
    fits[fits * lengths > budget] -= 1
    return fits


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
