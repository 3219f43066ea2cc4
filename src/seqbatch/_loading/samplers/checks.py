"""Ways of using a sampler that would lose or repeat samples, and what to say of each."""

from typing import NoReturn

from seqbatch._base.messages import warn
from seqbatch._frameworks.loaders import Loader, steps_lightning_allows
from seqbatch._loading.samplers.cursor import Pass
from seqbatch._loading.samplers.ranks import Placement
from seqbatch._loading.samplers.run import Run
from seqbatch._loading.samplers.state import EpochPosition

_AS_BATCH_SAMPLER = (
    "This sampler gives whole batches of indices, but was passed as sampler=. Pass it as "
    "DataLoader(dataset, batch_sampler=sampler), without batch_size."
)


class MisplacedBatch(list[int]):
    """Some datasets take a list of indices. Those that want one number get this explanation."""

    def __index__(self) -> NoReturn:
        raise TypeError(_AS_BATCH_SAMPLER)


def warn_at_start(
    loader: Loader, placement: Placement, position: EpochPosition, *, epoch_is_known: bool
) -> None:
    if loader.rebatches:
        warn(_AS_BATCH_SAMPLER)
    if loader.shard and not placement.deals_for_all and placement.world_size > 1:
        warn(
            "This sampler shards by the rank and world_size that you passed, and "
            "accelerator.prepare shards its loader again, losing data. Leave out both arguments, "
            "or do not prepare this loader."
        )
    if loader.skips and position.done is not None:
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
    if (allowed := steps_lightning_allows(sampler, len(run.schedule))) < run.steps:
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


def warn_of_false_state(current: Pass, steps: int) -> None:
    if not 0 < steps < current.run.steps:
        return
    if not current.loader.in_order:
        warn(
            "With DataLoader(in_order=False), the batches used are not the first ones, so this "
            "state loses some samples and repeats others. Leave in_order=True, or save at the "
            "end of an epoch."
        )
    if current.loader.shard and current.per_step == 1 < current.loader.shard[1]:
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
