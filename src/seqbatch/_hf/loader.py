"""A `train_dataset` with an index: its samples, its sampler and its loader."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import Overrides, loading
from seqbatch._hf.batching import Batching
from seqbatch._hf.fields import AUDIO, is_encoder_decoder
from seqbatch._hf.measure import CollatedLength, has_label_sequence, measure
from seqbatch._hf.repairs import FixedShapes, repaired
from seqbatch._hf.trial.advice import warn_of_broken_cap
from seqbatch._hf.trial.examples import Examples, choose_examples
from seqbatch._hf.trial.running import undisturbed
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.samplers.samplers import BinPackSampler, BucketSampler
from seqbatch._plan.planning import make_schedule
from seqbatch._plan.schedule import plan_of
from seqbatch._samples.reading import count_samples

Read = Callable[[list[int]], list[Any]]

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
    if hasattr(prepared.batch_sampler, "even_batches"):
        prepared.batch_sampler.even_batches = False  # or an unshuffled epoch would end in repeats
    return loader


def reader(trainer: Any, dataset: Any, columns: Iterable[str] = ()) -> Read:
    """From indices to those samples as a collator gets them, without the unused columns."""
    samples, strip = loading(trainer, dataset, list, columns)
    return lambda indices: strip([samples[index] for index in indices])


def examples_of(read: Read, sampler: EpochSampler, lengths: Array) -> Examples:
    """The trial's samples. They come from a plan for one process, so that all ranks agree."""
    return choose_examples(read, lengths, plan_of(make_schedule(sampler._planner, 1), 0, 0))


class IndexedData:
    """A dataset that `batch_by_length` measures, and builds a sampler for."""

    def __init__(self, trainer: Any, batching: Batching) -> None:
        self._trainer = trainer
        self.batching = batching
        self.samples = trainer.train_dataset
        if not count_samples(self.samples):
            raise ValueError("trainer.train_dataset has no samples.")
        self._has_shapes = batching.options.get("shapes") is not None
        if self._has_shapes and batching.packed:
            raise TypeError("shapes is for padded batches. Leave out shapes, or packed=True.")

    def measure(self, collator: Collate, columns: tuple[str, ...]) -> Examples:
        trainer = self._trainer
        first = self.samples[0]
        has_target = is_encoder_decoder(trainer.model) and has_label_sequence(first)
        with_labels = has_target or (self._has_shapes and has_label_sequence(first))
        dataset, collate = loading(trainer, self.samples, collator, columns)
        lengths = measure(dataset, CollatedLength(collate, with_labels))
        self._lengths = lengths
        if self._has_shapes:  # one width for a source and its target, but not for a transcript
            is_text = has_target and not any(name in first for name in AUDIO)
            self._lengths = lengths.max(axis=1) if is_text else lengths[:, 0]
        self._sampler = self._make_sampler(self.batching)
        require_fit(trainer, self._sampler)
        examples = examples_of(reader(trainer, self.samples, columns), self._sampler, lengths)
        self._extremes = examples.extremes
        return examples

    def loader_maker(
        self, collator: Collate | None, columns: tuple[str, ...], overrides: Overrides
    ) -> Callable[[], Any]:
        return partial(self._loader, collator, columns)

    def _make_sampler(self, batching: Batching) -> Any:
        kind: Any = BinPackSampler if batching.packed else BucketSampler
        return kind(np.asarray(self._lengths), max_tokens=batching.max_tokens, **batching.options)

    def _loader(self, collator: Collate | None, columns: tuple[str, ...]) -> Any:
        trainer = self._trainer
        batching = self.batching.as_lowered(trainer)
        sampler = self._sampler if batching is self.batching else self._make_sampler(batching)
        if self._has_shapes:
            collator = collator or trainer.data_collator
            with undisturbed(trainer):
                shapes = FixedShapes(collator, self._extremes, sampler.shapes)
            collator = repaired(collator, shapes=shapes)
        return sampler_loader(trainer, sampler, collator, columns)
