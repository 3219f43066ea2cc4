"""What every sampler does with a planner: find its rank, move its cursor, and save its state."""

import logging
from functools import cached_property
from typing import Any, ClassVar

from torch.utils.data import Sampler

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.messages import warn
from seqbatch._base.pickling import Pickled, Values
from seqbatch._frameworks.loaders import Loader, calling_loader, is_counting_passes
from seqbatch._loading.samplers import checks
from seqbatch._loading.samplers import state as stored
from seqbatch._loading.samplers.cursor import Cursor, Pass
from seqbatch._loading.samplers.gather import gather_results
from seqbatch._loading.samplers.iterator import BatchIterator
from seqbatch._loading.samplers.ranks import Placement, Shard, find_placement, shard_of
from seqbatch._loading.samplers.run import Run, run_from
from seqbatch._plan.lengths import public_lengths
from seqbatch._plan.planner import Planner, decode_planner, encode_planner
from seqbatch._plan.planning import check_rank, make_schedule
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.schedule import Schedule, as_given, plan_of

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
        self._cursor = Cursor.decode(values["cursor"], self._schedule)
        self._given = values["rank"], values["world_size"]
        self._shard = values["shard"]
        self._was_told = values["was_told"]
        self._has_asked_for_set_epoch = values["has_asked_for_set_epoch"]
        self._planned = values["plan_warnings"]

    @property
    def epoch(self) -> int:
        """The epoch last started, set or resumed."""
        return self._cursor.epoch

    @cached_property
    def sampler(self) -> "_EpochSetter":
        """Where Lightning and accelerate look for `set_epoch`."""
        return _EpochSetter(self)

    @cached_property
    def lengths(self) -> Array:
        """The samples' lengths, read-only: (N,), or (N, k) for pairs; int64 or float64."""
        return public_lengths(self._planner.lengths)

    def __len__(self) -> int:
        self._meet_loader()
        placement, schedule = self._place()
        return len(schedule) * placement.batches_per_step

    def __iter__(self) -> BatchIterator:
        self._cursor.open_pass()
        if self._meet_loader().dispatches:  # here, as only one of its ranks asks for batches
            checks.refuse_uneven_dispatch(self._upcoming_run())
        return BatchIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch. The epoch of a resumed state keeps its position.

        Args:
            epoch: its number, from 0. Use the same on every rank.
        """
        cursor = self._cursor
        epoch = require_int("epoch", epoch, least=0)
        if is_counting_passes(self):
            cursor.follow_count(epoch)
        else:
            cursor.set_epoch(epoch)

    def plan(self, epoch: int | None = None) -> BatchPlan:
        """This rank's batches for a whole epoch. The sampler does not advance.

        Args:
            epoch: by default the one last started or set.
        """
        placement, schedule = self._place()
        number = self._cursor.epoch if epoch is None else require_int("epoch", epoch, least=0)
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
        checks.warn_of_false_state(current, steps)
        return stored.write_position(run.position_at(run.start + steps), self._identity)

    def resume(self, state: dict[str, Any]) -> None:
        """Make the next pass give the samples that `state` has not seen, on any world size.

        Args:
            state: what `state_after` returned, for the same lengths and weights.
        """
        self._cursor.resume(stored.read_position(state, self._identity))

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
        run = current.run
        is_unsharded = placement.deals_for_all and not current.loader.is_prepared
        table = run.epoch.table[run.start :]
        queue = table.ravel() if is_unsharded else table[:, placement.rank]
        batches, queue = as_given(run.schedule.planner, run.epoch, queue)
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
            stored.FIRST_PLANNER if planner.shapes is None else "shapes",
        )

    def _meet_loader(self) -> Loader:
        loader = calling_loader(self)
        self._shard = shard_of(loader) or self._shard
        return loader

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

    def _upcoming_run(self) -> Run:
        return run_from(self._place()[1], self._cursor.upcoming())

    def _begin_pass(self) -> tuple[Pass, Placement]:
        cursor = self._cursor
        loader = self._meet_loader()
        placement = self._place()[0]
        position = cursor.upcoming()
        is_known = position.epoch > 0 or self._was_told or not self._planner.options.shuffle
        checks.warn_at_start(loader, placement, position, epoch_is_known=is_known)
        if placement.world_size > 1 and not placement.deals_for_all:
            self._ask_for_set_epoch()
        begun = Pass(self._upcoming_run(), placement.batches_per_step, loader)
        checks.warn_of_short_epoch(self, begun.run)
        if loader.is_prepared and not (self._planner.options.shuffle or cursor.has_made_a_pass):
            checks.warn_of_uneven_evaluation(begun.run)
        cursor.begin_pass(begun)
        for number in self._planned.keys() - {cursor.epoch}:
            self._planned.pop(number).append(
                f"This plan is of epoch {number}, but the sampler has since begun epoch "
                f"{cursor.epoch}, whose results it would put in the wrong order. Call "
                "sampler.plan() after the loop, or pass shuffle=False."
            )
        return begun, placement

    def _ask_for_set_epoch(self) -> None:
        is_unset = self._cursor.started and not self._cursor.was_set
        if is_unset and self._planner.options.shuffle and not self._has_asked_for_set_epoch:
            self._has_asked_for_set_epoch = True
            warn(
                "Call sampler.set_epoch(epoch) before each epoch. Without it, one extra look at "
                "the loader on one rank puts the ranks out of step, and they repeat samples."
            )


class _EpochSetter:
    def __init__(self, owner: EpochSampler) -> None:
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, "sampler")

    def set_epoch(self, epoch: int) -> None:
        cursor = self._owner._cursor
        epoch = require_int("epoch", epoch, least=0)
        if is_counting_passes(self._owner):
            cursor.follow_count(epoch)
        else:
            self._owner._was_told = True
            cursor.set_loaders_epoch(epoch)
