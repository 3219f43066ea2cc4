"""Find out what the model does with its labels, and mend the collators where that is wrong."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqbatch._base.messages import warn
from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.counts import count_labels, is_flat
from seqbatch._hf.fields import IGNORED, collate_copies, is_causal, is_encoder_decoder
from seqbatch._hf.padded import decoder_inputs
from seqbatch._hf.repairs import ShiftedLabels, WithoutStartToken
from seqbatch._hf.trial.collating import Collators
from seqbatch._hf.trial.running import loss_and_logits, running_model, undisturbed


def with_one_start_token(trainer: Any, collators: Collators, samples: list[Any]) -> Collators:
    """Whisper's tokenizer begins each transcript with the token that the model adds too."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if not is_encoder_decoder(model):
        return collators
    start = getattr(model.config, "decoder_start_token_id", None)

    def is_doubled(collator: Collate) -> bool:
        with undisturbed(trainer):
            batch = collate_copies(collator, samples[-1:])
        if "decoder_input_ids" not in batch:
            batch = decoder_inputs(model, batch.get("labels"))
        inputs = batch.get("decoder_input_ids", torch.empty(0, 0))
        return bool(inputs.shape[1] > 1 and (inputs[:, :2] == start).all())

    if start is None or not is_doubled(collators.training):
        return collators
    repaired = collators.wrapped(partial(WithoutStartToken, start_token=start))
    if is_doubled(repaired.training):
        warn(
            f"The decoder gets its start token, {start}, twice: the model adds it, and the labels "
            "begin with it. Take it off the labels in the trainer's collator."
        )
        return collators
    return repaired


def with_next_token_labels(
    trainer: Any, collators: Collators, samples: list[Any]
) -> tuple[Collators, bool]:
    """The collators, and whether the loss shifts their labels, as most causal models do."""
    model = trainer.accelerator.unwrap_model(trainer.model)
    if not is_causal(model):
        return collators, False
    with undisturbed(trainer):
        batches = [collate_copies(collators.training, [sample]) for sample in samples]
    batch = next(filter(_has_token_labels, reversed(batches)), None)
    is_unshifted = False
    with suppress(Exception):  # the trial of the loss reports a model that cannot run
        is_unshifted = batch is not None and _predicts_own_position(trainer, model, batch)
    if batch is None or not is_unshifted:
        return collators, True
    labels = batch["labels"]
    if ((labels == batch["input_ids"]) | (labels == IGNORED)).all():
        return collators.wrapped(ShiftedLabels), False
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
    scores: list[Tensor] = []

    def keep(_: Any, __: Any, output: Tensor) -> Tensor:
        scores.append(output.detach().requires_grad_())
        return scores[-1].clone()

    with (
        running_model(trainer),
        model.get_output_embeddings().register_forward_hook(keep),
        torch.enable_grad(),
    ):
        loss = loss_and_logits(trainer, batch, partial(count_labels, "labels", 1))[0]
        [gradient] = torch.autograd.grad(loss, scores[0])
    labels = batch["labels"][0].to(gradient.device)
    gradient = gradient.reshape(-1, *gradient.shape[-2:])[0, -len(labels) :]  # after any prompt
    gradient = gradient[labels != IGNORED]
    at_label = gradient.gather(1, labels[labels != IGNORED, None])[:, 0]
    return bool(gradient[-1].any() and (at_label == gradient.amin(dim=1)).all())
