"""The training loader for a dataset with an index."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import loading
from seqbatch._hf.trial.caps import warn_of_broken_cap
from seqbatch._loading.samplers.base import EpochSampler

_LOADER_OPTIONS = (
    "num_workers",
    "pin_memory",
    "persistent_workers",
    "prefetch_factor",
    "multiprocessing_context",
)


def loader_options(args: Any) -> dict[str, Any]:
    """Those of `DataLoader`, from the `TrainingArguments`."""
    from transformers.trainer_utils import seed_worker

    options = {name: getattr(args, f"dataloader_{name}", None) for name in _LOADER_OPTIONS}
    seed = partial(seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index)
    return {**options, "worker_init_fn": seed}


def require_fit(trainer: Any, sampler: EpochSampler) -> None:
    dataset = trainer.train_dataset
    expected = len(sampler._planner.lengths)
    found = len(dataset) if hasattr(dataset, "__len__") else "no length"
    if found != expected:
        raise ValueError(
            f"The sampler has {expected} lengths, but trainer.train_dataset has {found}. Build "
            "the sampler from that dataset: BucketSampler.from_dataset(dataset, key='input_ids')."
        )
    world_size = sampler._given[1]
    if (world_size or 1) > 1 or (world_size and trainer.args.world_size > 1):
        raise ValueError(
            "Trainer shards batches itself. Build the sampler without rank and world_size."
        )


def sampler_loader(
    trainer: Any, sampler: EpochSampler, collator: Collate | None, columns: Iterable[str]
) -> Any:
    """Without a `collator` for training alone, it is the one that the trainer has now."""
    require_fit(trainer, sampler)
    collator = collator or trainer.data_collator
    dataset, collate = loading(trainer, trainer.train_dataset, collator, columns)
    warn_of_broken_cap(trainer, sampler, dataset, collate)
    options = loader_options(trainer.args)
    loader = trainer.accelerator.prepare(
        DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **options)
    )
    prepared = getattr(loader, "dataloader", loader)  # on a TPU, it is wrapped once more
    if hasattr(prepared, "set_sampler"):
        prepared.set_sampler(sampler.sampler)  # so that set_epoch still arrives after a resume
    return loader
