"""One pass over an epoch, from its start or from a saved position."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._loading.samplers.state import EpochPosition, write_done
from seqbatch._plan.deal import Epoch
from seqbatch._plan.heaviest import in_the_other_order
from seqbatch._plan.schedule import Schedule


@dataclass(frozen=True)
class Run:
    schedule: Schedule
    number: int
    epoch: Epoch
    start: int  # the step at which this pass begins
    before: Array | None  # what `epoch` leaves out as done already

    @cached_property
    def before_text(self) -> str:
        return write_done(self.before)

    @property
    def steps(self) -> int:
        return len(self.epoch) - self.start

    def position_at(self, step: int) -> EpochPosition:
        if step >= len(self.epoch):
            return EpochPosition(self.number, finished=True)
        return EpochPosition(self.number, step, self.before, self.done_at(step))

    def done_at(self, step: int) -> Array | None:
        if step == 0:
            return self.before
        return self.schedule.planner.selection.tally(self.before, self.epoch.samples_before(step))


def run_from(schedule: Schedule, position: EpochPosition) -> Run:
    """Continue the saved plan if it can be made again; else plan the samples not yet seen.

    Whether it can is decided by the samples alone, so no change of world size, options or planner
    goes unnoticed. An epoch ends in the order that it began in, with or without `heaviest_first`.
    """
    planner = schedule.planner
    number = position.epoch
    done = position.done
    if position.finished:
        selection = planner.selection
        counts = selection.counts(number if planner.options.shuffle else 0)
        done = selection.tally(None, selection.indices(counts))
    else:
        for ordered in (schedule, in_the_other_order(schedule)):
            epoch = ordered.epoch(number, position.before)
            run = Run(ordered, number, epoch, min(position.steps, len(epoch)), position.before)
            again = run.done_at(position.steps)
            if done is None or (again is not None and np.array_equal(again, done)):
                return run
    return Run(schedule, number, schedule.epoch(number, done), 0, done)
