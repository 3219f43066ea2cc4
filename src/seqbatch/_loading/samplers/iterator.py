"""One pass over a sampler: what it checks at its start, and how it follows the user's loop."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from seqbatch._frameworks import accelerate, dataloader
from seqbatch._frameworks.dataloader import Call
from seqbatch._loading.board import has_other_ranks
from seqbatch._loading.samplers import loader as loaders
from seqbatch._loading.samplers.cursor import Pass
from seqbatch._loading.samplers.loader import Loader
from seqbatch._loading.samplers.ranks import Placement
from seqbatch._loading.samplers.roll_call import Attendance, Subject, own_roll
from seqbatch._loading.samplers.run import Run, describe_options, read_run, write_run
from seqbatch._plan.evaluation import SameSizes

if TYPE_CHECKING:
    from seqbatch._loading.samplers.base import EpochSampler


class BatchIterator:
    """It takes its epoch at the first `next`, as DataLoader makes spare iterators.

    Its state is for torchdata's StatefulDataLoader.
    """

    def __init__(self, sampler: "EpochSampler") -> None:
        self._sampler = sampler
        self._pass: Pass | None = None
        self._batches: Iterator[list[int]] = iter(())
        self._loop: _Loop | None = None  # unless workers stand between it and this iterator

    def __iter__(self) -> "BatchIterator":
        return self

    def __next__(self) -> list[int]:
        progress = self._pass or self._start()
        if self._loop and not progress.taken % progress.per_step:
            self._loop.ask()
        batch = next(self._batches, None)
        if batch is None:
            if self._loop:
                self._loop.end()
            raise StopIteration
        progress.taken += 1
        return batch

    def state_dict(self) -> dict[str, Any]:
        progress = self._pass or Pass(self._sampler._upcoming_run())
        steps = progress.taken // progress.per_step
        identity = self._sampler._identity
        return write_run(progress.run, steps, identity, in_order=progress.loader.in_order)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        sampler = self._sampler
        sampler._cursor.resume_iterator(read_run(state, sampler._identity, sampler._schedule_for))
        self._start()

    def _start(self) -> Pass:
        sampler = self._sampler
        calls = dataloader.callers(sampler)
        loader = loaders.starting_loader(calls, sampler)
        sampler._serve(loader)
        placement, schedule = sampler._place()
        if not loader.primed:
            self._find_epoch(loader, calls)
        run = sampler._upcoming_run()
        if isinstance(schedule, SameSizes):
            accelerate.set_real_in_last_step(calls, run.epoch.real_in_last_step)
        batches, queue = run.batches_of(None if placement.deals_for_all else placement.rank)
        begun = Pass(run, placement.batches_per_step, loader)
        loop = _Loop(sampler, begun, placement, len(queue) // begun.per_step)
        if dataloader.loader_with_workers(calls) is None:
            self._loop = loop
        else:
            dataloader.follow_loop(calls, loop.ask, loop.end)
        sampler._begin_pass(begun)
        self._batches = batches.as_lists(queue)
        self._pass = begun
        return begun

    def _find_epoch(self, loader: Loader, calls: list[Call]) -> None:
        """After a restart under accelerate, and for a loader that resumes by skipping batches."""
        sampler = self._sampler
        cursor = sampler._cursor
        saved = cursor.saved_epoch
        is_set = cursor.is_told and not cursor.position.has_begun
        if saved and not is_set:
            cursor.go_to_epoch(saved["epoch" if loader.skips else "next_epoch"])
        if not loader.skips:
            return
        if not (saved or cursor.is_told) and (epoch := accelerate.loaders_epoch(calls)):
            cursor.set_epoch(epoch)
        is_known = bool(saved) or cursor.is_told or not sampler._planner.options.shuffle
        loaders.refuse_wrong_skipping(cursor.upcoming().done is not None, is_known)
        run = sampler._upcoming_run()
        if saved and saved["epoch"] == run.number and saved["plan"] != run.epoch.digest:
            raise ValueError(
                "The loader resumes by skipping batches, but the sampler's options or the number "
                "of processes have changed, so it would skip the wrong ones. Resume with the same "
                "settings, or save sampler.state_after(steps), which allows changes."
            )
        cursor.saved_epoch = None


class _Loop:
    """The user's loop over one pass, as far as the sampler can follow it."""

    def __init__(self, sampler: "EpochSampler", begun: Pass, placement: Placement, steps: int):
        loader = begun.loader
        self._cursor = sampler._cursor
        self._pass = begun
        self._steps = -1 if loader.is_prepared else 0  # a prepared loader reads a batch ahead
        self._is_unprepared = placement.deals_for_all and loader.is_unprepared
        self._attendance: Attendance | None = None
        is_shared = placement.is_found and placement.world_size > 1 and not loader.dispatches
        if is_shared and has_other_ranks() and get_worker_info() is None:
            position = self._cursor.position
            is_epoch_set = self._cursor.is_told and not position.has_begun
            subject = _subject(sampler, begun.run)
            self._attendance = Attendance(own_roll(), subject, steps, is_epoch_set)

    def ask(self) -> None:
        self._steps += 1
        if self._is_unprepared and self._steps > 1:  # a look at one batch does no harm
            loaders.refuse_unprepared()
        if self._attendance:
            self._attendance.take(self._steps)

    def end(self) -> None:
        if not self._pass.has_ended:
            self._cursor.end_pass(self._pass)
            if self._attendance:
                self._attendance.finish()


def _subject(sampler: "EpochSampler", run: Run) -> Subject:
    options = sampler._planner.options
    return Subject(
        lengths=sampler._identity.lengths["sha256"][:16],
        options=describe_options(run.schedule),
        seed=options.seed,
        epoch=run.number if options.shuffle else 0,
        batches=f"{run.epoch.digest} {run.start}",
    )
