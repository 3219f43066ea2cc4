"""Run a trainer's collator, model and loss, and leave no trace of it."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._base.messages import ignoring
from seqbatch._batch.padded.device import to_device
from seqbatch._frameworks.transformers import as_whole_step, on_trial, prepare_inputs
from seqbatch._hf.counts import Count
from seqbatch._hf.padded import LeftPaddingWarning
from seqbatch._hf.weights import items_for
from seqbatch._nn import modes
from seqbatch._nn.rounding import NOISY_RUNS, gaps_between, is_beyond_rounding, noisy_layers
from seqbatch._samples.structure import map_tensors

_SURELY_ROUNDING = 2e-5  # of a typical value; a larger difference is compared with noise
_LARGEST_COPIED = 1000  # entries; a larger container is data, and not a record of metrics


@contextmanager
def undisturbed(trainer: Any) -> Iterator[None]:
    """The trainer, its collator, the model's modes and every random state stay as they are."""
    with ExitStack() as stack:
        stack.enter_context(ignoring(LeftPaddingWarning))
        stack.enter_context(modes.left_as_found(trainer.model))
        stack.enter_context(_attributes_as_found(trainer.data_collator))
        stack.enter_context(_attributes_as_found(trainer))
        yield


@contextmanager
def running_model(trainer: Any) -> Iterator[None]:
    """Without dropout or communication, and with nothing logged. Batch norm is as in training."""
    with undisturbed(trainer), on_trial(trainer), modes.on_copied_buffers(trainer.model):
        modes.train_only_batch_norm(trainer.model)
        yield


@contextmanager
def _attributes_as_found(owner: Any) -> Iterator[None]:
    """Meanwhile, its containers are copies, as TRL appends each loss's metrics to some."""
    own = getattr(owner, "__dict__", None)
    if not isinstance(own, dict):
        yield
        return
    found = dict(own)
    own.update({name: _copy_containers(value, depth=3) for name, value in found.items()})
    try:
        yield
    finally:
        own.clear()
        own.update(found)


def _copy_containers(value: Any, depth: int) -> Any:
    if (
        not depth
        or not isinstance(value, dict | list | set | deque)
        or len(value) > _LARGEST_COPIED
    ):
        return value
    copied = copy.copy(value)
    if isinstance(copied, dict):
        for key, item in copied.items():
            copied[key] = _copy_containers(item, depth - 1)
    return copied


def for_model(trainer: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """A copy, on the model's device, which is not yet the trainer's if it is to be sharded."""
    inputs = prepare_inputs(trainer, map_tensors(dict(batch), Tensor.clone))
    return dict(to_device(inputs, next(trainer.model.parameters()).device))


def loss_and_logits(trainer: Any, batch: Any, items: Count | None) -> list[Tensor]:
    """By the trainer's own `compute_loss`. The logits are left out where the model gives none."""
    outputs: list[Any] = []
    inputs = for_model(trainer, batch)
    count = items_for(trainer, items, inputs)
    hook = trainer.model.register_forward_hook(lambda _, __, output: outputs.append(output))
    with hook, as_whole_step(trainer):
        loss = trainer.compute_loss(trainer.model, inputs, num_items_in_batch=count).mean()
    logits = outputs[0].get("logits") if outputs and isinstance(outputs[0], Mapping) else None
    return [loss, logits] if isinstance(logits, Tensor) else [loss]


def gradient_at(layer: nn.Module, compute: Callable[[], Tensor]) -> Tensor:
    """The gradient of the number that `compute` gives, at the layer's first output."""
    outputs: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        outputs.append(output.detach().requires_grad_())
        return outputs[-1].clone()

    with layer.register_forward_hook(keep), torch.enable_grad():
        number = compute()
        return torch.autograd.grad(number, outputs[0])[0]


def difference(model: nn.Module, found: Tensor, run: Callable[[], Tensor], wanted: Tensor) -> float:
    """The greatest difference of `found` from `wanted`, or 0 if it is only rounding.

    `run` computes `wanted` again, which under noise shows how far rounding moves it.
    """
    gaps = gaps_between(found, wanted)
    if gaps.max() <= _SURELY_ROUNDING * wanted.abs().median().nan_to_num():
        return 0.0
    noisy = []
    for number in range(NOISY_RUNS):
        with noisy_layers(model, number):
            noisy.append(run())
        if not is_beyond_rounding(gaps, wanted, noisy):
            return 0.0
    return float(gaps.max())


@contextmanager
def finding_precision(model: nn.Module) -> Iterator[set[torch.dtype]]:
    """Collects the floating dtypes that the model's layers give, as autocast may lower them."""
    dtypes = {torch.float32}

    def see(_: nn.Module, __: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point():
            dtypes.add(output.dtype)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(see))
        yield dtypes
