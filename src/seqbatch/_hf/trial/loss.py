"""Find what a batch's loss is a mean of, and whether padding changes it."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.messages import warn
from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.counts import Count, count_labels, count_rows, count_tokens, is_flat
from seqbatch._hf.fields import collate_copies, name_of
from seqbatch._hf.trial import running
from seqbatch._hf.weights import LossShape

_FLOAT32_ERROR = 5e-6  # relative, by which a fitting count may miss the loss


def find_loss_shape(trainer: Any, collator: Collate, samples: list[Any], shifts: bool) -> LossShape:
    """Each sample's loss is weighted by each likely count, to see which gives that of the batch."""
    with running.undisturbed(trainer):
        each_alone = [collate_copies(collator, [sample]) for sample in samples]
    of_labels = _label_counts(trainer, each_alone[-1], shifts)
    items = next(iter(of_labels), None)
    counts: list[Count] = [
        *of_labels,
        count_rows,
        partial(count_tokens, 0),
        partial(count_tokens, 1),
    ]
    try:
        with running.running_model(trainer), running.finding_precision(trainer.model) as dtypes:
            together = collate_copies(collator, samples)
            rows = _split_rows(together, len(samples))
            parts = rows or each_alone
            losses = [float(running.loss_and_logits(trainer, one, items)[0]) for one in parts]
            whole = float(running.loss_and_logits(trainer, together, items)[0])
            leak = _effect_of_padding(trainer, rows[0], each_alone[0], items) if rows else 0.0
    except Exception as error:  # a sharded or custom model may not run outside training
        warn(
            f"Could not verify how {name_of(trainer)}'s loss adds up ({error!r:.200}), so it is "
            f"taken for a mean over the {'labels' if of_labels else 'samples'}."
        )
        return LossShape(counts[0], items)
    if leak:
        warn(
            f"Padding changes what {name_of(trainer)} gives a sample, by up to {leak:.2g}, so its "
            "results depend on the batches, as with Trainer's own. seqbatch.check_padding can "
            "name the layer at fault."
        )
    errors = [_error(count, parts, losses, whole) for count in [*counts, None]]
    coarsest = max(torch.finfo(dtype).eps for dtype in dtypes)
    if min(errors) <= max(_FLOAT32_ERROR, 2 * coarsest):
        # Of the counts that rounding cannot tell apart, the likeliest is first.
        tie = max(3 * min(errors), 8 * torch.finfo(torch.float32).eps, coarsest / 4)
        return LossShape([*counts, None][np.flatnonzero(np.array(errors) <= tie)[0]], items)
    warn(
        f"{name_of(trainer)}'s loss on a batch is no mean or sum of its samples' losses (off by "
        f"{errors[0]:.1e} of it), as with batch norm, class weights or an auxiliary loss. So an "
        "accumulated step may differ from that of one large batch."
    )
    return LossShape(None if errors[-1] < min(errors[:-1]) else counts[0], items)


def _label_counts(trainer: Any, batch: Mapping[str, Any], shifts: bool) -> list[Count]:
    """The ways to count a batch's labels, with the likeliest first."""
    names = ["shift_labels", "labels", *trainer.label_names]
    names += [name for name in batch if "label" in str(name)]
    counts: list[Count] = []
    for name in dict.fromkeys(names):
        if not (isinstance(labels := batch.get(name), Tensor) and labels.ndim):
            continue
        skips = [1, 0] if shifts else [0, 1]
        if labels.ndim == 1 or name == "shift_labels":
            skips = [0]
        counts += [partial(count_labels, name, skipped) for skipped in skips]
    return counts


def _split_rows(batch: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
    """A batch for each row, with its padding and any random masking. Empty if it has no rows."""
    fields = [name for name, value in batch.items() if isinstance(value, list) or np.ndim(value)]
    if is_flat(batch) or any(len(batch[name]) != count for name in fields):
        return []
    return [
        {**batch, **{name: batch[name][row : row + 1] for name in fields}} for row in range(count)
    ]


def _error(count: Count | None, parts: list[Any], losses: list[float], whole: float) -> float:
    """The relative error of taking the loss for a mean over `count`, or with None for a sum."""
    weights = np.array([1.0 if count is None else float(count(part)) for part in parts])
    if not weights.any():
        return 0.0 if math.isnan(whole) or not whole else math.inf
    expected = float(weights[weights > 0] @ np.array(losses)[weights > 0])
    if count is not None:
        expected /= weights.sum()
    error = abs(expected - whole) / (abs(whole) or 1)
    return math.inf if math.isnan(error) else error


def _effect_of_padding(trainer: Any, padded: Any, alone: Any, items: Count | None) -> float:
    """The most that padding changes one sample's loss or logits; 0 if that is only rounding."""
    alone = dict(alone)
    mask = padded.get("attention_mask")
    pads_left = mask is not None and mask.ndim == 2 and not mask[0, 0]

    def cropped(value: Tensor, shape: torch.Size) -> Tensor:
        return value[tuple(slice(-size, None) if pads_left else slice(size) for size in shape)]

    for name in ("input_ids", "labels"):  # so that both have one random masking
        if mask is not None and getattr(padded.get(name), "shape", None) == mask.shape:
            alone[name] = cropped(padded[name], alone[name].shape)

    def run_alone(place: int) -> Tensor:
        return running.loss_and_logits(trainer, alone, items)[place]

    found = running.loss_and_logits(trainer, padded, items)
    gaps = []
    for place, wanted in enumerate(running.loss_and_logits(trainer, alone, items)):
        real = cropped(found[place], wanted.shape)
        gaps.append(running.difference(trainer.model, real, partial(run_alone, place), wanted))
    return max(gaps)
