"""One pass over an epoch, from its start or from a saved place."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import ignoring
from seqbatch._base.states import check_fields, checksum, damaged
from seqbatch._loading.samplers import state as stored
from seqbatch._loading.samplers.state import Identity, SamplerPlace
from seqbatch._plan.arithmetic import NATIVE, PORTABLE
from seqbatch._plan.batches import Batches
from seqbatch._plan.planner import OLD_PLANNERS, PLANNERS, with_options
from seqbatch._plan.planning import make_schedule
from seqbatch._plan.recipe import follow_recipe, recipe_of
from seqbatch._plan.schedule import Epoch, Schedule, as_given


@dataclass(frozen=True)
class Run:
    schedule: Schedule
    number: int
    epoch: Epoch
    start: int  # the step at which this pass begins
    before: Array | None  # what `epoch` leaves out as done already

    @cached_property
    def before_text(self) -> str:
        return stored.write_done(self.before)

    @cached_property
    def recipe(self) -> str:
        return json.dumps(recipe_of(self.schedule))

    @property
    def steps(self) -> int:
        return len(self.epoch) - self.start

    def batches_of(self, rank: int | None) -> tuple[Batches, Array]:
        """The batches, and the numbers of that rank's among them. None is all ranks in turn."""
        table = self.epoch.table[self.start :]
        queue = table.ravel() if rank is None else table[:, rank]
        return as_given(self.schedule.planner, self.epoch, queue)

    def place_at(self, step: int) -> SamplerPlace:
        if step >= len(self.epoch):
            return SamplerPlace(self.number, finished=True)
        return SamplerPlace(self.number, steps=step, before=self.before, done=self.done_at(step))

    def done_at(self, step: int) -> Array | None:
        if step == 0:
            return self.before
        return self.schedule.planner.selection.tally(self.before, self.epoch.samples_before(step))


def run_from(schedule: Schedule, place: SamplerPlace) -> Run:
    """Continue the saved plan if it can be made again; else plan the samples not yet seen.

    Whether it can is decided by the samples alone, so no change of world size, options or planner
    goes unnoticed. An epoch ends in the order that it began in, with or without `heaviest_first`.
    """
    number = place.epoch
    done = place.done
    if place.finished:
        done = schedule.all_done(number)
    else:
        for ordered in schedule.orders():
            epoch = ordered.epoch(number, place.before)
            run = Run(ordered, number, epoch, min(place.steps, len(epoch)), place.before)
            again = run.done_at(place.steps)
            if done is None or (again is not None and np.array_equal(again, done)):
                return run
    return Run(schedule, number, schedule.epoch(number, done), 0, done)


def write_run(run: Run, steps: int, identity: Identity, *, in_order: bool = True) -> dict[str, Any]:
    """An iterator's state, once it has given `steps`.

    StatefulDataLoader asks for it at every step. So it names the plan, where `state_after` lists
    the samples. `in_order` says whether the loader hands on the batches in the order given.
    """
    return {
        **identity.header(),
        **identity.planner_name(),
        "epoch": run.number,
        "steps": run.start + steps,
        "world_size": run.epoch.table.shape[1],
        "before": run.before_text,
        "plan": run.epoch.digest,
        "recipe": run.recipe,
        "in_order": in_order,
    }


def read_run(
    state: Any, identity: Identity, schedule_for: Callable[[int], Schedule]
) -> SamplerPlace:
    """The place of an iterator's state. `schedule_for` takes a world size."""
    stored.check_header(state, identity)
    numbers = dict.fromkeys(("epoch", "steps", "world_size", "plan"), int)
    check_fields(state, {**numbers, "before": str})
    number = state["epoch"]
    steps = state["steps"]
    before = identity.read_done(state["before"])
    if steps == 0 and before is None:
        return SamplerPlace(number)
    with ignoring():  # these plans are not the ones that will run
        schedule = _saved_schedule(state, schedule_for(max(state["world_size"], 1)))
        runs = (Run(one, number, one.epoch(number, before), 0, before) for one in schedule.orders())
        run = next((run for run in runs if run.epoch.digest == state["plan"]), None)
    if run is None:
        raise _unknown_samples(_likely_cause(state))
    if not state.get("in_order", True) and 0 < steps < len(run.epoch):
        raise ValueError(
            "The loader's state is from the middle of an epoch under in_order=False, where the "
            "batches used are not the first ones, so a resume would lose some samples and repeat "
            "others. Use a checkpoint from the end of an epoch, or leave the loader's state out "
            "and start an epoch with set_epoch. To save in mid-epoch, leave in_order=True."
        )
    return run.place_at(steps)


def place_by_old_plan(schedule: Schedule, epoch: int, steps: int) -> SamplerPlace:
    """The place after so many steps of the plan that release 0.3.0 made with these options."""
    with ignoring():
        old = _as_old(schedule)
        return Run(old, epoch, old.epoch(epoch), 0, None).place_at(steps)


def describe_options(schedule: Schedule) -> str:
    """A short digest of the kind of schedule and of all options but the seed."""
    planner = schedule.planner
    described = recipe_of(schedule)
    del described["options"]["seed"]
    described["cost"] = planner.cost.table is not planner.lengths
    described["keep_apart"] = planner.sets is not None
    described["weights"] = planner.is_weighted
    return f"{checksum(described):08x}"


def _as_old(schedule: Schedule) -> Schedule:
    planner = schedule.planner
    return make_schedule(with_options(planner, planner.options, NATIVE), planner.world_size)


def _saved_schedule(state: Mapping[str, Any], own: Schedule) -> Schedule:
    """The schedule that wrote the state, as far as the state and the sampler's `own` tell."""
    name = state.get("planner", stored.FIRST_PLANNER)
    if name not in (*OLD_PLANNERS, *PLANNERS):
        raise ValueError(
            f"The loader's state is from the planner {name!r:.40}, which this seqbatch lacks. "
            "If a newer release wrote the state, upgrade seqbatch."
        )
    if "recipe" not in state:
        return _as_old(own)
    check_fields(state, {"recipe": str})
    own_recipe = recipe_of(own)
    if name == own.planner.name and state["recipe"] == json.dumps(own_recipe):
        return own
    try:
        recipe = json.loads(state["recipe"])
        if (sampler := recipe["sampler"]) == own_recipe["sampler"]:
            return follow_recipe(recipe, own.planner, NATIVE if name in OLD_PLANNERS else PORTABLE)
    except (KeyError, TypeError, json.JSONDecodeError):
        raise damaged("its recipe cannot be read") from None
    except ValueError as error:  # its options do not suit this sampler's costs
        raise _unknown_samples(_likely_cause(state)) from error
    raise _unknown_samples(f"It was saved by a {sampler}, and this is a {own_recipe['sampler']}")


def _likely_cause(state: Mapping[str, Any]) -> str:
    if "recipe" in state:
        return "The state was saved with another cost or keep_apart"
    return "An earlier release saved the state with other options, or on another kind of CPU"


def _unknown_samples(cause: str) -> ValueError:
    return ValueError(
        f"This sampler cannot tell from the loader's state which samples have been seen. {cause}. "
        "Resume with the settings that saved the state, and then save sampler.state_after(steps), "
        "which any sampler can continue. Or leave the loader's state out, and start an epoch with "
        "set_epoch."
    )
