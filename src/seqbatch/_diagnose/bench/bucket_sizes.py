"""Which bucket sizes to compare, and what each would give, from its plans. No torch."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from seqbatch._base.arguments import require_int
from seqbatch._diagnose.bench.result import Row
from seqbatch._plan.buckets.batcher import BucketBatcher
from seqbatch._plan.drawn.schedule import DrawnSchedule
from seqbatch._plan.planner import Planner
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.schedule import plan_of

_AVERAGED_SAMPLES = 500_000  # the figures swing from epoch to epoch, so several are averaged
_MOST_ROWS = 12


def choose_sizes(planner: Planner, given: Iterable[Any] | None) -> tuple[list[int], int]:
    """The bucket sizes in rising order, up to plain shuffling, and the sampler's default."""
    if not planner.selection.size:
        raise ValueError("Every sample is over max_tokens, so none is left. Raise max_tokens.")
    options = planner.options
    batcher = _with_bucket_size(planner, None).batcher  # of a copy, so that its memory is freed
    assert isinstance(batcher, BucketBatcher)
    default = int(batcher.bucket_size)
    total = len(planner.lengths)
    if given is None:
        full_sort = total // batcher.fewest_batches if options.max_tokens else options.batch_size
        sizes = _doubling_sizes(min(full_sort or 1, default), default, total)
    elif isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"bucket_sizes must be a list, like [64, 512], but is {given!r}.")
    else:
        sizes = {min(require_int("each of bucket_sizes", size), total) for size in given}
    return sorted(sizes | {total}), default


def plan_row(planner: Planner, size: int) -> tuple[Row, list[BatchPlan]]:
    """One bucket size's row, as yet untimed, and the plans of its first few epochs."""
    schedule = DrawnSchedule(_with_bucket_size(planner, size), 1)
    epochs = min(max(_AVERAGED_SAMPLES // len(planner.lengths), 2), 12)
    plans = [plan_of(schedule, epoch, 0) for epoch in range(epochs)]
    padding = fmean(plan.padding for plan in plans)
    repeat_rate = fmean(plans[0].repeat_rate(other) for other in plans[1:])
    return Row(size, len(plans[0]), padding, repeat_rate), plans


def _with_bucket_size(planner: Planner, size: int | None) -> Planner:
    """A new planner would call the user's `cost`, and report samples over the cap, once more."""
    options = replace(planner.options, bucket_size=size)
    return replace(planner, options=options, cost=replace(planner.cost, options=options))


def _doubling_sizes(full_sort: int, default: int, total: int) -> set[int]:
    """Sizes about twice as large each, through the default.

    >>> sorted(_doubling_sizes(32, 167, 1000))
    [32, 73, 167, 303, 551, 1000]
    """
    doublings = np.log2([default / full_sort, total / default])
    if np.rint(doublings).sum() >= _MOST_ROWS:
        doublings *= (_MOST_ROWS - 1) / doublings.sum()
    below = max(round(doublings[0]), 1)
    above = min(max(round(doublings[1]), 1), _MOST_ROWS - 1 - below)
    sizes = [*np.geomspace(full_sort, default, below + 1), *np.geomspace(default, total, above + 1)]
    return {round(size) for size in sizes}
