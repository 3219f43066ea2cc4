"""`use_sampler`, and the part of the trial that it shares with `batch_by_length`."""

from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from seqbatch._frameworks.transformers import Hooks, Overrides, require_trainer
from seqbatch._hf.attention import call_by_groups
from seqbatch._hf.counts import count_rows
from seqbatch._hf.fields import collate_copies, is_causal
from seqbatch._hf.flat import FLAT_COLUMNS
from seqbatch._hf.loader import examples_of, reader, require_fit, sampler_loader
from seqbatch._hf.log import TrainingLog
from seqbatch._hf.trial import advice
from seqbatch._hf.trial.collating import Collators, makes_flat_batches, own_collator
from seqbatch._hf.trial.examples import Examples
from seqbatch._hf.trial.loss import find_loss_shape
from seqbatch._hf.trial.packing import try_flat_rows
from seqbatch._hf.trial.running import undisturbed
from seqbatch._hf.weights import LossWeights
from seqbatch._loading.samplers.base import EpochSampler

AnyTrainer = TypeVar("AnyTrainer")


def use_sampler(trainer: AnyTrainer, sampler: EpochSampler) -> AnyTrainer:
    """Train on the batches of a sampler that you have built.

    The loss is weighted so that every term counts the same, as under `batch_by_length`, and
    evaluation is unchanged. If batches are flat, a model that lets samples see each other is
    refused.

    Args:
        trainer: a `Trainer` of transformers 4.57 or later, or one of its subclasses.
        sampler: a `BucketSampler` or `BinPackSampler` for `trainer.train_dataset`, without `rank`
            and `world_size`. Its caps replace `per_device_train_batch_size`.

    Returns:
        The same trainer.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        >>> from seqbatch import BucketSampler, hf
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2))
        >>> samples = [{"input_ids": [7] * n, "labels": [7] * n} for n in (2, 2, 2, 2, 8)]
        >>> trainer = Trainer(model, TrainingArguments("out"), hf.TokenCollator(0), samples)
        >>> sampler = BucketSampler.from_dataset(samples, max_tokens=8, shuffle=False)
        >>> len(use_sampler(trainer, sampler).get_train_dataloader())
        2
    """
    host: Any = trainer
    require_trainer(host, "use_sampler")
    if not isinstance(sampler, EpochSampler):
        raise TypeError(
            f"sampler must be a BucketSampler or BinPackSampler, but is a {type(sampler).__name__}."
        )
    overrides = Overrides(host)
    dataset = host.train_dataset
    require_fit(host, sampler)
    collator = own_collator(host)
    with undisturbed(host):
        advice.check_own_sampler(host, dataset, "use_sampler")
        is_flat = makes_flat_batches(collator, reader(host, dataset)([0, len(dataset) - 1]))
        columns = FLAT_COLUMNS if is_flat else ()
        examples = examples_of(reader(host, dataset, columns), sampler, sampler._planner.lengths)
        collators = Collators(collator, collator, columns)
        shifts = is_causal(host.accelerator.unwrap_model(host.model))
        hooks = try_training(host, dataset, collators, examples, shifts)
    overrides.install(collator, partial(sampler_loader, host, sampler, None, columns), hooks)
    return trainer


def try_training(
    trainer: Any, dataset: Any, collators: Collators, examples: Examples, shifts: bool
) -> list[Hooks]:
    """Try the model and the loss on the training batches, and give the hooks that they need."""
    collator = collators.training
    [given] = reader(trainer, dataset, collators.training_columns)([0])
    rows = 1  # that the collator makes of one sample: two for a pair of answers
    with suppress(Exception):  # training will report its own errors
        rows = int(count_rows({**collate_copies(collator, [given]), "position_ids": None})) or 1
    hooks: list[Hooks] = []
    find_shape = partial(find_loss_shape, trainer, collator, examples.few, shifts)
    is_flat = makes_flat_batches(collator, examples.few)
    if is_flat and try_flat_rows(trainer, collator, examples.rows):
        find_shape = partial(call_by_groups, trainer, find_shape)
        hooks.append({"batch": partial(call_by_groups, trainer)})
    hooks.append(LossWeights(trainer, find_shape).hooks())
    hooks.append(TrainingLog(trainer, rows).hooks())  # last, so the weights have connected ranks
    advice.warn_of_unused_masks(dataset[0], given, collator)
    return hooks
