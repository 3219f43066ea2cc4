"""A `train_dataset` with an index: measure it, and build its sampler."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import loading
from seqbatch._hf.batching import Batching
from seqbatch._hf.fields import AUDIO, is_encoder_decoder
from seqbatch._hf.loader import require_fit, sampler_loader
from seqbatch._hf.measure import CollatedLength, has_label_sequence, measure
from seqbatch._hf.overrides import Overrides
from seqbatch._hf.shapes import FixedShapes
from seqbatch._hf.trial.examples import Examples, choose_examples
from seqbatch._hf.trial.running import undisturbed
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.samplers.samplers import BinPackSampler, BucketSampler
from seqbatch._plan.planning import make_schedule
from seqbatch._plan.schedule import plan_of
from seqbatch._samples.reading import count_samples

Read = Callable[[list[int]], list[Any]]


def reader(trainer: Any, dataset: Any, columns: Iterable[str] = ()) -> Read:
    """From indices to those samples as a collator gets them, without the unused columns."""
    samples, strip = loading(trainer, dataset, list, columns)
    return lambda indices: strip([samples[index] for index in indices])


def examples_of(read: Read, sampler: EpochSampler, lengths: Array) -> Examples:
    """The trial's samples. They come from a plan for one process, so that all ranks agree."""
    return choose_examples(read, lengths, plan_of(make_schedule(sampler._planner, 1), 0, 0))


class IndexedData:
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
            unshaped = collator or trainer.data_collator
            with undisturbed(trainer):
                collator = FixedShapes(unshaped, self._extremes, sampler.shapes)
        return sampler_loader(trainer, sampler, collator, columns)
