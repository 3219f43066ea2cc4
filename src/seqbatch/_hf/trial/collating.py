"""Choose the collators by what the trainer's own can do, and repair them to suit the model."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._batch.collate.collator import Collate
from seqbatch._hf import fields as named
from seqbatch._hf.counts import count_labels, is_flat
from seqbatch._hf.fields import (
    AUDIO,
    IGNORED,
    LOSS_MASKS,
    collate_copies,
    is_causal,
    is_encoder_decoder,
    model_of,
)
from seqbatch._hf.flat import FLAT_COLUMNS, FlatCollator, PaddedLikeFlat
from seqbatch._hf.padded import TokenCollator, decoder_inputs
from seqbatch._hf.repairs import Repaired, repaired
from seqbatch._hf.steps import pads_left
from seqbatch._hf.trial.running import gradient_at, loss_and_logits, running_model


@dataclass(frozen=True)
class Collators:
    training: Collate
    evaluation: Collate
    # The columns that each reads, and that the trainer would remove as the model does not.
    training_columns: tuple[str, ...] = ()
    evaluation_columns: tuple[str, ...] = ()

    def repaired(self, **repairs: Any) -> "Collators":
        training = repaired(self.training, **repairs)
        return replace(self, training=training, evaluation=repaired(self.evaluation, **repairs))


def own_collator(trainer: Any) -> Collate:
    """The trainer's. Ours gets the model, where it must know how that takes its inputs."""
    own = trainer.data_collator
    # With either, Trainer keeps the labels from the model, which so cannot make a decoder's inputs.
    hides_labels = trainer.label_smoother or trainer.compute_loss_func
    takes_audio = getattr(trainer.model, "main_input_name", None) in AUDIO
    if isinstance(own, TokenCollator) and (hides_labels or takes_audio):
        own = copy.copy(own)
        own._model = model_of(trainer)
    return own  # type: ignore[no-any-return]


def choose_collators(trainer: Any, first: Any, samples: list[Any], packed: bool) -> Collators:
    """`first` is a sample with all its fields. `samples` are as a collator gets them."""
    from transformers import DataCollatorWithPadding, DefaultDataCollator, default_data_collator

    own = own_collator(trainer)
    model = model_of(trainer)
    pad_token_id = _pad_token_id(trainer, model)
    if isinstance(own, FlatCollator):
        return Collators(own, PaddedLikeFlat(own, pad_token_id), FLAT_COLUMNS, FLAT_COLUMNS)
    names = set(named.names_of(first))
    ours = TokenCollator(pad_token_id, model=model if is_encoder_decoder(model) else None)
    if named.is_audio(first):
        processor = trainer.processing_class  # it or the model says whether to give a mask
        is_known = hasattr(processor, "model_input_names")
        ours = TokenCollator(processor if is_known else pad_token_id, side="right", model=model)
    only_stacks = own is default_data_collator or type(own) is DefaultDataCollator
    is_default = only_stacks or type(own) is DataCollatorWithPadding
    needs_labels = "labels" not in names or bool(names & set(FLAT_COLUMNS))
    has_images = any(map(named.is_image_field, names))
    padded = own
    if is_default and is_causal(model) and needs_labels and not has_images:
        padded = PaddedLikeFlat(FlatCollator(), pad_token_id)
    elif only_stacks or (is_default and (is_causal(model) or _error_of(own, samples))):
        padded = ours
    elif _error_of(own, samples) and not _error_of(Repaired(own, joiner=ours), samples):
        padded = Repaired(own, joiner=ours)
    columns = FLAT_COLUMNS if isinstance(padded, PaddedLikeFlat) else ()
    if not packed:
        reads_them = columns or makes_flat_batches(padded, samples)
        return Collators(padded, padded, FLAT_COLUMNS if reads_them else (), columns)
    # FlatCollator joins fields of tokens. After a collator, it also takes others, such as images.
    if is_default and not ("labels" in names and _error_of(FlatCollator(), samples)):
        return Collators(FlatCollator(), padded, FLAT_COLUMNS, columns)
    flat = Repaired(ours if is_default else own, joiner=FlatCollator())
    return Collators(flat, padded, (), columns)


def makes_flat_batches(collator: Collate, samples: list[Any]) -> bool:
    """Found by trying it, as the collator may be of any class."""
    try:
        batch = collate_copies(collator, [samples[0], samples[-1]])
        return is_flat(batch) and bool((batch["position_ids"][:, 1:] == 0).any())
    except Exception:  # the trainer will meet it too, where its own traceback says more
        return isinstance(collator, FlatCollator)


def require_padding(collator: Collate, samples: list[Any]) -> None:
    if (error := _error_of(collator, samples)) is None:
        return
    if isinstance(samples[0], Mapping):
        named.refuse_extra_axis(samples[0].get("input_ids"))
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


