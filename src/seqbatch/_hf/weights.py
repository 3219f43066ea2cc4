"""Make every loss term of a run count the same, whatever the model does about it.

Each batch's loss is computed as if that batch were a whole step on one rank. It is then multiplied
by the batch's share of the step's terms, and by the step's scale: its terms over those of the mean
step so far. The clipping threshold has that scale too, and what is logged does not.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqbatch._base.messages import warn_once
from seqbatch._base.weighting import RunningMean, weighted_by
from seqbatch._frameworks.transformers import is_overridden, will_divide_loss, wrap_clipping
from seqbatch._hf.counts import Count, Repeat
from seqbatch._hf.overrides import Overrides, temporarily
from seqbatch._loading.loops.loss_weights import weights_of_step

_SAVED_AS = "seqbatch_loss_weights"  # among the states of callbacks, in trainer_state.json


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
        weighted_by("Trainer"),
    ):
        return compute_loss()


class LossWeights:
    def __init__(self, trainer: Any, find_shape: Callable[[], LossShape]) -> None:
        self._trainer = trainer
        self._find_shape = find_shape
        self._try_loss()
        self._weights = deque[float]()  # of the step's batches that are still to come
        self._scale = 1.0  # of the step

    def install(self, overrides: Overrides) -> None:
        overrides.wrap("get_batch_samples", self._get_batch_samples)
        overrides.wrap("training_step", self._training_step)
        overrides.wrap("train", self._train)
        wrap_clipping(self._trainer, overrides, self._clip)

    def _train(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        accelerator = self._trainer.accelerator
        clip = partial(self._clip, accelerator.clip_grad_norm_)
        with temporarily(accelerator, clip_grad_norm_=clip):
            return inner(*arguments, **options)

    def _clip(
        self, inner: Any, parameters: Any, max_norm: float, *arguments: Any, **options: Any
    ) -> Any:
        """A fixed threshold would give every large step the same norm, and so undo the scale."""
        norm = inner(parameters, max_norm * self._scale, *arguments, **options)
        return None if norm is None else norm / self._scale

    def _try_loss(self) -> None:
        self._tried = self._trainer.compute_loss, self._trainer.compute_loss_func
        self._shape = self._find_shape()

    def _get_batch_samples(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if self._tried != (trainer.compute_loss, trainer.compute_loss_func):
            self._try_loss()
        batches, items = inner(*arguments, **options)
        are_new = [not isinstance(batch, Repeat) for batch in batches]
        self._scale = 1.0
        if (terms := self._shape.terms) is None:
            weights = [trainer.args.world_size if is_new else 0.0 for is_new in are_new]
        else:
            pairs = zip(batches, are_new, strict=True)
            counts = [terms(batch) if is_new else 0 for batch, is_new in pairs]
            weights, of_step = weights_of_step(counts)
            if of_step:
                self._scale = self._scale_of(of_step)
        self._weights = deque(weight * self._scale for weight in weights)
        return batches, items

    def _scale_of(self, terms: float) -> float:
        """The mean is kept in the trainer's state, which each run resets or resumes."""
        saved = self._trainer.state.stateful_callbacks
        mean = RunningMean()
        if _SAVED_AS in saved:
            mean.load(saved[_SAVED_AS])
        scale = float(mean.add(terms))
        saved[_SAVED_AS] = mean.state()
        return scale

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
            self._scale = 1.0
            warn_once(
                "training_step",
                "The trainer's training_step does not call compute_loss, so batches of different "
                "sizes get no weights. Compute the loss there, or divide its sum by "
                "num_items_in_batch.",
            )
        return loss / self._scale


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
