"""Plan an epoch without a sampler, and without torch."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from seqbatch._base.arguments import Array, optional_int, require_int
from seqbatch._plan.drawn.schedule import DrawnSchedule
from seqbatch._plan.fixed import FixedSchedule
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import options_among
from seqbatch._plan.planner import Planner, make_planner
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.schedule import HeaviestFirst, Schedule, plan_of
from seqbatch._plan.steps import StepSchedule

MaxTokens = float | Sequence[float | None] | None
CostFunction = Callable[[Array], Any] | None
Oversize = Literal["error", "alone", "skip"]


def plan_batches(
    lengths: Any,
    batch_size: int | None = None,
    *,
    epoch: int = 0,
    max_tokens: MaxTokens = None,
    bucket_size: int | None = None,
    num_buckets: int | None = None,
    boundaries: Sequence[float] | None = None,
    shuffle: bool = True,
    seed: int = 0,
    drop_last: bool = False,
    oversize: Oversize = "error",
    sort_within_batch: bool = False,
    weights: Any = None,
    epoch_size: int | None = None,
    keep_apart: Any = None,
    cost: CostFunction = None,
    min_batch_size: int = 1,
    shapes: int | None = None,
    heaviest_first: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
) -> BatchPlan:
    """The batches that a `BucketSampler` with the same options gives in `epoch`.

    It never looks for a process group: to shard, pass both `rank` and `world_size`.

    `batch_size`, `max_tokens`, `bucket_size`, `num_buckets`, `boundaries`, `shuffle`, `seed`,
    `drop_last`, `oversize`, `sort_within_batch`, `weights`, `epoch_size`, `keep_apart`, `cost`,
    `min_batch_size`, `shapes` and `heaviest_first` are as in `BucketSampler`.

    Args:
        lengths: shape (N,), or (N, k) for pairs; integers or floats.
        epoch: the epoch to plan, from 0.
        rank: the process whose share to plan.
        world_size: the number of processes.

    Examples:
        >>> plan = plan_batches([5, 50, 6, 51], batch_size=2, bucket_size=2)
        >>> sorted(sorted(batch) for batch in plan)
        [[0, 2], [1, 3]]
    """
    options = options_among(locals())
    rank, world_size = check_rank(rank, world_size)
    if (rank is None) != (world_size is None):
        raise ValueError("plan_batches needs both rank and world_size, or neither of them.")
    planner = make_planner(
        as_lengths(lengths), options, weights=weights, keep_apart=keep_apart, cost=cost
    )
    schedule = make_schedule(planner, world_size or 1)
    return plan_of(schedule, require_int("epoch", epoch, least=0), rank or 0)


def make_schedule(planner: Planner, world_size: int) -> Schedule:
    kind: type[Schedule] = DrawnSchedule if planner.shapes is None else FixedSchedule
    if planner.options.micro_batches is not None:
        kind = StepSchedule
    schedule = kind(planner, world_size)
    return HeaviestFirst(schedule) if planner.options.heaviest_first else schedule


def check_rank(rank: Any, world_size: Any) -> tuple[int | None, int | None]:
    """Validate whichever of the two are given. A world of one implies rank 0."""
    rank = optional_int("rank", rank, least=0)
    world_size = optional_int("world_size", world_size)
    if rank is not None and world_size is not None and rank >= world_size:
        raise ValueError(
            f"rank={rank} is outside world_size={world_size}. Ranks count from 0 to "
            f"{world_size - 1}."
        )
    return (0 if world_size == 1 else rank), world_size
