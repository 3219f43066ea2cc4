"""A sampler's iterator, and its state for torchdata's StatefulDataLoader."""

from typing import Any, Protocol

from seqbatch._base.messages import warn
from seqbatch._base.states import check_fields
from seqbatch._loading.samplers import state as stored
from seqbatch._loading.samplers.checks import MisplacedBatch
from seqbatch._loading.samplers.cursor import Cursor, Pass
from seqbatch._loading.samplers.ranks import Placement
from seqbatch._loading.samplers.run import Run
from seqbatch._plan.heaviest import in_the_other_order
from seqbatch._plan.schedule import Schedule, as_given


class Owner(Protocol):
    """What the iterator needs of its sampler."""

    _cursor: Cursor

    @property
    def _identity(self) -> stored.Identity: ...

    def _schedule(self, world_size: int) -> Schedule: ...

    def _place(self) -> tuple[Placement, Schedule]: ...

    def _upcoming_run(self) -> Run: ...

    def _begin_pass(self) -> tuple[Pass, Placement]: ...


class BatchIterator:
    """It takes its epoch at the first `next`, as DataLoader makes spare iterators.

    StatefulDataLoader asks for the state at every step. So this state names the plan, where
    `state_after` lists the samples.
    """

    def __init__(self, sampler: Owner) -> None:
        self._sampler = sampler
        self._pass: Pass | None = None

    def __iter__(self) -> "BatchIterator":
        return self

    def _start(self) -> Pass:
        self._pass, placement = self._sampler._begin_pass()
        run = self._pass.run
        table = run.epoch.table[run.start :]
        queue = table.ravel() if placement.deals_for_all else table[:, placement.rank]
        batches, queue = as_given(run.schedule.planner, run.epoch, queue)
        self._batches = batches.as_lists(queue)
        if self._pass.loader.rebatches:
            self._batches = map(MisplacedBatch, self._batches)
        return self._pass

    def __next__(self) -> list[int]:
        progress = self._pass or self._start()
        batch = next(self._batches, None)
        if batch is None:
            progress.is_exhausted = True
            raise StopIteration
        progress.taken += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        progress = self._pass or Pass(self._sampler._upcoming_run())
        run = progress.run
        return {
            **self._sampler._identity.header(),
            **self._sampler._identity.planner_name(),
            "epoch": run.number,
            "steps": run.start + progress.taken // progress.per_step,
            "world_size": run.epoch.table.shape[1],
            "before": run.before_text,
            "plan": run.epoch.digest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        sampler = self._sampler
        stored.check_header(state, sampler._identity)
        numbers = dict.fromkeys(("epoch", "steps", "world_size", "plan"), int)
        check_fields(state, {**numbers, "before": str})
        if (planner := state.get("planner", stored.FIRST_PLANNER)) != sampler._identity.planner:
            raise ValueError(
                f"The loader's state is from the planner {planner!r:.40}, and this sampler has "
                f"{sampler._identity.planner!r}. Resume with the same shapes and release, or save "
                "sampler.state_after(steps), which any planner can continue."
            )
        before = sampler._identity.read_done(state["before"])
        schedule = sampler._place()[1]
        if schedule.planner.world_size != state["world_size"]:
            schedule = sampler._schedule(max(state["world_size"], 1))
        for ordered in (schedule, in_the_other_order(schedule)):
            saved = Run(ordered, state["epoch"], ordered.epoch(state["epoch"], before), 0, before)
            same = saved.epoch.digest == state["plan"]
            if same:
                break
        if not same:
            warn(
                f"The loader's state is for other batches than these options give, so epoch "
                f"{saved.number} starts again. To change options in mid-epoch, save "
                "sampler.state_after(steps) instead."
            )
        sampler._cursor.resume_iterator(saved.position_at(state["steps"] if same else 0))
        self._start().loader.prefetcher = None  # its count includes the batches from before
