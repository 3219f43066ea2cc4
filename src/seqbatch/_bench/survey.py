"""What each bucket size would give, from its plans. No torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from seqbatch._arguments import whole
from seqbatch._plan.buckets import BucketBatcher
from seqbatch._plan.lengths import Array
from seqbatch._plan.options import Options
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.schedule import Schedule

_AVERAGED_SAMPLES = 500_000  # the figures swing from epoch to epoch, so several are averaged


@dataclass(frozen=True)
class Candidate:
    bucket_size: int
    is_default: bool
    plan: BatchPlan
    padding: float
    repeat_rate: float


def survey(
    lengths: Array, options: Options, bucket_sizes: Iterable[Any] | None
) -> tuple[int, Iterator[Candidate]]:
    """How many candidates there are, and each in turn. The last is always plain shuffling."""
    batcher = BucketBatcher(lengths, options)
    default, total = int(batcher.bucket_size), len(lengths)
    if bucket_sizes is None:
        sizes = _ladder(options, batcher.fewest_batches, default, total)
    elif isinstance(bucket_sizes, str) or not isinstance(bucket_sizes, Iterable):
        raise TypeError(f"bucket_sizes must be a list, like [64, 512], but is {bucket_sizes!r}.")
    else:
        sizes = {min(whole("each of bucket_sizes", size), total) for size in bucket_sizes}
    ordered = sorted(sizes | {total})
    return len(ordered), (_candidate(lengths, options, size, size == default) for size in ordered)


def _ladder(options: Options, batches: int, default: int, total: int) -> set[int]:
    """From a full sort upward in steps of four, with the default among them."""
    size = max(1, total // batches) if options.max_tokens else min(options.batch_size or 1, total)
    sizes = {size, default}
    while (size := size * 4) * 1.5 < total:
        if not default / 1.5 < size < default * 1.5:
            sizes.add(size)
    return sizes


def _candidate(lengths: Array, options: Options, size: int, is_default: bool) -> Candidate:
    options = replace(options, bucket_size=size)
    schedule = Schedule(BucketBatcher(lengths, options), options, 1)
    epochs = min(max(_AVERAGED_SAMPLES // len(lengths), 2), 12)
    plans = [schedule.plan(epoch, 0) for epoch in range(epochs)]
    repeat_rate = fmean(plans[0].repeat_rate(other) for other in plans[1:])
    return Candidate(size, is_default, plans[0], fmean(p.padding for p in plans), repeat_rate)
