"""A schedule's options as plain values, from which a sampler with other options can make it."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from seqbatch._plan.arithmetic import Arithmetic
from seqbatch._plan.evaluation import InIndexOrder, SameSizes
from seqbatch._plan.options import make_plan_options
from seqbatch._plan.planner import Planner, with_options
from seqbatch._plan.planning import make_schedule
from seqbatch._plan.schedule import Schedule

_SCHEDULES: dict[str, Callable[[Planner, int], Schedule]] = {
    Schedule.name: make_schedule,
    InIndexOrder.name: InIndexOrder,
    SameSizes.name: SameSizes,
}


def recipe_of(schedule: Schedule) -> dict[str, Any]:
    """As JSON-able values, all but the arrays that it takes to make the schedule again."""
    planner = schedule.planner
    sampler = "BinPackSampler" if planner.cost.is_sum else "BucketSampler"
    return {
        "sampler": sampler if planner.options.micro_batches is None else "StepSampler",
        "schedule": schedule.name,
        "options": asdict(planner.options),
    }


def follow_recipe(recipe: dict[str, Any], like: Planner, arithmetic: Arithmetic) -> Schedule:
    """A schedule with the arrays and the world size of `like`."""
    planner = with_options(like, make_plan_options(**recipe["options"]), arithmetic)
    return _SCHEDULES[recipe["schedule"]](planner, like.world_size)
