"""The width that each batch of fixed shapes is collated to, and giving a step's batches one.

A collator sees only a batch's samples. It takes the narrowest width that is listed for their count
and holds them. So where shapes share a count, a step has one width only if each of its batches has
a sample that needs that width.
"""

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches
from seqbatch._plan.shapes import Shapes


def collated_widths(shapes: Shapes, batches: Batches, lengths: Array) -> Array:
    """A count that is not listed gets the widest. `lengths` is (N,)."""
    sizes = batches.sizes
    widths = np.full(len(batches), shapes[-1][1] if shapes else 0)
    if len(batches):
        longest = np.maximum.reduceat(lengths[batches.indices], batches.edges[:-1])
        for count, width in reversed(shapes):
            widths[(sizes == count) & (longest <= np.int64(width))] = width
    return widths


def keep_one_for_each_rank(is_kept: Array, ends: Array, world_size: int, rng: Generator) -> None:
    """Where `is_kept` leaves a width fewer samples than ranks, drop the commonest width's instead.

    `ends` says where in that mask each width's samples end.
    """
    of_each_width = np.split(is_kept, ends)[:-1]
    commonest = max(of_each_width, key=np.count_nonzero, default=is_kept)
    for own in of_each_width:
        missing = world_size - np.count_nonzero(own)
        can_spare = np.count_nonzero(commonest) - missing >= world_size
        if 0 < missing < world_size <= len(own) and can_spare:
            own[rng.choice(np.flatnonzero(~own), missing, replace=False)] = True
            commonest[rng.choice(np.flatnonzero(commonest), missing, replace=False)] = False


def match_widths(steps: Array, widths: Array, lengths: Array, rng: Generator) -> None:
    """Swap samples within `steps`, of shape (steps, ranks, count), until each has one width.

    `widths` are those listed for that count, rising. A width that has fewer samples than there are
    ranks may still leave one step uneven.
    """
    needs = np.searchsorted(widths, lengths[steps]).astype(np.uint8)

    def swap(these: Array, those: Array) -> None:
        count = min(len(these), len(those))
        these = rng.choice(these, count, replace=False)
        those = rng.choice(those, count, replace=False)
        for values in (steps.reshape(-1), needs.reshape(-1)):
            values[these], values[those] = values[those], values[these]

    for width in range(len(widths) - 1, 0, -1):
        of_steps = needs.max(axis=(1, 2))
        own = np.flatnonzero(of_steps == width)
        if (needs[own].max(axis=2) == width).all():
            continue
        # Each step of this width takes a sample for every rank, so there may be too many steps.
        most = np.count_nonzero(needs == width) // steps.shape[1]
        is_open = of_steps >= width
        is_open[own[most:]] = False
        are_open = is_open[:, None, None]
        swap(
            np.flatnonzero(~are_open & (needs == width)), np.flatnonzero(are_open & (needs < width))
        )
        of_batches = needs.max(axis=2)
        is_spare = needs == width
        step, rank = np.nonzero(of_batches == width)
        is_spare[step, rank, needs[step, rank].argmax(axis=1)] = False
        lacking = np.flatnonzero((of_batches < width) & (of_batches.max(axis=1) == width)[:, None])
        swap(lacking * steps.shape[2], np.flatnonzero(is_spare))