def padded_on_the_right(
    trainer: Any, collators: Collators, samples: list[Any], unrelated: frozenset[str]
) -> Collators:
    """With a mask too. If that cannot be had, they are unchanged."""
    model = model_of(trainer)
    turned = copy.copy(repaired(collators.training).collate)
    if hasattr(turned, "tokenizer") and pads_left(collate_copies(collators.training, samples)):
        turned.tokenizer = copy.copy(turned.tokenizer)
        turned.tokenizer.padding_side = "right"
    right = collators.repaired(collate=turned)
    batch = collate_copies(right.training, samples)
    if pads_left(batch) or "attention_mask" not in batch:
        joiner = TokenCollator(_pad_token_id(trainer, model))
        right = collators.repaired(joiner=joiner, unrelated=unrelated)
    if is_flat(batch) or _error_of(right.training, samples):
        return collators
    if is_causal(model) and getattr(trainer.args, "predict_with_generate", False):
        return replace(right, evaluation=collators.evaluation)  # prompts must end together
    return right


def with_loss_masks(
    trainer: Any, collators: Collators, first: Any, read: Callable[[Any], list[Any]]
) -> Collators:
    """`first` is a sample with all its fields. `read` gives a few, keeping some more columns."""
    names = LOSS_MASKS.intersection(named.names_of(first))
    if not getattr(trainer, "completion_only_loss", True):  # TRL's switch
        names -= {"completion_mask"}
    if not names:
        return collators
    columns = tuple(sorted(names))
    ignores_them = False
    for given, whole in zip(read(collators.training_columns), read(columns), strict=True):
        labels = collate_copies(collators.training, [given]).get("labels")
        trained = (labels[0, 1:] >= 0).sum() if getattr(labels, "ndim", 0) == 2 else 0
        ignores_them |= any(trained > np.count_nonzero(whole[name][1:]) for name in names)
    if not ignores_them:
        return collators
    masked = replace(
        collators.repaired(loss_masks=columns),
        training_columns=collators.training_columns + columns,
        evaluation_columns=collators.evaluation_columns + columns,
    )
    collate_copies(masked.training, read(masked.training_columns)[:1])  # it may have to refuse
    return masked


def with_one_start_token(trainer: Any, collators: Collators, samples: list[Any]) -> Collators:
    """Whisper's tokenizer begins each transcript with the token that the model adds too."""
    model = model_of(trainer)
    if not is_encoder_decoder(model):
        return collators
    start = getattr(model.config, "decoder_start_token_id", None)
    batch = collate_copies(collators.training, samples[-1:])
    if "decoder_input_ids" not in batch:
        batch = decoder_inputs(model, batch.get("labels"))
    inputs = batch.get("decoder_input_ids", torch.empty(0, 0))
    is_doubled = start is not None and inputs.shape[1] > 1 and (inputs[:, :2] == start).all()
    return collators.repaired(start_token=start) if is_doubled else collators


def with_next_token_labels(
    trainer: Any, collators: Collators, samples: list[Any]
) -> tuple[Collators, bool]:
    """The collators, and whether the loss shifts their labels, as most causal models do."""
    model = model_of(trainer)
    if not is_causal(model):
        return collators, False
    batches = [collate_copies(collators.training, [sample]) for sample in samples]
    batch = next(filter(_has_token_labels, reversed(batches)), None)
    is_unshifted = False
    with suppress(Exception):  # the trial of the loss reports a model that cannot run
        is_unshifted = batch is not None and _predicts_own_position(trainer, model, batch)
    if batch is None or not is_unshifted:
        return collators, True
    labels = batch["labels"]
    if ((labels == batch["input_ids"]) | (labels == IGNORED)).all():
        return collators.repaired(shifts_labels=True), False
    if is_flat(batch):
        raise ValueError(
            f"{type(model).__name__} does not shift its labels, so a flat batch would lose each "
            "sample's first one. Give the tokens themselves as labels, or use padded batches."
        )
    return collators, False


def _has_token_labels(batch: Mapping[str, Any]) -> bool:
    labels = batch.get("labels")
    inputs = batch.get("input_ids")
    if not (isinstance(labels, Tensor) and isinstance(inputs, Tensor)):
        return False
    return labels.ndim == 2 and labels.shape == inputs.shape and bool((labels != IGNORED).any())


def _predicts_own_position(trainer: Any, model: Any, batch: Any) -> bool:
    """The loss's gradient is least at the class that it wants, in any precision."""
    items = partial(count_labels, "labels", 1)
    with running_model(trainer):
        layer = model.get_output_embeddings()
        gradient = gradient_at(layer, lambda: loss_and_logits(trainer, batch, items)[0])
    labels = batch["labels"][0].to(gradient.device)
    gradient = gradient.reshape(-1, *gradient.shape[-2:])[0, -len(labels) :]  # after any prompt
    gradient = gradient[labels != IGNORED]
    at_label = gradient.gather(1, labels[labels != IGNORED, None])[:, 0]
    return bool(gradient[-1].any() and (at_label == gradient.amin(dim=1)).all())
