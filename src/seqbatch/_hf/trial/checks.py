"""Refuse a trainer or a sampler whose batches would be wrong, whatever the model does."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from seqbatch._base.messages import warn
from seqbatch._batch.collate.collator import Collate
from seqbatch._frameworks.transformers import is_overridden, own_sampler_maker
from seqbatch._hf.trial.running import undisturbed
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.samplers.samplers import BinPackSampler
from seqbatch._plan.planning import make_schedule
from seqbatch._plan.schedule import plan_of
from seqbatch._samples.values import shape_of

_DRAWS = 10_000
_SHUFFLED = 8  # samples. A shuffle of so few may leave them in order by chance.
_BATCHES = 2


def refuse_split_batches(trainer: Any) -> None:
    """Each device would take the mean of its own part of a batch, which we cannot weight."""
    if trainer.args.n_gpu > 1:
        raise ValueError(
            "On several GPUs in one process, Trainer splits each batch with nn.DataParallel, and "
            "counts unequal parts the same. Launch with torchrun, or set CUDA_VISIBLE_DEVICES to "
            "one GPU."
        )
    config = getattr(trainer.accelerator, "parallelism_config", None)
    if any(getattr(config, name, False) for name in ("cp_enabled", "sp_enabled")):
        raise ValueError(
            "Under context or sequence parallelism, each rank has a part of every sample, and we "
            "cannot weight those parts. Turn it off, or keep the trainer's own batches."
        )


def check_own_sampler(trainer: Any, dataset: Any, caller: str) -> None:
    """Refuse a trainer that depends on its own batches."""
    name = type(trainer).__name__
    draws = _own_draws(trainer, dataset)
    if reason := _reason_for_own_batches(trainer, dataset, draws):
        raise TypeError(
            f"{name} depends on its own sampler, which {reason}, so {caller} would train it "
            "wrongly. Keep its own batches. If its loss does not need them, let it shuffle as "
            "Trainer does by default, and give any sampling weights to seqbatch as weights=."
        )
    has_own_loader = is_overridden(trainer, "get_train_dataloader")
    # We know what that of sentence-transformers does, from its batch_sampler.
    if draws is not None or (has_own_loader and not hasattr(trainer.args, "batch_sampler")):
        replaced = "get_train_dataloader" if draws is None else "sampler"
        warn(
            f"{caller} replaces {name}'s own {replaced}. The batches now come from its "
            "train_dataset and data_collator."
        )


def _reason_for_own_batches(trainer: Any, dataset: Any, draws: list[int] | None) -> str | None:
    kind = getattr(trainer.args, "batch_sampler", "batch_sampler")  # of sentence-transformers
    if (kind := getattr(kind, "value", kind)) != "batch_sampler":
        return f"chooses the samples of a batch by {kind}"
    if getattr(trainer.args, "train_sampling_strategy", None) == "sequential":
        return 'keeps the order, by train_sampling_strategy="sequential"'
    if not draws:
        return None
    if len(set(draws)) < len(draws):
        return "repeats samples"
    if len(draws) < min(len(dataset), _DRAWS):
        return "leaves samples out"
    return "keeps the order" if len(draws) > _SHUFFLED and draws == sorted(draws) else None


def _own_draws(trainer: Any, dataset: Any) -> list[int] | None:
    """None if it samples as `Trainer` does, and empty if its sampler cannot be tried."""
    if (make_sampler := own_sampler_maker(trainer)) is None:
        return None
    try:
        draws = islice(make_sampler(dataset), _DRAWS)
        return [int(index) for draw in draws for index in np.ravel(draw)]
    except Exception:  # its own code runs
        return []


def refuse_broken_cap(trainer: Any, sampler: EpochSampler, dataset: Any, collator: Collate) -> None:
    """Collate some batches, as they may be larger than the user's lengths say."""
    planner = sampler._planner
    caps = planner.options.max_tokens
    is_in_tokens = planner.cost.table is planner.lengths and planner.lengths.dtype.kind != "f"
    if caps is None or None in caps or not is_in_tokens:
        return
    cap = max(filter(None, caps))
    plan = list(plan_of(make_schedule(planner, 1), 0, 0))  # the same on all ranks
    for indices in (max(plan, key=len), *plan[:_BATCHES]):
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
        raise ValueError(
            f"A batch has {size:,} tokens, over the sampler's max_tokens={cap}: {cause}. Use "
            f"hf.batch_by_length(trainer, {cap}) without lengths, which measures what reaches the "
            "model."
        )


def warn_of_padded_samples(samples: list[Any]) -> None:
    texts = [one for one in samples if isinstance(one, Mapping) and "input_ids" in one]
    masks = [one.get("attention_mask", ()) for one in texts]
    if any(len(shape_of(mask) or ()) == 1 and 0 in mask for mask in masks):
        warn(
            "The samples are padded already, so batching by length cannot save that padding. "
            "Tokenize them without padding."
        )
