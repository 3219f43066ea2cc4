"""A `train_dataset` with an index: its samples, its sampler and its loader."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import Hooks, Overrides, loading
from seqbatch._hf.batching import Batching
from seqbatch._hf.fields import AUDIO, unit_of
from seqbatch._hf.measure import CollatedLength, has_label_sequence, has_target, measure
from seqbatch._hf.repairs import FixedShapes, repaired
from seqbatch._hf.resume import Checkpoints
from seqbatch._hf.trial.checks import refuse_broken_cap
from seqbatch._hf.trial.examples import Examples, choose_examples
from seqbatch._hf.trial.running import undisturbed
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._plan.lengths import as_lengths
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
    trainer: Any, sampler: EpochSampler, collator: Collate, columns: Iterable[str]
) -> Any:
    require_fit(trainer, sampler)
    dataset, collate = loading(trainer, trainer.train_dataset, collator, columns)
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


class IndexedData:
    """A dataset, and a sampler for it that the user has built."""

    def __init__(self, trainer: Any, sampler: Any) -> None:
        self._trainer = trainer
        self._sampler = sampler
        self._checks_cap = True  # as we have not measured its lengths
        self.samples = trainer.train_dataset

    def measure(self, collator: Collate, columns: tuple[str, ...]) -> Examples:
        return self._examples(collator, columns, self._sampler._planner.lengths)

    def _examples(self, collator: Collate, columns: tuple[str, ...], lengths: Array) -> Examples:
        """They come from a plan for one process, so that all ranks agree."""
        trainer = self._trainer
        require_fit(trainer, self._sampler)
        self._check_cap(collator, columns)
        plan = plan_of(make_schedule(self._sampler._planner, 1), 0, 0)
        return choose_examples(reader(trainer, self.samples, columns), lengths, plan)

    def _check_cap(self, collator: Collate, columns: tuple[str, ...]) -> None:
        trainer = self._trainer
        if self._checks_cap:
            dataset, collate = loading(trainer, trainer.train_dataset, collator, columns)
            refuse_broken_cap(trainer, self._sampler, dataset, collate)

    def install(self, overrides: Overrides) -> Hooks:
        self._checkpoints = Checkpoints(self._trainer, overrides)
        return self._checkpoints.hooks()

    def loader(self, collator: Collate, columns: tuple[str, ...]) -> Any:
        if self._trainer.train_dataset is not self.samples:  # it may have been shuffled since
            require_fit(self._trainer, self._sampler)
            self._checks_cap = True
            self._check_cap(collator, columns)
        sampler, collator = self._for_this_run(collator)
        self._checkpoints.latest = sampler
        return sampler_loader(self._trainer, sampler, collator, columns)

    def _for_this_run(self, collator: Collate) -> tuple[EpochSampler, Collate]:
        return self._sampler, collator


class MeasuredData(IndexedData):
    """A dataset that `batch_by_length` builds a sampler for. Without `lengths`, it is measured."""

    def __init__(self, trainer: Any, batching: Batching, lengths: Any) -> None:
        super().__init__(trainer, None)
        self.batching = batching
        if not (count := count_samples(self.samples)):
            raise ValueError("trainer.train_dataset has no samples.")
        self._given = None if lengths is None else as_lengths(lengths)
        if self._given is not None and len(self._given) != count:
            raise ValueError(
                f"lengths has {len(self._given):,} entries, but trainer.train_dataset has "
                f"{count:,} samples. Pass one length for each sample, in the dataset's order."
            )
        self._checks_cap = lengths is not None and batching.max_tokens is not None
        self._has_shapes = batching.options.get("shapes") is not None
        if self._has_shapes and batching.packed:
            raise TypeError("shapes is for padded batches. Leave out shapes, or packed=True.")

    def measure(self, collator: Collate, columns: tuple[str, ...]) -> Examples:
        trainer = self._trainer
        first = self.samples[0]
        with_labels = has_target(trainer, first) or (self._has_shapes and has_label_sequence(first))
        if (lengths := self._given) is None:
            dataset, collate = loading(trainer, self.samples, collator, columns)
            lengths = measure(dataset, CollatedLength(collate, with_labels))
        self._lengths = lengths
        if self._has_shapes:  # one width for a source and its target, but not for a transcript
            is_text = has_target(trainer, first) and not any(name in first for name in AUDIO)
            self._lengths = lengths.max(axis=1) if is_text else lengths[:, 0]
        self.batching = self.batching.with_a_cap(trainer, self._lengths, unit_of(first))
        self._sampler = self.batching.sampler(self._lengths)
        examples = self._examples(collator, columns, lengths)
        self._extremes = examples.extremes
        return examples

    def _for_this_run(self, collator: Collate) -> tuple[EpochSampler, Collate]:
        trainer = self._trainer
        batching = self.batching.as_lowered(trainer)
        sampler = self._sampler if batching is self.batching else batching.sampler(self._lengths)
        if self._has_shapes:
            with undisturbed(trainer):
                shapes = FixedShapes(collator, self._extremes, sampler.shapes)
            collator = repaired(collator, shapes=shapes)
        return sampler, collator
