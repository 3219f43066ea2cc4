"""Try a trainer's own collator before it trains, and read what it makes of samples."""

import copy
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from seqbatch._collate.collator import Collate
from seqbatch._hf.fields import AUDIO, LOSS_MASKS, mask_name
from seqbatch._hf.flat import FlatCollator
from seqbatch._internals.trainer import (
    collator_without_unused_columns,
    keep_columns,
    without_unused_columns,
)
from seqbatch._leaks import modes
from seqbatch._messages import warn
from seqbatch._sampling.base import EpochSampler
from seqbatch._sampling.samplers import BinPackSampler

_BATCHES = 8


def loading(trainer: Any, collator: Collate, columns: Iterable[str] = ()) -> tuple[Any, Collate]:
    """The dataset and collator as a training loader has them: with only the columns in use."""
    trainer, dataset = copy.copy(trainer), trainer.train_dataset
    keep_columns(trainer, columns)
    if hasattr(dataset, "column_names") and hasattr(dataset, "remove_columns"):
        return without_unused_columns(trainer, dataset), collator
    return dataset, collator_without_unused_columns(trainer, collator)


def first_sample(trainer: Any) -> Mapping[str, Any]:
    sample = trainer.train_dataset[0]
    return sample if isinstance(sample, Mapping) else {}


def input_size(batch: Any) -> int | None:
    """The steps in a batch's largest input, padding included."""
    if not isinstance(batch, Mapping):
        return None
    sizes = [value.numel() for name, value in batch.items() if mask_name(name)]
    for inputs in (batch[name] for name in AUDIO if name in batch and not sizes):
        steps = batch["attention_mask"].shape[1] if "attention_mask" in batch else inputs.shape[-1]
        sizes.append(len(inputs) * steps)
    return max(sizes, default=None)


def is_flat(trainer: Any, collator: Collate) -> bool:
    """By the batch, as the collator may be anyone's."""
    try:
        with modes.left_as_found(trainer.model):
            dataset, collator = loading(trainer, collator)
            batch = collator([dataset[0], dataset[len(dataset) - 1]])
        has_documents = "attention_mask" not in batch and (batch["position_ids"][:, 1:] == 0).any()
    except Exception:  # the trainer will meet it too, where its own traceback says more
        return isinstance(collator, FlatCollator)
    return bool(has_documents)


def warn_of_broken_cap(
    trainer: Any, sampler: EpochSampler, dataset: Any, collator: Collate
) -> None:
    """The sampler knows only the lengths that it was given."""
    planner = sampler._planner
    caps, is_in_tokens = planner.options.max_tokens, planner.cost.table is planner.lengths
    if caps is None or None in caps or not is_in_tokens or planner.lengths.dtype.kind == "f":
        return
    cap = max(filter(None, caps))
    for indices in islice(sampler.plan(0), _BATCHES):
        with modes.left_as_found(trainer.model):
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


def warn_of_unused_masks(trainer: Any, dataset: Any, collator: Collate) -> None:
    sample = first_sample(trainer)
    for name in sorted(LOSS_MASKS & sample.keys()):
        with modes.left_as_found(trainer.model):
            labels = collator([dataset[0]]).get("labels")
        trained = (labels[0, 1:] >= 0).sum() if getattr(labels, "ndim", 0) == 2 else 0
        if trained > np.count_nonzero(sample[name][1:]):
            warn(
                f"The trainer's collator does not apply {name}, so the model is trained on the "
                "prompt too. Set those labels to -100, or use hf.FlatCollator."
            )
