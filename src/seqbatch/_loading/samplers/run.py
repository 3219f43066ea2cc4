"""One pass over an epoch, from its start or from a saved place."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import warn
from seqbatch._base.states import check_fields
from seqbatch._loading.samplers import state as stored
from seqbatch._loading.samplers.state import Identity, SamplerPlace
from seqbatch._plan.batches import Batches
from seqbatch._plan.schedule import Epoch, Schedule, as_given, in_the_other_order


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
    planner = schedule.planner
    number = place.epoch
    done = place.done
    if place.finished:
        selection = planner.selection
        counts = selection.counts(number if planner.options.shuffle else 0)
        done = selection.tally(None, selection.indices(counts))
    else:
        for ordered in (schedule, in_the_other_order(schedule)):
            epoch = ordered.epoch(number, place.before)
            run = Run(ordered, number, epoch, min(place.steps, len(epoch)), place.before)
            again = run.done_at(place.steps)
            if done is None or (again is not None and np.array_equal(again, done)):
                return run
    return Run(schedule, number, schedule.epoch(number, done), 0, done)


def write_run(run: Run, steps: int, identity: Identity) -> dict[str, Any]:
    """An iterator's state, once it has given `steps`.

    StatefulDataLoader asks for it at every step. So it names the plan, where `state_after` lists
    the samples.
    """
    return {
        **identity.header(),
        **identity.planner_name(),
        "epoch": run.number,
        "steps": run.start + steps,
        "world_size": run.epoch.table.shape[1],
        "before": run.before_text,
        "plan": run.epoch.digest,
    }


def read_run(
    state: Any, identity: Identity, schedule_for: Callable[[int], Schedule]
) -> SamplerPlace:
    """The place of an iterator's state. `schedule_for` takes a world size."""
    stored.check_header(state, identity)
    numbers = dict.fromkeys(("epoch", "steps", "world_size", "plan"), int)
    check_fields(state, {**numbers, "before": str})
    if (planner := state.get("planner", stored.FIRST_PLANNER)) != identity.planner:
        raise ValueError(
            f"The loader's state is from the planner {planner!r:.40}, and this sampler has "
            f"{identity.planner!r}. Resume with the same shapes and release, or save "
            "sampler.state_after(steps), which any planner can continue."
        )
    number = state["epoch"]
    before = identity.read_done(state["before"])
    schedule = schedule_for(max(state["world_size"], 1))
    for ordered in (schedule, in_the_other_order(schedule)):
        run = Run(ordered, number, ordered.epoch(number, before), 0, before)
        if run.epoch.digest == state["plan"]:
            return run.place_at(state["steps"])
    warn(
        f"The loader's state is for other batches than these options give, so epoch {number} "
        "starts again. To change options in mid-epoch, save sampler.state_after(steps) instead."
    )
    return run.place_at(0)
