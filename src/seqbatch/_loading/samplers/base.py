"""What every sampler does with a planner: find its rank, move its cursor, and save its state."""

import logging
from collections import deque
from functools import cached_property
from typing import Any, ClassVar

from torch.utils.data import Sampler

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.pickling import Pickled, Values
from seqbatch._frameworks import lightning
from seqbatch._frameworks.accelerate import preparing_accelerator
from seqbatch._frameworks.dataloader import callers, dataset_of, is_counting_passes
from seqbatch._loading.lightning.callback import require_callback
from seqbatch._loading.samplers import loader as loaders
from seqbatch._loading.samplers import state as stored
from seqbatch._loading.samplers.accelerate_state import save_with
from seqbatch._loading.samplers.cursor import Cursor, Pass
from seqbatch._loading.samplers.iterator import BatchIterator
from seqbatch._loading.samplers.loader import Loader, measuring_loader
from seqbatch._loading.samplers.ranks import Placement, find_placement, gather_results, shard_of
from seqbatch._loading.samplers.run import Run, run_from
from seqbatch._plan.evaluation import InIndexOrder, SameSizes
from seqbatch._plan.lengths import public_lengths
from seqbatch._plan.planner import Planner, decode_planner, encode_planner
from seqbatch._plan.planning import check_rank, make_schedule
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.schedule import Schedule, plan_of
from seqbatch._samples.reading import require_positions

_log = logging.getLogger("seqbatch")


