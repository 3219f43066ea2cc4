"""Draw random numbers without disturbing the user's."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from torch import nn


def _generators(model: "nn.Module") -> list[tuple[Any, Any]]:
    """The devices that the model may draw on, each with torch's module for its kind."""
    import torch

    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if torch.cuda.is_initialized():
        devices |= {torch.device("cuda", gpu) for gpu in range(torch.cuda.device_count())}
    found = [(getattr(torch, device.type, None), device) for device in sorted(devices, key=str)]
    return [(module, device) for module, device in found if hasattr(module, "get_rng_state")]


def random_state(model: "nn.Module") -> Any:
    """Comparable, to tell whether anything has been drawn."""
    import torch

    of_devices = [module.get_rng_state(device) for module, device in _generators(model)]
    of_torch = [state.tolist() for state in (torch.get_rng_state(), *of_devices)]
    of_numpy: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), of_numpy[1].tolist(), of_numpy[2], of_torch


def generators_as_found(model: "nn.Module") -> ExitStack:
    """Afterwards, the host's generators and those of the model's devices are as they were."""
    undo = host_generators_as_found()
    for kind, device in _generators(model):
        undo.callback(kind.set_rng_state, kind.get_rng_state(device), device)
    return undo


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The host's three generators begin from `seed`, and afterwards go on as they would have."""
    with host_generators_as_found():
        seed_host(seed)
        yield


def host_generators_as_found() -> ExitStack:
    """Those of Python, NumPy and torch. Measuring a dataset must not load torch."""
    undo = ExitStack()
    undo.callback(random.setstate, random.getstate())
    undo.callback(np.random.set_state, np.random.get_state(legacy=False))  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        undo.callback(torch.set_rng_state, torch.get_rng_state())
    return undo


def seed_host(seed: int) -> None:
    """Call it inside `host_generators_as_found`."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def next_draws() -> tuple[Any, ...]:
    """It tells the host's states apart, like `random_state`. It is far quicker, but moves them."""
    torch = sys.modules.get("torch")
    of_torch = torch and torch.rand((), dtype=torch.float64, device="cpu").item()
    return random.random(), np.random.random(), of_torch  # noqa: NPY002
