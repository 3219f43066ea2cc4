"""Find what a batch's loss is a mean of."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seqbatch._batch.collate.collator import Collate
from seqbatch._hf.counts import (
    Count,
    count_class_weights,
    count_labels,
    count_rows,
    count_tokens,
    is_flat,
)
from seqbatch._hf.fields import collate_copies
from seqbatch._hf.trial import running
from seqbatch._hf.weights import LossShape

_FLOAT32_ERROR = 5e-6  # relative, by which a fitting count may miss the loss


class _ClassWeights(TorchFunctionMode):
    """Notes the class weights of a loss, whose mean divides by their sum."""

    found: Tensor | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (functional.cross_entropy, functional.nll_loss) and self.found is None:
            self.found = kwargs.get("weight")
        return function(*args, **kwargs)


def usual_shape(trainer: Any, collator: Collate, samples: list[Any], shifts: bool) -> LossShape:
    """That of the losses of transformers and TRL: a mean over the labels, or else the rows."""
    items = next(iter(_label_counts(trainer, collator, samples, shifts)), None)
    return LossShape(items or count_rows, items)


def find_loss_shape(trainer: Any, collator: Collate, samples: list[Any], shifts: bool) -> LossShape:
    """Each sample's loss is weighted by each likely count, to see which gives that of the batch."""
    of_labels = _label_counts(trainer, collator, samples, shifts)
    items = next(iter(of_labels), None)
    with running.running_model(trainer), running.finding_precision(trainer.model) as dtypes:
        for module in trainer.model.modules():
            module.training = False  # batch norm's statistics are no part of how a loss adds up
        together = collate_copies(collator, samples)
        parts = split_rows(together, len(samples))
        parts = parts or [collate_copies(collator, [sample]) for sample in samples]
        with _ClassWeights() as weights:
            losses = [float(running.loss_and_logits(trainer, parts[0], items)[0])]
        losses += [float(running.loss_and_logits(trainer, one, items)[0]) for one in parts[1:]]
        whole = float(running.loss_and_logits(trainer, together, items)[0])
    counts: list[Count] = [*of_labels, count_rows, *(partial(count_tokens, n) for n in (0, 1))]
    if weights.found is not None:
        counts[:0] = [partial(count_class_weights, weights.found, *one.args) for one in of_labels]
    errors = [_error(count, parts, losses, whole) for count in [*counts, None]]
    coarsest = max(torch.finfo(dtype).eps for dtype in dtypes)
    # A loss near zero has the rounding errors of larger numbers. One without labels is NaN.
    scale = abs(whole) if 0 < abs(whole) < 1 else 1
    if min(errors) * scale <= max(_FLOAT32_ERROR, 2 * coarsest):
        # Of the counts that rounding cannot tell apart, the likeliest is first.
        tie = max(3 * min(errors), 8 * torch.finfo(torch.float32).eps, coarsest / 4)
        return LossShape([*counts, None][np.flatnonzero(np.array(errors) <= tie)[0]], items)
    return LossShape(None if errors[-1] < min(errors[:-1]) else counts[0], items, adds_up=False)


def _label_counts(trainer: Any, collator: Collate, samples: list[Any], shifts: bool) -> list[Any]:
    """The ways to count a batch's labels, with the likeliest first."""
    with running.undisturbed(trainer):
        batch = collate_copies(collator, samples[-1:])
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


def split_rows(batch: Mapping[str, Any], count: int) -> list[dict[str, Any]]:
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
