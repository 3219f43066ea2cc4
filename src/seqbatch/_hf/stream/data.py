"""A streaming `train_dataset`: build its stream and loader, and keep its place in checkpoints."""

import inspect
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks import transformers as internals
from seqbatch._frameworks.transformers import Hooks, Overrides
from seqbatch._frameworks.transformers_resume import skipping_by
from seqbatch._hf.batching import Batching
from seqbatch._hf.counts import Repeat
from seqbatch._hf.fields import unit_of
from seqbatch._hf.loader import loader_options
from seqbatch._hf.measure import CollatedLength, has_target, quickest_key
from seqbatch._hf.stream.loader import StreamLoader
from seqbatch._hf.stream.shard import peek, share_of
from seqbatch._hf.trial.examples import Examples, choose_examples
from seqbatch._loading.loops.even_steps import StatefulEvenSteps
from seqbatch._loading.loops.loss_weights import weighted_batches
from seqbatch._loading.samplers.samplers import BucketSampler
from seqbatch._loading.streams.stream import BinPackStream, BucketStream, Stream

_SAVED_AS = "seqbatch"  # among the states of callbacks, in a checkpoint's trainer_state.json
_CARRIED_OVER = ("batch_size", "buffer_size", "seed", "oversize", "cost")


class _Batches:
    """What the trainer iterates. It has no length, and counts its epochs by itself."""

    def __init__(self, loader: StreamLoader, accumulate: int) -> None:
        self.even = StatefulEvenSteps(loader, repeats=True, group=None, prefetched=0)
        self._accumulate = accumulate

    def __iter__(self) -> Iterator[Any]:
        steps = weighted_batches(self.even, lambda _: 1, self._accumulate)
        count = 0
        for batch, weight, _ in steps:
            count += 1
            yield batch if weight else Repeat(batch)
        if not internals.ends_a_short_step():
            for _ in range(-count % self._accumulate):
                yield Repeat(batch)


class StreamedData:
    def __init__(self, trainer: Any, batching: Batching, seed: int) -> None:
        self._trainer = trainer
        self._source = trainer.train_dataset
        options: dict[str, Any] = {"seed": seed, "oversize": "alone"}
        if isinstance(self._source, Stream):
            own = self._source._arguments()
            packed = batching.packed or isinstance(self._source, BinPackStream)
            batching = replace(batching, packed=packed)
            options |= {name: own[name] for name in _CARRIED_OVER if own.get(name) is not None}
            self._source = own["source"]
            if batching.max_tokens is None:
                batching = replace(batching, max_tokens=own["max_tokens"])
            if packed:
                options.pop("batch_size", None)
        self.batching = replace(batching, options=options | batching.options)
        self._kind: Any = BinPackStream if batching.packed else BucketStream
        self._check_arguments()
        self._peek = peek(self._source, trainer.args)
        self.samples = self._peek.samples

    def _check_arguments(self) -> None:
        trainer = self._trainer
        of_samplers = inspect.signature(BucketSampler).parameters.keys()
        needs_index = of_samplers - inspect.signature(BucketStream).parameters.keys()
        options = dict(self.batching.options)
        for name in sorted(needs_index & options.keys()):
            if (value := options.pop(name)) is not None and value is not False:
                raise TypeError(
                    f"{name} needs a dataset with an index, but trainer.train_dataset is a stream. "
                    "Leave it out, or load the data without streaming."
                )
        self.batching = replace(self.batching, options=options)
        if trainer.args.max_steps <= 0:
            raise ValueError(
                "A stream's number of batches is not known up front. Set max_steps in the "
                "TrainingArguments."
            )
        if internals.data_parallel_size(trainer) != trainer.args.world_size:
            raise ValueError(
                "A stream cannot be batched under tensor parallelism. Load the data "
                "without streaming."
            )

    def measure(self, collator: Collate, columns: tuple[str, ...]) -> Examples:
        """The first samples stand for all. They are repeated until they fill a batch."""
        trainer = self._trainer
        _, collate = internals.loading(trainer, self._source, collator, columns)
        _, strip = internals.loading(trainer, self._source, list, columns)
        collated = CollatedLength(collate, has_target(trainer, self.samples[0]))
        self._key = quickest_key(self.samples, collated)
        lengths = np.array([self._key(sample) for sample in self.samples])
        many = np.tile(lengths, (trainer.args.per_device_train_batch_size, 1))
        self.batching = self.batching.with_a_cap(trainer, many, unit_of(self.samples[0]))
        copies = math.ceil((self.batching.cap or 1) / max(lengths[:, 0].sum(), 1))
        batches = list(self._stream(self.samples * min(copies, 256), self.batching))
        if not batches:
            raise ValueError(
                f"The stream's first {len(self.samples)} samples are all over max_tokens. Raise it."
            )
        samples = list(chain.from_iterable(batches))
        indices = np.split(np.arange(len(samples)), np.cumsum([len(one) for one in batches[:-1]]))
        return choose_examples(
            lambda some: strip([samples[index] for index in some]),
            np.array([self._key(sample) for sample in samples]),
            [one.tolist() for one in indices],
        )

    def install(self, overrides: Overrides) -> Hooks:
        overrides.wrap("train", self._train)
        return {"save": self._save_checkpoint}

    def _train(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        with skipping_by(self._trainer, self._resume):
            return inner(*arguments, **options)

    def _stream(self, source: Any, batching: Batching) -> Any:
        options = {"key": self._key, **batching.options}
        return self._kind(source, max_tokens=batching.max_tokens, world_size=1, **options)

    def loader(self, collator: Collate, columns: tuple[str, ...]) -> _Batches:
        trainer = self._trainer
        args = trainer.args
        source = share_of(self._source, self._peek, args)
        stream = self._stream(source, self.batching.as_lowered(trainer))
        _, collate = internals.loading(trainer, self._source, collator, columns)
        seed = f"{self.batching.options['seed']} {args.process_index}"
        loader = StreamLoader(stream, collate, seed, loader_options(args))
        return _Batches(loader, args.gradient_accumulation_steps)

    def _save_checkpoint(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        batches = self._trainer.callback_handler.train_dataloader
        if isinstance(batches, _Batches):
            self._trainer.state.stateful_callbacks[_SAVED_AS] = batches.even.state_dict()
        return inner(*arguments, **options)

    def _resume(self, dataloader: _Batches, num_batches: int) -> _Batches:
        state = self._trainer.state.stateful_callbacks.get(_SAVED_AS)
        if state is None:
            raise ValueError(
                "The checkpoint has no place in the stream, as it was saved without "
                "batch_by_length. Set ignore_data_skip=True to begin the data again."
            )
        dataloader.even.load_state_dict(state)
        return dataloader
