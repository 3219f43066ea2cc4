"""Put a model in the modes that a trial run needs, and leave it as it was found."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from seqbatch._internals.torch import own_buffers
from seqbatch._nn.precision import full_precision

Mode = Callable[[nn.Module], None]

_DROPOUT = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout),
    *(nn.FeatureAlphaDropout, nn.RNNBase, nn.MultiheadAttention, nn.RReLU),
)


def _generators(model: nn.Module) -> list[tuple[Any, torch.device]]:
    """The devices that the model may draw on, each with torch's module for its kind."""
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if torch.cuda.is_initialized():
        devices |= {torch.device("cuda", gpu) for gpu in range(torch.cuda.device_count())}
    found = [(getattr(torch, device.type, None), device) for device in sorted(devices, key=str)]
    return [(module, device) for module, device in found if hasattr(module, "get_rng_state")]


def random_state(model: nn.Module) -> Any:
    """Comparable, to tell whether anything has been drawn."""
    of_devices = [module.get_rng_state(device) for module, device in _generators(model)]
    of_torch = [state.tolist() for state in (torch.get_rng_state(), *of_devices)]
    of_numpy: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), of_numpy[1].tolist(), of_numpy[2], of_torch


@contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Run without gradients or TF32, then restore the model's modes and every random state."""
    with ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        undo.enter_context(_host_generators_as_found())
        for kind, device in _generators(model):
            undo.callback(kind.set_rng_state, kind.get_rng_state(device), device)
        with torch.no_grad(), full_precision():
            yield


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The host's three generators begin from `seed`, and afterwards go on as they would have."""
    with _host_generators_as_found():
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def _host_generators_as_found() -> Iterator[None]:
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        yield


@contextmanager
def on_copied_buffers(model: nn.Module) -> Iterator[None]:
    """Run on copies of the model's buffers, so that its running statistics stay as they are."""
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
        if isinstance(module, _DROPOUT):
            module.training = False


def train_only_batch_norm(model: nn.Module) -> None:
    for module in model.eval().modules():
        module.training = hasattr(module, "running_mean")
