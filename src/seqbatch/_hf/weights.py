"""Make every loss term of a run count the same, whatever the model does about it.

The trainer takes each batch for a whole step on one rank, so it has nothing to divide the loss by,
whatever its rule is. The first batch of a run checks that. On its way into the backward pass, the
loss is multiplied by the batch's share of the step's terms, and by the step's scale: its terms over
those of the mean step so far. The clipping threshold has the scale too, and the log does not.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqbatch._base.weighting import RunningMean
from seqbatch._frameworks.transformers import (
    Hooks,
    data_parallel_size,
    is_overridden,
    wrapping_loss,
)
from seqbatch._hf.counts import Count, Repeat
from seqbatch._loading.loops.loss_weights import weights_of_step

_SAVED_AS = "seqbatch_loss_weights"  # among the states of callbacks, in trainer_state.json
_FACTOR_ERROR = 0.01  # relative, as the loss may be in bfloat16


@dataclass(frozen=True)
class LossShape:
    terms: Count | None  # what a batch's loss is a mean of; None if it is a sum
    items: Count | None  # what `num_items_in_batch` counts; None without labels
    adds_up: bool = True  # False if a sample's loss depends on the others, so `terms` is nominal


def items_for(trainer: Any, items: Count | None, batch: Any) -> Any:
    """`num_items_in_batch`. A model gives a mean without it, and a user's loss may divide by it."""
    is_users = is_overridden(trainer, "compute_loss") or trainer.compute_loss_func is not None
    if items is None or not is_users:
        return None
    return torch.as_tensor(items(batch)).clamp(min=1)


class LossWeights:
    def __init__(self, trainer: Any, shape: LossShape, find_shape: Callable[[], LossShape]) -> None:
        self._trainer = trainer
        self._find_shape = find_shape
        self._take(shape)
        self._has_own_step = is_overridden(trainer, "training_step")
        self._weights = deque[float]()  # of the step's batches that are still to come
        self._scale = 1.0  # of the step
        self._batches = 0  # of the step
        self._accumulate = 1  # the batches of a full step

    def hooks(self) -> Hooks:
        return {"run": self._run, "step": self._step, "batch": self._batch, "clip": self._clip}

    def _take(self, shape: LossShape) -> None:
        self._tried = self._trainer.compute_loss, self._trainer.compute_loss_func
        self.shape = shape
        self._is_checked = False  # the divisor is checked once in a run, as that waits for a device

    def _run(self, inner: Any) -> Any:
        self._is_checked = False
        self._accumulate = self._trainer.args.gradient_accumulation_steps
        return inner()

    def _step(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        trainer = self._trainer
        if self._tried != (trainer.compute_loss, trainer.compute_loss_func):
            self._take(self._find_shape())
        batches, items = inner(*arguments, **options)
        self._batches = len(batches)
        self._scale = 1.0
        if (terms := self.shape.terms) is None:
            ranks = data_parallel_size(trainer)
            weights = [0.0 if isinstance(batch, Repeat) else ranks for batch in batches]
        else:
            counts = [0 if isinstance(batch, Repeat) else terms(batch) for batch in batches]
            weights, of_step = weights_of_step(counts)
            if of_step:
                self._scale = self._scale_of(of_step)
        self._weights = deque(weights)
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

    def _batch(self, inner: Any, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if not self._weights:  # called from outside the training loop
            return inner(model, inputs, num_items_in_batch)
        trainer = self._trainer
        weight = self._weights.popleft()
        items = items_for(trainer, self.shape.items, inputs)
        if self._has_own_step and num_items_in_batch is not None and self.shape.items:
            num_items_in_batch = self.shape.items(inputs).clamp(min=1)
        batch = _Batch(weight * self._scale, items, self._check_divisor)
        keep = batch.keep_own_loss if self._has_own_step else None
        with wrapping_loss(trainer, batch.compute_loss, batch.backward, keep):
            loss = inner(model, inputs, num_items_in_batch)
        if not batch.is_weighted:
            raise ValueError(
                "The trainer's training_step calls neither compute_loss nor accelerator.backward, "
                "so we cannot weight its batches. Call self.accelerator.backward(loss)."
            )
        if batch.losses and self._batches > 1 and not self._is_checked:
            raise ValueError(
                "The trainer's training_step runs its own backward pass, so we cannot check how it "
                "divides the loss for gradient accumulation. Call self.accelerator.backward(loss)."
            )
        return _weighted(loss, weight)

    def _check_divisor(self, losses: list[Tensor], result: Tensor) -> None:
        """`result` goes into the backward pass. Its slope shows what was done to `losses`."""
        if self._is_checked:
            return
        self._is_checked = True
        slopes = torch.autograd.grad(result.sum(), losses, retain_graph=True, allow_unused=True)
        factor = sum(float(slope.sum()) for slope in slopes if slope is not None)
        is_one = partial(math.isclose, 1.0, rel_tol=_FACTOR_ERROR)
        divides = is_one(factor * self._batches) or is_one(factor * self._accumulate)
        if is_one(factor) or (self._has_own_step and not divides):
            return  # any other factor is part of the user's own loss
        raise ValueError(
            f"The trainer's training_step multiplies the batch's loss by {factor:.3g} in "
            f"a step of {self._batches} batches, which would spoil their weights. Divide only by "
            "self.current_gradient_accumulation_steps there, and apply any other factor in "
            "compute_loss. If training_step is not your own, upgrade seqbatch."
        )

    def _clip(
        self, inner: Any, parameters: Any, max_norm: float, *arguments: Any, **options: Any
    ) -> Any:
        """A fixed threshold would give every large step the same norm, and so undo the scale."""
        norm = inner(parameters, max_norm * self._scale, *arguments, **options)
        return None if norm is None else norm / self._scale


class _Batch:
    """One batch's way through `training_step`, from `compute_loss` to the backward pass."""

    def __init__(self, weight: float, items: Any, check: Callable[[Any, Tensor], None]) -> None:
        self._weight = weight
        self._items = items
        self._check = check
        self._is_in_backward = False
        self.is_weighted = False
        self.losses: list[Tensor] = []  # that compute_loss has given, and that have a gradient

    def compute_loss(self, inner: Any, /, *arguments: Any, **options: Any) -> Any:
        self.is_weighted = True
        if "num_items_in_batch" in options:
            options["num_items_in_batch"] = self._items
        result = inner(*arguments, **options)
        loss = result[0] if isinstance(result, tuple) else result
        if not loss.requires_grad:
            return result
        self.losses.append(loss.clone())  # a copy has none of FSDP's hooks
        self.losses[-1].register_hook(self._weigh_gradient)
        loss = self.losses[-1].clone()  # which the trainer may change in place
        return (loss, *result[1:]) if isinstance(result, tuple) else loss

    def keep_own_loss(self, output: Any) -> None:
        """Of a `training_step` that calls the model itself."""
        loss = output.get("loss") if isinstance(output, Mapping) else None
        if isinstance(loss, Tensor) and loss.requires_grad:
            self.losses.append(loss)

    def backward(self, inner: Any, loss: Tensor, **options: Any) -> None:
        self.is_weighted = True
        self._is_in_backward = True
        if self.losses:
            self._check(self.losses, loss)
        inner(_weighted(loss, self._weight), **options)
        self._is_in_backward = False

    def _weigh_gradient(self, gradient: Tensor) -> Tensor:
        """A `training_step` may also call `loss.backward()` itself."""
        return gradient if self._is_in_backward else gradient * self._weight


def _weighted(loss: Tensor, weight: float) -> Tensor:
    return loss * weight if weight else loss.nan_to_num() * 0  # a mean of no terms is NaN
