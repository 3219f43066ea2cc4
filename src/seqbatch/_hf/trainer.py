"""`use_sampler`, and what it shares with `batch_by_length`."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.attention import call_by_groups
from seqbatch._hf.counts import count_rows
from seqbatch._hf.fields import collate_copies, is_causal
from seqbatch._hf.flat import FLAT_COLUMNS
from seqbatch._hf.indexed import examples_of, reader
from seqbatch._hf.loader import require_fit, sampler_loader
from seqbatch._hf.log import TrainingLog
from seqbatch._hf.overrides import Overrides
from seqbatch._hf.trial.caps import makes_flat_batches, warn_of_unused_masks
from seqbatch._hf.trial.collating import own_collator
from seqbatch._hf.trial.loss import find_loss_shape
from seqbatch._hf.trial.packing import try_flat_rows
from seqbatch._hf.trial.running import undisturbed
from seqbatch._hf.trial.sampling import check_own_sampler
from seqbatch._hf.weights import LossWeights
from seqbatch._loading.samplers.base import EpochSampler

AnyTrainer = TypeVar("AnyTrainer")


def use_sampler(trainer: AnyTrainer, sampler: EpochSampler) -> AnyTrainer:
    """Train on the batches of a sampler that you have built.

    The loss is weighted so that every term counts the same, as under `batch_by_length`, and
    evaluation is unchanged. If batches are flat, a model that lets samples see each other is
    refused.

    Args:
        trainer: a `transformers.Trainer`, or one of its subclasses.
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
    check_own_sampler(host, dataset, "use_sampler")
    collator = own_collator(host)
    with undisturbed(host):
        is_flat = makes_flat_batches(collator, reader(host, dataset)([0, len(dataset) - 1]))
        columns = FLAT_COLUMNS if is_flat else ()
        read = reader(host, dataset, columns)
        first = dataset[0]
        [given] = read([0])
        examples = examples_of(read, sampler, sampler._planner.lengths)
    by_groups = is_flat and try_flat_rows(host, collator, examples.rows)
    shifts = is_causal(host.accelerator.unwrap_model(host.model))
    weights = try_loss(host, collator, examples.few, shifts, by_groups)
    warn_of_unused_masks(host, first, given, collator)
    make_loader = partial(sampler_loader, host, sampler, None, columns)
    overrides.set("data_collator", collator)
    install(
        host, overrides, make_loader, by_groups, rows_per_sample(host, collator, given), weights
    )
    return trainer


def require_trainer(trainer: Any, caller: str) -> None:
    try:
        from transformers import Trainer
    except ImportError:
        raise ImportError(
            f"seqbatch.hf.{caller} needs transformers. Run: pip install transformers accelerate"
        ) from None
    if not isinstance(trainer, Trainer):
        raise TypeError(
            f"trainer must be a transformers.Trainer, but is a {type(trainer).__name__}."
        )


def rows_per_sample(trainer: Any, collator: Collate, sample: Any) -> int:
    """The rows that the collator makes of one sample: two for a pair of answers, usually one."""
    with undisturbed(trainer), suppress(Exception):  # training will report its own errors
        batch = collate_copies(collator, [sample])
        return int(count_rows({**batch, "position_ids": None})) or 1
    return 1


def try_loss(
    trainer: Any, collator: Collate, samples: list[Any], shifts: bool, by_groups: bool
) -> LossWeights:
    find_shape = partial(find_loss_shape, trainer, collator, samples, shifts)
    if by_groups:
        find_shape = partial(call_by_groups, trainer, find_shape)
    return LossWeights(trainer, find_shape)


def install(
    trainer: Any,
    overrides: Overrides,
    make_loader: Callable[[], Any],
    by_groups: bool,
    rows: int,
    weights: LossWeights,
) -> None:
    overrides.set("get_train_dataloader", make_loader)
    TrainingLog(trainer, rows).install(overrides)
    if by_groups:
        overrides.wrap("training_step", partial(call_by_groups, trainer))
    weights.install(overrides)
