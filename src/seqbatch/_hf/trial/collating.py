"""Choose the collators for training and evaluation, by what the trainer's own can do."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.fields import (
    collate_copies,
    is_causal,
    is_encoder_decoder,
    is_image_field,
    refuse_extra_axis,
)
from seqbatch._hf.flat import FLAT_COLUMNS, FlatAfter, FlatCollator, PaddedLikeFlat
from seqbatch._hf.padded import TokenCollator
from seqbatch._hf.repairs import PaddedAfter
from seqbatch._hf.trial.caps import makes_flat_batches


@dataclass(frozen=True)
class Collators:
    training: Collate
    evaluation: Collate
    # The columns that each reads, and that the trainer would remove as the model does not.
    training_columns: tuple[str, ...] = ()
    evaluation_columns: tuple[str, ...] = ()

    def wrapped(self, wrap: Callable[[Collate], Collate]) -> "Collators":
        return replace(self, training=wrap(self.training), evaluation=wrap(self.evaluation))


def own_collator(trainer: Any) -> Collate:
    """The trainer's, with the model where it must make the decoder's inputs."""
    own = trainer.data_collator
    # Trainer then keeps the labels from the model, which so cannot make them.
    if isinstance(own, TokenCollator) and (trainer.label_smoother or trainer.compute_loss_func):
        own = copy.copy(own)
        own._model = trainer.accelerator.unwrap_model(trainer.model)
    return own  # type: ignore[no-any-return]


def choose_collators(trainer: Any, first: Any, samples: list[Any], packed: bool) -> Collators:
    """`first` is a sample with all its fields. `samples` are as a collator gets them."""
    from transformers import DataCollatorWithPadding, DefaultDataCollator, default_data_collator

    own = own_collator(trainer)
    model = trainer.accelerator.unwrap_model(trainer.model)
    pad_token_id = _pad_token_id(trainer, model)
    if isinstance(own, FlatCollator):
        return Collators(own, PaddedLikeFlat(own, pad_token_id), FLAT_COLUMNS, FLAT_COLUMNS)
    names = first.keys() if isinstance(first, Mapping) else set()
    ours = TokenCollator(pad_token_id, model=model if is_encoder_decoder(model) else None)
    only_stacks = own is default_data_collator or type(own) is DefaultDataCollator
    is_default = only_stacks or type(own) is DataCollatorWithPadding
    needs_labels = "labels" not in names or bool(names & set(FLAT_COLUMNS))
    padded = own
    if is_default and is_causal(model) and needs_labels and not any(map(is_image_field, names)):
        padded = PaddedLikeFlat(FlatCollator(), pad_token_id)
    elif only_stacks or (is_default and (is_causal(model) or _error_of(own, samples))):
        padded = ours
    elif _error_of(own, samples) and not _error_of(PaddedAfter(own, ours), samples):
        padded = PaddedAfter(own, ours)
    columns = FLAT_COLUMNS if isinstance(padded, PaddedLikeFlat) else ()
    if not packed:
        reads_them = columns or makes_flat_batches(padded, samples)
        return Collators(padded, padded, FLAT_COLUMNS if reads_them else (), columns)
    # FlatCollator joins fields of tokens. FlatAfter also takes others, such as images.
    if is_default and not ("labels" in names and _error_of(FlatCollator(), samples)):
        return Collators(FlatCollator(), padded, FLAT_COLUMNS, columns)
    return Collators(FlatAfter(ours if is_default else own), padded, (), columns)


def require_padding(collator: Collate, samples: list[Any]) -> None:
    if (error := _error_of(collator, samples)) is None:
        return
    if isinstance(samples[0], Mapping):
        refuse_extra_axis(samples[0].get("input_ids"))
    raise ValueError(
        f"The trainer's collator cannot put samples of different lengths in a batch: {error!s:.300}"
        " Give the trainer one that pads, such as hf.TokenCollator."
    ) from error


def _pad_token_id(trainer: Any, model: Any) -> int:
    processor = trainer.processing_class
    sources = (processor, getattr(model, "config", None), getattr(processor, "tokenizer", None))
    ids = (getattr(source, "pad_token_id", None) for source in sources)
    return next((number for number in ids if isinstance(number, int) and number >= 0), 0)


def _error_of(collator: Collate, samples: list[Any]) -> Exception | None:
    try:
        collate_copies(collator, samples)
    except Exception as error:
        return error
    return None
