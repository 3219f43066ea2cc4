"""`use_sampler`, and the steps that it shares with `batch_by_length`."""

from functools import partial
from typing import Any, TypeVar

import numpy as np

from seqbatch._base.arguments import require_bool
from seqbatch._frameworks.transformers import (
    Overrides,
    is_overridden,
    keep_columns,
    require_trainer,
)
from seqbatch._hf.fields import has_inputs, names_of
from seqbatch._hf.flat import FLAT_COLUMNS
from seqbatch._hf.loader import IndexedData, reader, require_fit
from seqbatch._hf.trial import checks
from seqbatch._hf.trial.collating import (
    Collators,
    makes_flat_batches,
    own_collator,
    with_loss_masks,
)
from seqbatch._hf.trial.running import undisturbed
from seqbatch._hf.trial.trial import Trial
from seqbatch._loading.samplers.base import EpochSampler

AnyTrainer = TypeVar("AnyTrainer")

_SPREAD_SAMPLES = 16  # that choose the collator, before any length is known


def use_sampler(trainer: AnyTrainer, sampler: EpochSampler, *, exact: bool = True) -> AnyTrainer:
    """Train on the batches of a sampler that you have built.

    The trial run, the loss weights and resuming are as under `batch_by_length`. The trainer keeps
    its own evaluation batches, and needs a collator that suits the sampler: one that pads for a
    `BucketSampler`, and a flat one for a `BinPackSampler`. If a batch turns out to be over the
    sampler's cap, as after shuffling the dataset that was measured, that is an error.

    Args:
        trainer: a `Trainer` of transformers 4.57 or later, or one of its subclasses.
        sampler: a `BucketSampler` or `BinPackSampler` for `trainer.train_dataset`, without `rank`
            and `world_size`. Its caps replace `per_device_train_batch_size`.
        exact: as in `batch_by_length`.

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
    overrides = begin(host, "use_sampler", exact)
    if not isinstance(sampler, EpochSampler):
        raise TypeError(
            f"sampler must be a BucketSampler or BinPackSampler, but is a {type(sampler).__name__}."
        )
    require_fit(host, sampler)
    data = IndexedData(host, sampler)
    collator = own_collator(host)
    keep_texts(host, data.samples[0])
    with undisturbed(host):
        checks.check_own_sampler(host, data.samples, "use_sampler")
        read = partial(spread_of, host, data.samples)
        columns = FLAT_COLUMNS if makes_flat_batches(collator, read()) else ()
        collators = Collators(collator, collator, columns)
        collators = with_loss_masks(host, collators, data.samples[0], read)
        examples = data.measure(collators.training, collators.training_columns)
        trial = Trial(host, collators, examples, exact)
    install(host, overrides, data, trial)
    return trainer


def begin(trainer: Any, caller: str, exact: Any) -> Overrides:
    """Check the trainer, and undo what an earlier call has installed in it."""
    require_trainer(trainer, caller)
    require_bool("exact", exact)
    checks.refuse_split_batches(trainer)
    if trainer.train_dataset is None:
        raise TypeError(
            f"{caller} tries the model on samples of trainer.train_dataset, which is None. To "
            "evaluate without training, give the trainer the evaluation set as train_dataset too."
        )
    if isinstance(trainer.train_dataset, dict):
        raise TypeError(
            f"{caller} needs one dataset as trainer.train_dataset, but it is a "
            f'{type(trainer.train_dataset).__name__}. Pass one split, such as dataset["train"].'
        )
    return Overrides(trainer)


def keep_texts(trainer: Any, first: Any) -> None:
    """A trainer with a loader of its own may leave the tokenizing to its collator."""
    if not has_inputs(first) and is_overridden(trainer, "get_train_dataloader"):
        keep_columns(trainer, names_of(first))


def spread_of(trainer: Any, dataset: Any, columns: tuple[str, ...] = ()) -> list[Any]:
    """A few samples from all over the dataset, as a collator gets them."""
    indices = np.unique(np.linspace(0, len(dataset) - 1, _SPREAD_SAMPLES).astype(int))
    return reader(trainer, dataset, columns)(indices.tolist())


def install(trainer: Any, overrides: Overrides, data: Any, trial: Trial) -> None:
    collators = trial.collators
    is_own = collators.training is collators.evaluation is trainer.data_collator

    def make_loader() -> Any:
        # The trainer's own collator is looked up now, as the user may have replaced it.
        collator = trainer.data_collator if is_own else collators.training
        return data.loader(collator, collators.training_columns)

    keep_columns(trainer, collators.evaluation_columns)
    overrides.install(collators.evaluation, make_loader, [*trial.hooks, data.install(overrides)])
