"""Make every loss term of an optimizer step count the same, whatever the model does about it.

Each batch's loss is computed as if that batch were a whole step on one rank. It is then multiplied
by the batch's share of the step's terms.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqbatch._hf.counts import Count, Repeat
from seqbatch._hf.overrides import Overrides, temporarily
from seqbatch._internals.trainer import is_overridden, will_divide_loss
from seqbatch._loop.loss_weights import weights_of_step
from seqbatch._messages import warn_once


@dataclass(frozen=True)
class LossShape:
    terms: Count | None  # what a batch's loss is a mean of; None if it is a sum
    items: Count | None  # what `num_items_in_batch` counts; None without labels


def items_for(trainer: Any, items: Count | None, batch: Any) -> Any:
    """`num_items_in_batch`. A model gives a mean without it, and a user's loss may divide by it."""
    is_users = is_overridden(trainer, "compute_loss") or trainer.compute_loss_func is not None
    if items is None or not is_users:
        return None
    return torch.as_tensor(items(batch)).clamp(min=1)


def loss_as_whole_step(trainer: Any, compute_loss: Callable[[], Any]) -> Any:
    args = trainer.args
    # In one process, this option is about DataParallel's GPUs, which do share the batch.
    averages = args.average_tokens_across_devices and args.world_size == 1
    with (
        temporarily(trainer, current_gradient_accumulation_steps=1),
        temporarily(args, gradient_accumulation_steps=1, average_tokens_across_devices=averages),
    ):
        return compute_loss()


class LossWeights:
    def __init__(self, trainer: Any, find_shape: Callable[[], LossShape]) -> None:
        self._trainer = trainer
        self._find_shape = find_shape
        self._try_loss()
        self._weights = deque[float]()  # of the step's batches that are still to come

    def install(self, overrides: Overrides) -> None:
        overrides.wrap("get_batch_samples", self._get_batch_samples)
        overrides.wrap("training_step", self._training_step)

    def _try_loss(self) -> None:
        self._tried = self._trainer.compute_loss, self._trainer.compute_loss_func
        self._shape = self._find_shape()

    def _get_batch_samples(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if self._tried != (trainer.compute_loss, trainer.compute_loss_func):
            self._try_loss()
        batches, items = inner(*arguments, **options)
        are_new = [not isinstance(batch, Repeat) for batch in batches]
        if (terms := self._shape.terms) is None:
            weights = [trainer.args.world_size if is_new else 0.0 for is_new in are_new]
        else:
            pairs = zip(batches, are_new, strict=True)
            weights = weights_of_step([terms(batch) if is_new else 0 for batch, is_new in pairs])
        self._weights = deque(weights)
        return batches, items

    def _training_step(
        self, inner: Any, model: Any, inputs: Any, *arguments: Any, **options: Any
    ) -> Any:
        if not self._weights:  # called from outside the training loop
            return inner(model, inputs, *arguments, **options)
        trainer = self._trainer
        items = items_for(trainer, self._shape.items, inputs)
        weighted = _WeightedLoss(trainer, self._weights.popleft(), items)
        with temporarily(trainer, compute_loss=weighted):
            loss = inner(model, inputs, *arguments, **options)
        if not weighted.was_called:
            warn_once(
                "training_step",
                "The trainer's training_step does not call compute_loss, so batches of different "
                "sizes get no weights. Compute the loss there, or divide its sum by "
                "num_items_in_batch.",
            )
        return loss


class _WeightedLoss:
    """The trainer's `compute_loss`, for one batch."""

    def __init__(self, trainer: Any, weight: float, items: Tensor | None) -> None:
        self._trainer = trainer
        self._inner = trainer.compute_loss
        self._weight = weight
        self._items = items
        self.was_called = False

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        self.was_called = True
        trainer = self._trainer
        weight = self._weight
        of_step = options.get("num_items_in_batch")
        if will_divide_loss(trainer, of_step):
            weight *= trainer.current_gradient_accumulation_steps
        if "num_items_in_batch" in options:
            options["num_items_in_batch"] = self._in_form_of(of_step)
        result = loss_as_whole_step(trainer, partial(self._inner, *arguments, **options))
        loss = result[0] if isinstance(result, tuple) else result
        if not weight:
            loss = loss.nan_to_num()  # a mean of no terms
        return (loss * weight, *result[1:]) if isinstance(result, tuple) else loss * weight

    def _in_form_of(self, of_step: Any) -> Tensor | None:
        """Under DataParallel, the trainer has a copy of the count for each GPU."""
        if self._items is None or not isinstance(of_step, Tensor):
            return self._items
        return self._items.to(of_step).expand_as(of_step)
