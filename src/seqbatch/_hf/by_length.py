"""`batch_by_length`: choose the collators, measure the data, run the trial, and then install."""

from functools import partial
from typing import Any, Literal

import numpy as np
from torch.utils.data import IterableDataset
from typing_extensions import Unpack

from seqbatch._base.arguments import require_bool
from seqbatch._frameworks.transformers import Overrides, keep_columns, require_trainer
from seqbatch._hf.batching import Batching
from seqbatch._hf.flat import FlatCollator
from seqbatch._hf.loader import IndexedData, reader
from seqbatch._hf.measure import CollatedLength, require_measurable
from seqbatch._hf.stream.data import StreamedData
from seqbatch._hf.trainer import AnyTrainer, try_training
from seqbatch._hf.trial import advice, collating
from seqbatch._hf.trial.collating import Collators, choose_collators, makes_flat_batches
from seqbatch._hf.trial.examples import Examples
from seqbatch._hf.trial.running import undisturbed
from seqbatch._loading.samplers.samplers import BatchingKeywords
from seqbatch._plan.planning import MaxTokens, Oversize

_SPREAD_SAMPLES = 16  # that choose the collator, before any length is known


class TrainerKeywords(BatchingKeywords, total=False):
    """The types of `**sampler_options`, for editors and type checkers."""

    batch_size: int | None
    oversize: Oversize | Literal["split"]
    buffer_size: int


def batch_by_length(
    trainer: AnyTrainer,
    max_tokens: MaxTokens,
    *,
    packed: bool = False,
    **sampler_options: Unpack[TrainerKeywords],
) -> AnyTrainer:
    """Train on batches of at most `max_tokens` tokens, padding included.

    It measures the trainer's own dataset or stream through its own collator, and takes its seed.
    A short trial run then mends, warns of or refuses what would train wrongly. Every loss term
    counts the same, whichever batch and step it is in. `evaluate` and `predict` keep their own,
    padded batches.

    Args:
        trainer: a `Trainer` of transformers 4.57 or later, or one of its subclasses.
        max_tokens: the cap on a batch, in place of `per_device_train_batch_size`. For an
            encoder-decoder it holds for the inputs and the labels, or is a pair of caps.
        packed: join each batch's samples into one row, for a causal language model that keeps
            them apart. By default, samples of like length are padded.
        sampler_options: for the `BucketSampler`, or if packed the `BinPackSampler`. With a stream,
            they are for the `BucketStream` or `BinPackStream`.
        batch_size: the most samples in a padded batch, as a second cap.
        seed: by default the trainer's `data_seed` or `seed`.
        oversize: what a sample over `max_tokens` gets: an "error", a batch "alone", or a "skip". A
            packed stream can also "split" it.
        buffer_size: the most samples that a stream holds.

    Returns:
        The same trainer.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2))
        >>> samples = [{"input_ids": [7] * n, "labels": [7] * n} for n in (2, 2, 2, 2, 8)]
        >>> trainer = Trainer(model, TrainingArguments("out"), train_dataset=samples)
        >>> len(batch_by_length(trainer, 8, shuffle=False).get_train_dataloader())
        2
    """
    host: Any = trainer
    require_trainer(host, "batch_by_length")
    overrides = Overrides(host)
    data = _open_data(host, max_tokens, require_bool("packed", packed), dict(sampler_options))
    with undisturbed(host):
        advice.check_own_sampler(host, data.samples, "batch_by_length")
        collators, examples = _collate_and_measure(host, data)
        collators = collating.with_one_start_token(host, collators, examples.few)
        collators, shifts = collating.with_next_token_labels(host, collators, examples.few)
        hooks = try_training(host, data.samples, collators, examples, shifts)
        if not makes_flat_batches(collators.training, examples.few):
            advice.warn_of_padded_samples(examples.few)
        if data.batching.cap is not None and data.batching.options.get("cost") is None:
            advice.warn_of_large_evaluation(host, collators.evaluation, data.batching.cap)

    # The trainer's own collator is looked up later, as the user may replace it.
    is_own = collators.training is collators.evaluation is host.data_collator
    training = None if is_own else collators.training
    make_loader = data.loader_maker(training, collators.training_columns, overrides)
    keep_columns(host, collators.evaluation_columns)
    data.batching.let_trainer_lower(host, overrides)
    overrides.install(collators.evaluation, make_loader, hooks)
    return trainer


def _open_data(
    trainer: Any, max_tokens: MaxTokens, packed: bool, options: dict[str, Any]
) -> IndexedData | StreamedData:
    args = trainer.args
    packed = packed or isinstance(trainer.data_collator, FlatCollator)
    seed = args.seed if args.data_seed is None else args.data_seed
    if isinstance(trainer.train_dataset, IterableDataset):
        return StreamedData(trainer, Batching(max_tokens, packed, options), seed)
    return IndexedData(trainer, Batching(max_tokens, packed, {"seed": seed, **options}))


def _collate_and_measure(
    trainer: Any, data: IndexedData | StreamedData
) -> tuple[Collators, Examples]:
    packed = data.batching.packed
    spread = np.unique(np.linspace(0, len(data.samples) - 1, _SPREAD_SAMPLES).astype(int)).tolist()
    first = data.samples[0]
    require_measurable(first, lambda: reader(trainer, data.samples)([0]))
    samples = reader(trainer, data.samples)(spread)
    collators = choose_collators(trainer, first, samples, packed)
    [given] = reader(trainer, data.samples, collators.training_columns)([0])
    require_measurable(first, partial(CollatedLength(collators.training, False), given))
    examples = data.measure(collators.training, collators.training_columns)
    # Choose again, as the first samples may all have had one length after truncation.
    if not packed and collators.training is trainer.data_collator:
        collators = choose_collators(trainer, first, examples.few, packed)
    if any(len(row) > 1 for row in examples.rows):
        collating.require_padding(collators.training, max(examples.rows, key=len))
    return collators, examples
