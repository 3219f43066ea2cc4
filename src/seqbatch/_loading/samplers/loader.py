"""What a sampler knows of its loader, and the uses of one that would lose or repeat samples."""

import weakref
from dataclasses import dataclass
from typing import Any

from seqbatch._frameworks import accelerate, dataloader, lightning, torchdata
from seqbatch._frameworks.dataloader import Call
from seqbatch._loading.samplers.run import Run


@dataclass
class Loader(accelerate.Preparation):
    """The defaults describe a plain loop over the sampler."""

    is_seen: bool = False  # it is a DataLoader, or accelerate's shard of the sampler
    predicts: bool = False  # under Lightning, whose results have no indices
    in_order: bool = True
    primed: "weakref.ref[Any] | None" = None  # began a pass only to have a state to give

    @property
    def is_unprepared(self) -> bool:
        return self.is_seen and not (self.shard or self.is_prepared or self.dispatches)


def measuring_loader(calls: list[Call]) -> Loader:
    """The loader that is asking the sampler for its length, or for an iterator."""
    found = Loader(**vars(accelerate.preparation(calls)))
    found.is_seen = found.shard is not None or dataloader.has_loader(calls)
    found.predicts = lightning.is_predicting(calls)
    return found


def starting_loader(calls: list[Call], sampler: object) -> Loader:
    """The loader that is asking the sampler for the first batch of a pass."""
    if dataloader.rebatches(calls, sampler) or torchdata.rebatches(calls, sampler):
        raise TypeError(
            "This sampler gives whole batches of indices, but was passed as sampler=. Pass it as "
            "DataLoader(dataset, batch_sampler=sampler), without batch_size."
        )
    found = measuring_loader(calls)
    found.skips |= torchdata.skips(calls)
    if (with_workers := dataloader.loader_with_workers(calls)) is not None:
        found.in_order = with_workers.in_order
    if (primed := torchdata.primed_loader(calls)) is not None:
        found.primed = weakref.ref(primed)
    return found


def refuse_wrong_skipping(has_resumed: bool, is_epoch_known: bool) -> None:
    """For a loader that resumes by throwing batches away."""
    if has_resumed:
        raise ValueError(
            "The sampler has resumed in mid-epoch, and the loader skips batches too, so unseen "
            "samples would be lost. Resume in only one way: with sampler.resume, the loader's "
            "state or skip_first_batches."
        )
    if not is_epoch_known:
        raise ValueError(
            "The loader resumes by skipping batches, but the sampler does not know the epoch, so "
            "samples could be lost and repeated. First call sampler.set_epoch(epoch) with the "
            "checkpoint's epoch, even if that is 0."
        )


def refuse_unprepared() -> None:
    raise ValueError(
        "An Accelerator is expected to shard this sampler's batches, but its loader was not "
        "prepared, so every rank would train on every sample. Loop over "
        "accelerator.prepare(loader). To shard without accelerate, pass rank and world_size, and "
        "for a loader that is not to be sharded, world_size=1."
    )


def refuse_state_out_of_order(loader: Any) -> None:
    """For a state from mid-epoch."""
    if not getattr(loader, "in_order", True) and getattr(loader, "num_workers", None) != 0:
        raise ValueError(
            "With DataLoader(in_order=False), the sampler cannot tell which batches you have used, "
            "so a state from mid-epoch would lose some samples and repeat others. Leave "
            "in_order=True, or save only at the end of an epoch."
        )


def refuse_uneven_dispatch(run: Run) -> None:
    """accelerate joins a step's batches and cuts them into equal parts, dropping the remainder."""
    table = run.epoch.table[run.start :]
    if (run.epoch.batches.sizes[table].sum(axis=1) % table.shape[1]).any():
        raise ValueError(
            "dispatch_batches=True cuts each step's batches into equal parts, and would lose "
            "samples, as the batches differ in size. Pass dispatch_batches=False."
        )