class EpochSampler(Pickled, Sampler[list[int]]):
    # accelerate takes this to mean that batches vary in size. With a `drop_last` attribute too,
    # Lightning would rebuild the sampler around its DistributedSampler.
    batch_size = None

    _ENCODED: ClassVar[tuple[str, ...]] = (
        *("_identity", "_planner", "_cursor", "_given", "_placed", "_loader"),
        *("_planned", "_unused_plans"),
    )
    _FOR_GATHERING: ClassVar[type[Schedule] | None] = SameSizes

    def __init__(self, planner: Planner, rank: Any, world_size: Any) -> None:
        self._planner = planner
        self._cursor = Cursor()
        self._given = check_rank(rank, world_size)
        self._placed: tuple[Placement, type[Schedule] | None, Schedule] | None = None
        self._loader = Loader()  # the latest, which stands in where none is calling
        self._planned: dict[int, list[str]] = {}  # the objections of what `plan()` gave, by epoch
        self._unused_plans: deque[BatchPlan] = deque(maxlen=2)  # from after the latest pass
        if None not in self._given:
            len(self)  # plan now, so that an impossible request fails here

    def _encode(self) -> Values:
        rank, world_size = self._given
        return {
            "planner": encode_planner(self._planner),
            "cursor": self._cursor.encode(),
            "rank": rank,
            "world_size": world_size,
            "shard": shard_of(self._loader),
            "plan_warnings": self._planned,
        }

    def _decode(self, values: Values) -> None:
        EpochSampler.__init__(self, decode_planner(values["planner"]), None, None)
        self._cursor.decode(values["cursor"], self._schedule_for)
        self._given = values["rank"], values["world_size"]
        current = self._cursor.current
        self._loader = Loader(values["shard"])
        if current is not None and current.loader.is_seen:
            self._loader = current.loader
        self._planned = values["plan_warnings"]

    @property
    def epoch(self) -> int:
        """The epoch last started, set or resumed."""
        return self._cursor.position.epoch

    @property
    def sampler(self) -> "_EpochSetter":
        """Where Lightning and accelerate look for `set_epoch`."""
        accelerator = preparing_accelerator(callers(self))
        if accelerator is not None and self._planner.options.shuffle:
            save_with(accelerator, self)
        return _EpochSetter(self)

    @sampler.setter
    def sampler(self, own: "_EpochSetter") -> None:
        """accelerate's `set_sampler` hands it to each of its wrappers, and back to us."""
        if not isinstance(own, _EpochSetter):
            raise TypeError("This batch sampler chooses its own indices, and takes no sampler.")

    @cached_property
    def lengths(self) -> Array:
        """The samples' lengths, read-only: (N,), or (N, k) for pairs; int64 or float64."""
        return public_lengths(self._planner.lengths)

    def __len__(self) -> int:
        loader = measuring_loader(callers(self))
        if shard_of(loader) and self._cursor.current is None:
            self._serve(loader)
        placement, schedule = self._place(loader)
        return schedule.steps_of(placement.rank) * placement.batches_per_step

    def __iter__(self) -> BatchIterator:
        self._cursor.current = None
        calls = callers(self)
        require_positions(dataset_of(calls))
        loader = measuring_loader(calls)
        self._serve(loader)
        if loader.dispatches:  # here, as only one of its ranks asks for batches
            loaders.refuse_uneven_dispatch(self._upcoming_run())
        return BatchIterator(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. After `resume`, start at `sampler.epoch`.

        Args:
            epoch: its number, from 0. Use the same on every rank.
        """
        epoch = require_int("epoch", epoch, least=0)
        if is_counting_passes(self):
            self._cursor.follow_count(epoch)
        elif (trainer := lightning.fitting_trainer(self)) is not None:
            require_callback(trainer)
            self._cursor.set_epoch(epoch, may_discard=True)
        else:
            self._cursor.set_epoch(epoch)

    def plan(self, epoch: int | None = None) -> BatchPlan:
        """This rank's batches for a whole epoch. The sampler does not advance.

        Args:
            epoch: by default, the epoch last started or set.
        """
        placement, schedule = self._place()
        number = self.epoch if epoch is None else require_int("epoch", epoch, least=0)
        plan = plan_of(schedule, number, placement.rank)
        if epoch is None:
            plan._objections = self._planned.setdefault(number, [])
            self._unused_plans.append(plan)
        return plan

    def state_after(self, steps: int) -> dict[str, Any]:
        """The position in the epoch, as a JSON-able dict to save and later give to `resume`.

        The state is the same on every rank, so one rank can save it for all. It takes a bit for
        each sample, or about two with `weights`.

        Args:
            steps: how many batches this rank has trained on since its loop over the loader began,
                also after a resume. With `DataLoader(in_order=False)`, save only at an epoch's end.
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
            loaders.refuse_state_out_of_order(current.loader)
        return stored.write_place(run.place_at(run.start + steps), self._identity)

    def resume(self, state: dict[str, Any]) -> None:
        """Make the next loop give the samples not yet seen, with any world size and options.

        A finished epoch resumes at the next. `len` stays that of a whole epoch, and the rest of an
        epoch never has more batches.

        Args:
            state: what `state_after` returned. A state that is damaged, in a newer format, or for
                other lengths or weights is refused.
        """
        # Lightning calls a module's hook whatever it loads the checkpoint for.
        if not lightning.is_loading_for_other_use():
            self._cursor.resume(stored.read_place(state, self._identity))

    def gather(self, results: Any, *, group: Any = None) -> list[Any]:
        """Collect all ranks' results of the last loop into one list, in the dataset's order.

        Call it on every rank. A repeated sample counts once, and a skipped sample gets None.

        Args:
            results: a result for each sample that this rank was given, in the order given.
            group: the data-parallel process group, by default all ranks.
        """
        current = self._cursor.current
        placement = self._place()[0]
        if current is None:
            raise ValueError(
                "gather takes the results of a loop over the sampler, but none has been made. "
                "Call gather after the loop."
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

    def _special_kind(self, loader: Loader) -> type[Schedule] | None:
        """The schedule that the loader's framework needs in place of the sampler's own."""
        if loader.predicts:
            return InIndexOrder
        is_gathered = loader.evens_out and not self._planner.options.shuffle
        return self._FOR_GATHERING if is_gathered else None

    def _place(self, calling: Loader | None = None) -> tuple[Placement, Schedule]:
        # Looked up on every use: `len` is often asked before the process group exists.
        loader = calling if calling and calling.is_seen else self._loader
        placement = find_placement(*self._given, shard_of(loader))
        if placement.deals_for_all and loader.is_unprepared and not self._planner.options.shuffle:
            placement = Placement(0, 1, "a loader that accelerate has not prepared")
        kind = self._special_kind(loader)
        if self._placed is None or self._placed[:2] != (placement, kind):
            self._placed = placement, kind, self._schedule_for(placement.world_size, loader)
            _log.info(
                "%s: rank %d of world size %d (%s)",
                *(type(self).__name__, placement.rank, placement.world_size, placement.source),
            )
        return placement, self._placed[2]

    def _schedule_for(self, world_size: int, loader: Loader | None = None) -> Schedule:
        """The sampler's own schedule if it fits, as that keeps the epoch that it last planned."""
        kind = self._special_kind(loader or self._loader)
        if self._placed and (self._placed[0].world_size, self._placed[1]) == (world_size, kind):
            return self._placed[2]
        return (kind or make_schedule)(self._planner, world_size)

    def _serve(self, loader: Loader) -> None:
        """Plan for that loader from now on. Its framework may need the samples in another order."""
        if not loader.is_seen:
            return
        has_changed = self._special_kind(loader) != self._special_kind(self._loader)
        self._loader = loader
        if has_changed:
            unused = list(self._unused_plans)
            self._outdate_plans(None, "has since given its samples in another order")
            for plan in unused:
                current = self.plan()
                vars(plan).clear()
                vars(plan).update(vars(current))

    def _outdate_plans(self, but_of_epoch: int | None, cause: str) -> None:
        for number in self._planned.keys() - {but_of_epoch}:
            self._planned.pop(number).append(
                f"This plan is of epoch {number}, but the sampler {cause}, so the results would "
                "come in the wrong order. Call sampler.plan() after the loop. For the results of "
                f"an earlier loop, use sampler.plan({number})."
            )

    def _begin_pass(self, begun: Pass) -> None:
        self._cursor.begin_pass(begun)
        self._unused_plans.clear()
        if self._planner.options.shuffle and not begun.loader.predicts:
            self._outdate_plans(self.epoch, f"has since begun epoch {self.epoch}")

    def _upcoming_run(self) -> Run:
        return run_from(self._place()[1], self._cursor.upcoming())

    def _latest_epoch(self) -> dict[str, int]:
        """What a loader that resumes by skipping batches must find again."""
        position = self._cursor.position
        current = self._cursor.current
        epoch = current.run.epoch if current else self._place()[1].epoch(position.epoch)
        return {"epoch": position.epoch, "next_epoch": position.next_epoch, "plan": epoch.digest}


class _EpochSetter:
    """It has only this method, as a framework may take it for a sampler of single indices."""

    def __init__(self, owner: EpochSampler) -> None:
        self._owner = owner

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, "sampler")

    def set_epoch(self, epoch: int) -> None:
        EpochSampler.set_epoch(self._owner, epoch)
