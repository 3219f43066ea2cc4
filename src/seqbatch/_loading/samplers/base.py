"""What every sampler does with a planner: find its rank, move its cursor, and save its state."""

import logging
from functools import cached_property
from typing import Any, ClassVar

from torch.utils.data import Sampler

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.messages import warn
from seqbatch._base.pickling import Pickled, Values
from seqbatch._frameworks.accelerate import preparation
from seqbatch._frameworks.dataloader import callers, is_counting_passes
from seqbatch._loading.samplers import loader as loaders
from seqbatch._loading.samplers import state as stored
from seqbatch._loading.samplers.cursor import Cursor, Pass
from seqbatch._loading.samplers.ranks import (
    Placement,
    Shard,
    find_placement,
    gather_results,
    shard_of,
)
from seqbatch._loading.samplers.run import Run, read_run, run_from, write_run
from seqbatch._plan.lengths import public_lengths
from seqbatch._plan.planner import Planner, decode_planner, encode_planner
from seqbatch._plan.planning import check_rank, make_schedule
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.schedule import Schedule, plan_of

_log = logging.getLogger("seqbatch")


class EpochSampler(Pickled, Sampler[list[int]]):
    # accelerate takes this to mean that batches vary in size. With a `drop_last` attribute too,
    # Lightning would rebuild the sampler around its DistributedSampler.
    batch_size = None

    _ENCODED: ClassVar[tuple[str, ...]] = (
        *("sampler", "_identity", "_planner", "_cursor", "_given", "_placed", "_shard"),
        *("_was_told", "_has_asked_for_set_epoch", "_planned"),
    )

    def __init__(self, planner: Planner, rank: Any, world_size: Any) -> None:
        self._planner = planner
        self._cursor = Cursor()
        self._given = check_rank(rank, world_size)
        self._placed: tuple[Placement, Schedule] | None = None
        self._shard: Shard = None  # from the last prepared loader that called
        self._was_told = False  # an epoch through the loader, by anything but its own count
        self._has_asked_for_set_epoch = False
        self._planned: dict[int, list[str]] = {}  # the warnings of what `plan()` gave, by epoch
        if None not in self._given:
            len(self)  # plan now, so that an impossible request fails here

    def _encode(self) -> Values:
        rank, world_size = self._given
        return {
            "planner": encode_planner(self._planner),
            "cursor": self._cursor.encode(),
            "rank": rank,
            "world_size": world_size,
            "shard": self._shard,
            "was_told": self._was_told,
            "has_asked_for_set_epoch": self._has_asked_for_set_epoch,
            "plan_warnings": self._planned,
        }

    def _decode(self, values: Values) -> None:
        EpochSampler.__init__(self, decode_planner(values["planner"]), None, None)
        self._cursor.decode(values["cursor"], self._schedule)
        self._given = values["rank"], values["world_size"]
        self._shard = values["shard"]
        self._was_told = values["was_told"]
        self._has_asked_for_set_epoch = values["has_asked_for_set_epoch"]
        self._planned = values["plan_warnings"]

    @property
    def epoch(self) -> int:
        """The epoch last started, set or resumed."""
        return self._cursor.position.epoch

    @cached_property
    def sampler(self) -> "_EpochSetter":
        """Where Lightning and accelerate look for `set_epoch`."""
        return _EpochSetter(self)

    @cached_property
    def lengths(self) -> Array:
        """The samples' lengths, read-only: (N,), or (N, k) for pairs; int64 or float64."""
        return public_lengths(self._planner.lengths)

    def __len__(self) -> int:
        self._shard = shard_of(preparation(callers(self))) or self._shard
        placement, schedule = self._place()
        return len(schedule) * placement.batches_per_step

    def __iter__(self) -> "BatchIterator":
        self._cursor.current = None
        loader = preparation(callers(self))
        self._shard = shard_of(loader) or self._shard
        if loader.dispatches:  # here, as only one of its ranks asks for batches
            loaders.refuse_uneven_dispatch(self._upcoming_run())
        return BatchIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. The epoch of a resumed state keeps its position.

        Args:
            epoch: its number, from 0. Use the same on every rank.
        """
        self._set_epoch(epoch, is_through_loader=False)

    def plan(self, epoch: int | None = None) -> BatchPlan:
        """This rank's batches for a whole epoch. The sampler does not advance.

        Args:
            epoch: by default the one last started or set.
        """
        placement, schedule = self._place()
        number = self.epoch if epoch is None else require_int("epoch", epoch, least=0)
        plan = plan_of(schedule, number, placement.rank)
        if epoch is None and self._planner.options.shuffle:
            plan._warnings = self._planned.setdefault(number, [])
        return plan

    def state_after(self, steps: int) -> dict[str, Any]:
        """A JSON-able checkpoint, once this rank has used `steps` batches of the current iterator.

        It is the same on every rank, so one of them can save it for all.

        Args:
            steps: the batches that your loop has used in this pass, counted from 0 after a resume.
        """
        steps = require_int("steps", steps, least=0)
        current = self._cursor.current or Pass(self._upcoming_run())
        run = current.run
        if steps > run.steps:
            raise ValueError(
                f"steps is {steps}, but the current iterator has only {run.steps} "
                "batches. Count from 0 in each pass over the loader, after a resume too."
            )
        if 0 < steps < run.steps:
            loaders.warn_of_false_state(current.loader, current.per_step)
        return stored.write_place(run.place_at(run.start + steps), self._identity)

    def resume(self, state: dict[str, Any]) -> None:
        """Make the next pass give the samples that `state` has not seen, on any world size.

        Args:
            state: what `state_after` returned, for the same lengths and weights.
        """
        self._cursor.resume(stored.read_place(state, self._identity))

    def gather(self, results: Any, *, group: Any = None) -> list[Any]:
        """Every rank's results in dataset order, from one for each sample of this rank's last pass.

        Call it on every rank. A repeated sample counts once, and one that was left out is None.

        Args:
            results: one for each sample of this rank's last pass, in the order that they came.
            group: the data-parallel process group, by default all ranks.
        """
        current = self._cursor.current
        placement = self._place()[0]
        if current is None:
            raise ValueError(
                "gather takes the results of a pass, but none has been made. Loop first."
            )
        is_unsharded = placement.deals_for_all and not current.loader.is_prepared
        batches, queue = current.run.batches_of(None if is_unsharded else placement.rank)
        world_size = 1 if is_unsharded else placement.world_size
        return gather_results(
            results, batches.take(queue).indices, len(self.lengths), world_size, group
        )

    @cached_property
    def _identity(self) -> stored.Identity:
        planner = self._planner
        return stored.Identity(
            stored.describe_lengths(planner.lengths),
            planner.selection.identity,
            planner.name,
        )

    def _set_epoch(self, epoch: int, is_through_loader: bool) -> None:
        epoch = require_int("epoch", epoch, least=0)
        if is_counting_passes(self):
            self._cursor.follow_count(epoch)
        elif is_through_loader:
            self._was_told = True
            self._cursor.set_loaders_epoch(epoch)
        else:
            self._cursor.set_epoch(epoch)

    def _schedule(self, world_size: int) -> Schedule:
        return make_schedule(self._planner, world_size)

    def _place(self) -> tuple[Placement, Schedule]:
        # Looked up on every use: `len` is often asked before the process group exists.
        placement = find_placement(*self._given, self._shard)
        if self._placed is None or self._placed[0] != placement:
            self._placed = placement, self._schedule(placement.world_size)
            _log.info(
                "%s: rank %d of world size %d (%s)",
                *(type(self).__name__, placement.rank, placement.world_size, placement.source),
            )
        return self._placed

    def _schedule_for(self, world_size: int) -> Schedule:
        """The sampler's own schedule if it fits, as that keeps the epoch that it last planned."""
        own = self._place()[1]
        return own if own.planner.world_size == world_size else self._schedule(world_size)

    def _upcoming_run(self) -> Run:
        return run_from(self._place()[1], self._cursor.upcoming())

    def _begin_pass(self) -> tuple[Pass, Placement]:
        cursor = self._cursor
        loader = loaders.calling_loader(self)
        self._shard = shard_of(loader) or self._shard
        placement = self._place()[0]
        place = cursor.upcoming()
        is_known = place.epoch > 0 or self._was_told or not self._planner.options.shuffle
        loaders.warn_at_start(loader, placement, place, epoch_is_known=is_known)
        if placement.world_size > 1 and not placement.deals_for_all:
            self._ask_for_set_epoch()
        begun = Pass(self._upcoming_run(), placement.batches_per_step, loader)
        loaders.warn_of_short_epoch(self, begun.run)
        if loader.is_prepared and not (self._planner.options.shuffle or cursor.has_made_a_pass):
            loaders.warn_of_uneven_evaluation(begun.run)
        cursor.begin_pass(begun)
        for number in self._planned.keys() - {self.epoch}:
            self._planned.pop(number).append(
                f"This plan is of epoch {number}, but the sampler has since begun epoch "
                f"{self.epoch}, whose results it would put in the wrong order. Call "
                "sampler.plan() after the loop, or pass shuffle=False."
            )
        return begun, placement

    def _ask_for_set_epoch(self) -> None:
        is_unset = self._cursor.position.has_begun and not self._cursor.was_set
        if is_unset and self._planner.options.shuffle and not self._has_asked_for_set_epoch:
            self._has_asked_for_set_epoch = True
            warn(
                "Call sampler.set_epoch(epoch) before each epoch. Without it, one extra look at "
                "the loader on one rank puts the ranks out of step, and they repeat samples."
            )


class BatchIterator:
    """It takes its epoch at the first `next`, as DataLoader makes spare iterators.

    Its state is for torchdata's StatefulDataLoader.
    """

    def __init__(self, sampler: EpochSampler) -> None:
        self._sampler = sampler
        self._pass: Pass | None = None

    def __iter__(self) -> "BatchIterator":
        return self

    def _start(self) -> Pass:
        self._pass, placement = self._sampler._begin_pass()
        rank = None if placement.deals_for_all else placement.rank
        batches, queue = self._pass.run.batches_of(rank)
        self._batches = batches.as_lists(queue)
        if self._pass.loader.rebatches:
            self._batches = map(loaders.MisplacedBatch, self._batches)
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
        return write_run(progress.run, progress.taken // progress.per_step, self._sampler._identity)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        sampler = self._sampler
        sampler._cursor.resume_iterator(read_run(state, sampler._identity, sampler._schedule_for))
        self._start().loader.prefetcher = None  # its count includes the batches from before


class _EpochSetter:
    def __init__(self, owner: EpochSampler) -> None:
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, "sampler")

    def set_epoch(self, epoch: int) -> None:
        self._owner._set_epoch(epoch, is_through_loader=True)
