"""Tell the user of batches that they would not expect: reordered, too large, or with prompts."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from seqbatch._base.messages import warn
from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import is_overridden, loading, own_sampler_maker
from seqbatch._hf.fields import LOSS_MASKS, collate_copies
from seqbatch._hf.measure import CollatedLength, measure
from seqbatch._hf.trial.running import undisturbed
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.samplers.samplers import BinPackSampler
from seqbatch._samples.values import shape_of

_DRAWS = 10_000
_BATCHES = 8
_EVALUATION_FACTOR = 2  # without gradients, this many times the cap takes about a step's memory


def check_own_sampler(trainer: Any, dataset: Any, caller: str) -> None:
    """Refuse a trainer whose loss needs its own batches, and warn if any sampler is replaced."""
    name = type(trainer).__name__
    reason = None
    if "no_duplicates" in str(getattr(trainer.args, "batch_sampler", "")).lower():
        reason = "keeps duplicates apart, by no_duplicates"
    draws = _own_draws(trainer, dataset)
    if draws is not None and len(np.unique(draws)) < len(draws):
        reason = "repeats samples"
    if reason:
        raise TypeError(
            f"{name} depends on its own sampler, which {reason}, so {caller} would train it "
            "wrongly. Keep its own batches; or if it only draws by weight, remove it and give "
            "weights= to seqbatch."
        )
    replaced = None
    if getattr(trainer.args, "train_sampling_strategy", None) == "sequential":
        replaced = 'order, which train_sampling_strategy="sequential" asks for'
    elif draws is not None:
        replaced = "sampler"
    elif is_overridden(trainer, "get_train_dataloader"):
        replaced = "get_train_dataloader"
    if replaced:
        warn(
            f"{caller} replaces {name}'s own {replaced}. If its loss depends on which samples "
            "share a batch, or on their order, keep its own batches."
        )


def _own_draws(trainer: Any, dataset: Any) -> list[int] | None:
    """None if it samples as `Trainer` does, and empty if its sampler cannot be tried."""
    if (make_sampler := own_sampler_maker(trainer)) is None:
        return None
    try:
        draws = islice(make_sampler(dataset), _DRAWS)
        return [int(index) for draw in draws for index in np.ravel(draw)]
    except Exception:  # its own code runs
        return []


def warn_of_broken_cap(
    trainer: Any, sampler: EpochSampler, dataset: Any, collator: Collate
) -> None:
    """Collate the first batches, as they may be larger than the sampler's lengths say."""
    planner = sampler._planner
    caps = planner.options.max_tokens
    is_in_tokens = planner.cost.table is planner.lengths and planner.lengths.dtype.kind != "f"
    if caps is None or None in caps or not is_in_tokens:
        return
    cap = max(filter(None, caps))
    for indices in islice(sampler.plan(0), _BATCHES):
        with undisturbed(trainer):
            batch = collator([dataset[index] for index in indices])
        if not isinstance(batch, Mapping) or "input_ids" not in batch or len(indices) == 1:
            continue
        ids = batch["input_ids"]
        mask = batch.get("attention_mask", torch.ones_like(ids)).flatten(0, -2)
        if (size := len(mask) * int(mask.sum(dim=1).max())) <= cap:  # multiple_of is outside it
            continue
        cause = "its lengths are not this dataset's, as after a shuffle or filter"
        if len(mask) > len(indices):
            cause = "the collator makes several rows of each sample"
        elif isinstance(sampler, BinPackSampler) and len(mask) > 1:
            cause = "BinPackSampler is for flat batches, and this collator pads"
        warn(
            f"A batch has {size:,} tokens, over the sampler's max_tokens={cap}: {cause}. Use "
            f"hf.batch_by_length(trainer, {cap}), which measures what reaches the model."
        )
        return


def warn_of_large_evaluation(trainer: Any, collator: Collate, cap: float) -> None:
    """Evaluation batches by count, so it may run out of memory long after training has begun."""
    given = trainer.eval_dataset
    count = trainer.args.eval_batch_size
    largest = 0
    longest = 0
    for dataset in given.values() if isinstance(given, Mapping) else [given]:
        if dataset is None or isinstance(dataset, IterableDataset):
            continue
        with suppress(Exception):  # evaluation will report its own errors
            samples, collate = loading(trainer, dataset, collator)
            lengths = measure(samples, CollatedLength(collate, with_labels=False))
            longest = max(longest, int(lengths.max()))
            largest = max(largest, int(lengths.max()) * min(count, len(lengths)))
    if count > 1 and largest > _EVALUATION_FACTOR * cap:
        warn(
            f"Evaluation keeps its own batches, of up to {largest:,} tokens, while training has at "
            f"most {cap:,}. To stay within that, set per_device_eval_batch_size="
            f"{max(int(cap // longest), 1)}."
        )


def warn_of_unused_masks(first: Any, given: Any, collator: Collate) -> None:
    """`first` is a sample with all its fields, and `given` the same as the collator gets it."""
    for name in sorted(LOSS_MASKS & first.keys()) if isinstance(first, Mapping) else ():
        labels = collate_copies(collator, [given]).get("labels")
        trained = (labels[0, 1:] >= 0).sum() if getattr(labels, "ndim", 0) == 2 else 0
        if trained > np.count_nonzero(first[name][1:]):
            warn(
                f"The trainer's collator does not apply {name}, so the model is trained on the "
                "prompt too. Set those labels to -100, or use hf.FlatCollator."
            )


def warn_of_padded_samples(samples: list[Any]) -> None:
    texts = [one for one in samples if isinstance(one, Mapping) and "input_ids" in one]
    masks = [one.get("attention_mask", ()) for one in texts]
    if any(len(shape_of(mask) or ()) == 1 and 0 in mask for mask in masks):
        warn(
            "The samples are padded already, so batching by length cannot save that padding. "
            "Tokenize them without padding."
        )
