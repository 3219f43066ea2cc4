"""Find out whether a trainer depends on a sampler of its own."""

from itertools import islice
from typing import Any

import numpy as np

from seqbatch._base.messages import warn
from seqbatch._frameworks.transformers import is_overridden, own_sampler
from seqbatch._hf.trial.running import undisturbed

_DRAWS = 10_000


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
    if not is_overridden(trainer, "_get_train_sampler"):
        return None
    try:
        with undisturbed(trainer):
            draws = islice(own_sampler(trainer, dataset), _DRAWS)
            return [int(index) for draw in draws for index in np.ravel(draw)]
    except Exception:  # its own code runs
        return []
