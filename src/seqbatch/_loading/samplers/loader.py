"""What a sampler knows of its loader, and the uses of one that would lose or repeat samples."""

import weakref
from dataclasses import dataclass
from typing import Any, NoReturn

from seqbatch._base.messages import warn
from seqbatch._frameworks import accelerate, dataloader, lightning, torchdata
from seqbatch._loading.samplers.ranks import Placement
from seqbatch._loading.samplers.run import Run
from seqbatch._loading.samplers.state import SamplerPlace

_AS_BATCH_SAMPLER = (
    "This sampler gives whole batches of indices, but was passed as sampler=. Pass it as "
    "DataLoader(dataset, batch_sampler=sampler), without batch_size."
)


@dataclass
class Loader(accelerate.Preparation):
    """The defaults describe a plain loop, and a plain DataLoader without workers."""

    rebatches: bool = False  # we were passed as `sampler=`
    in_order: bool = True
    prefetcher: dict[str, Any] | None = None  # if it has workers
    primed: "weakref.ref[Any] | None" = None  # began a pass only to have a state to give


def calling_loader(sampler: object) -> Loader:
    """The loader that is asking the sampler for the first batch of a pass."""
    calls = dataloader.callers(sampler)
    found = Loader(**vars(accelerate.preparation(calls)))
    found.skips |= torchdata.skips(calls)
    found.rebatches = dataloader.rebatches(calls, sampler) or torchdata.rebatches(calls, sampler)
    if (with_workers := dataloader.loader_with_workers(calls)) is not None:
        found.in_order = getattr(with_workers, "in_order", True)  # torchdata 0.10 has no choice
        found.prefetcher = dataloader.prefetcher(calls)
    if (primed := torchdata.primed_loader(calls)) is not None:
        found.primed = weakref.ref(primed)
    return found


class MisplacedBatch(list[int]):
    """Some datasets take a list of indices. Those that want one number get this explanation."""

    def __index__(self) -> NoReturn:
        raise TypeError(_AS_BATCH_SAMPLER)


def warn_at_start(
    loader: Loader, placement: Placement, place: SamplerPlace, *, epoch_is_known: bool
) -> None:
    if loader.rebatches:
        warn(_AS_BATCH_SAMPLER)
    if loader.shard and not placement.deals_for_all and placement.world_size > 1:
        warn(
            "This sampler shards by the rank and world_size that you passed, and "
            "accelerator.prepare shards its loader again, losing data. Leave out both arguments, "
            "or do not prepare this loader."
        )
    if loader.skips and place.done is not None:
        warn(
            "The sampler has resumed in mid-epoch, and the loader skips batches too, so those are "
            "lost. Use sampler.resume, or else the loader's state or skip_first_batches, not both."
        )
    elif loader.skips and not epoch_is_known:
        warn(
            "The loader resumes by skipping batches of epoch 0, as its state holds no epoch. If "
            "the checkpoint is from a later one, samples are lost and repeated. Call "
            "loader.set_epoch(epoch) first."
        )


def warn_of_short_epoch(sampler: object, run: Run) -> None:
    if run.start == 0 and run.before is None:
        return
    if (allowed := lightning.steps_allowed(sampler, len(run.schedule))) < run.steps:
        warn(
            f"Lightning will train on only {allowed:,} of the {run.steps:,} batches left in epoch "
            f"{run.number}, as it counts the steps from before the checkpoint, which were of "
            "another size. Correct its count in on_load_checkpoint, as in seqbatch's "
            "examples/with_lightning.py."
        )


def warn_of_uneven_evaluation(run: Run) -> None:
    batches = run.epoch.batches
    table = run.epoch.table
    sizes = batches.sizes[table]
    has_repeats = len(batches.indices) > run.schedule.planner.epoch_size
    if has_repeats or (sizes != sizes[:, :1]).any():
        warn(
            "The ranks' batches differ in size, or repeat a sample, so accelerator.gather and "
            "gather_for_metrics would crash or miscount. Collect results with sampler.gather."
        )


def warn_of_false_state(loader: Loader, batches_per_step: int) -> None:
    """For a state from mid-epoch."""
    if not loader.in_order:
        warn(
            "With DataLoader(in_order=False), the batches used are not the first ones, so this "
            "state loses some samples and repeats others. Leave in_order=True, or save at the "
            "end of an epoch."
        )
    if loader.shard and batches_per_step == 1 < loader.shard[1]:
        warn(
            "accelerate shards this sampler's batches, which this state does not count, so it "
            "repeats samples. Build the sampler without rank and world_size."
        )


def refuse_uneven_dispatch(run: Run) -> None:
    """accelerate joins a step's batches and cuts them into equal parts, dropping the remainder."""
    table = run.epoch.table[run.start :]
    if (run.epoch.batches.sizes[table].sum(axis=1) % table.shape[1]).any():
        raise ValueError(
            "dispatch_batches=True cuts each step's batches into equal parts, and would lose "
            "samples, as these differ in size. Pass dispatch_batches=False."
        )
