"""What each bucket size would give, from its plans. No torch."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array, require_int
from seqbatch._plan.buckets.batcher import BucketBatcher
from seqbatch._plan.caps import eligible_samples
from seqbatch._plan.cost import users_costs
from seqbatch._plan.drawn import DrawnSchedule
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planner import Planner, make_planner
from seqbatch._plan.planning import CostFunction
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.schedule import plan_of

_AVERAGED_SAMPLES = 500_000  # the figures swing from epoch to epoch, so several are averaged
_MOST_ROWS = 12


@dataclass(frozen=True)
class Candidate:
    bucket_size: int
    plans: list[BatchPlan]  # of the first few epochs
    padding: float
    repeat_rate: float


class BucketSizes:
    """The candidates by rising bucket size, made one at a time. The last is plain shuffling."""

    def __init__(
        self,
        lengths: Array,
        options: PlanOptions,
        bucket_sizes: Iterable[Any] | None,
        cost: CostFunction = None,
    ) -> None:
        batcher = _planner(lengths, options, cost).batcher
        assert isinstance(batcher, BucketBatcher)
        self._lengths = lengths
        self._options = options
        self._cost = cost
        self.default = int(batcher.bucket_size)
        total = len(lengths)
        if bucket_sizes is None:
            full_sort = (
                total // batcher.fewest_batches if options.max_tokens else options.batch_size
            )
            sizes = _bucket_sizes(min(full_sort or 1, self.default), self.default, total)
        elif isinstance(bucket_sizes, str) or not isinstance(bucket_sizes, Iterable):
            raise TypeError(
                f"bucket_sizes must be a list, like [64, 512], but is {bucket_sizes!r}."
            )
        else:
            sizes = {min(require_int("each of bucket_sizes", size), total) for size in bucket_sizes}
        self._sizes = sorted(sizes | {total})

    def __len__(self) -> int:
        return len(self._sizes)

    def __iter__(self) -> Iterator[Candidate]:
        return map(self._candidate, self._sizes)

    def _candidate(self, size: int) -> Candidate:
        options = replace(self._options, bucket_size=size)
        schedule = DrawnSchedule(_planner(self._lengths, options, self._cost), 1)
        epochs = min(max(_AVERAGED_SAMPLES // len(self._lengths), 2), 12)
        plans = [plan_of(schedule, epoch, 0) for epoch in range(epochs)]
        repeat_rate = fmean(plans[0].repeat_rate(other) for other in plans[1:])
        return Candidate(size, plans, fmean(plan.padding for plan in plans), repeat_rate)


def check_oversize(lengths: Array, options: PlanOptions, cost: CostFunction = None) -> None:
    """Refuse such samples, or warn of them. `BucketSizes` does not warn again for each size."""
    if cost is None:
        eligible = eligible_samples(lengths, options)
    else:
        eligible = eligible_samples(users_costs(cost, lengths, options), options, noun="cost")
    if eligible is not None and not eligible.any():
        raise ValueError("Every sample is over max_tokens, so none is left. Raise max_tokens.")


def _planner(lengths: Array, options: PlanOptions, cost: CostFunction) -> Planner:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return make_planner(lengths, options, cost=cost)


def _bucket_sizes(full_sort: int, default: int, total: int) -> set[int]:
    """Sizes about twice as large each, through the default.

    >>> sorted(_bucket_sizes(32, 167, 1000))
    [32, 73, 167, 303, 551, 1000]
    """
    doublings = np.log2([default / full_sort, total / default])
    if np.rint(doublings).sum() >= _MOST_ROWS:
        doublings *= (_MOST_ROWS - 1) / doublings.sum()
    below = max(round(doublings[0]), 1)
    above = min(max(round(doublings[1]), 1), _MOST_ROWS - 1 - below)
    sizes = [*np.geomspace(full_sort, default, below + 1), *np.geomspace(default, total, above + 1)]
    return {round(size) for size in sizes}
