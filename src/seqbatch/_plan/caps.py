"""What `batch_size` and `max_tokens` allow each sample."""

import math

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, first_few, warn
from seqbatch._plan.lengths import MAX_LENGTH, MAX_SAMPLES
from seqbatch._plan.options import PlanOptions

_BLOCK = 1 << 16  # bounds the float64 temporaries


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
    if options.oversize == "error":
        raise ValueError(
            f'{cause}. Raise max_tokens, or pass oversize="alone" to give each such sample a batch '
            'of its own or oversize="skip" to leave them out.'
        )
    if options.oversize == "alone":
        warn(f"{cause}. Each such sample gets a batch of its own, which is over the cap.")
    else:
        warn(f"{cause}. Such samples are skipped in every epoch.")


def largest_batch(samples: int, options: PlanOptions) -> int:
    """Past the size of an epoch, a cap makes no difference."""
    most = max(samples, options.epoch_size or 0, options.min_batch_size)
    return min(options.batch_size or most, most)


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
