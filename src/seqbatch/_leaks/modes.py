"""Put a model in the modes that the check needs, and leave it as it was found."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from seqbatch._internals.torch import own_buffers

Mode = Callable[[nn.Module], None]

_DROPOUT = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout),
    *(nn.FeatureAlphaDropout, nn.RNNBase, nn.MultiheadAttention, nn.RReLU),
)


def _cuda_devices() -> list[int]:
    return [*range(torch.cuda.device_count())] if torch.cuda.is_initialized() else []


def random_state() -> Any:
    """Comparable, to tell whether anything has been drawn."""
    of_torch = [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _cuda_devices())]
    of_numpy: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), of_numpy[1].tolist(), of_numpy[2], [s.tolist() for s in of_torch]


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    of_python, of_numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(_cuda_devices()), torch.no_grad():
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002
        for module, training in modes.items():
            module.training = training


@contextmanager
def on_copied_buffers(model: nn.Module) -> Iterator[None]:
    """So that running statistics stay as they are."""
    own = {module: dict(own_buffers(module)) for module in model.modules()}
    try:
        for module, buffers in own.items():
            own_buffers(module).update({n: b.clone() for n, b in buffers.items() if b is not None})
        yield
    finally:
        for module, buffers in own.items():
            own_buffers(module).update(buffers)


def evaluate(model: nn.Module) -> None:
    model.eval()


def train_without_dropout(model: nn.Module) -> None:
    for module in model.train().modules():
        module.training &= not isinstance(module, _DROPOUT)


def train_only_batch_norm(model: nn.Module) -> None:
    for module in model.eval().modules():
        module.training = hasattr(module, "running_mean")
