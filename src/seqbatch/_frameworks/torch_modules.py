"""Where a module keeps its state, and how torch's wrappers for many ranks call it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

BUFFERS = "_buffers"  # the attribute that holds a module's own
# Those of a module's built-in containers that no `forward` changes.
FIXED_CONTAINERS = vars(nn.Module()).keys() - {
    *(BUFFERS, "_parameters", "_forward_hooks", "_forward_pre_hooks")
}


def own_weights(module: nn.Module) -> list[Any]:
    """Its own parameters, and the tensors that stand in for some, as under `weight_norm`."""
    values = vars(module).values()
    others = [one for one in values if type(one) is Tensor] if Tensor in map(type, values) else []
    return [*module._parameters.values(), *others]


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    """Whether it is part of the `state_dict`."""
    return name in module._buffers and name not in module._non_persistent_buffers_set


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that takes no time or memory until it is written, on the devices that have those."""
    return torch._lazy_clone(tensor) if tensor.is_cpu or tensor.is_cuda else tensor.clone()


def is_unwritten(copy: Tensor) -> bool:
    """Whether a result of `copy_on_write` is known to have its first values still."""
    return bool(torch._C._is_cow_tensor(copy))  # type: ignore[attr-defined]


def is_sharded(module: nn.Module) -> bool:
    """Whether the ranks must gather its own parameters whenever it is called."""
    kinds = [*type(module).__mro__, *map(type, module._parameters.values())]
    homes = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.distributed._")
    return any(kind.__module__.startswith(homes) for kind in kinds)


def call_inside(
    wrapper: nn.parallel.DistributedDataParallel, run: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Call the wrapper once, with `run` in the place of the module that it wraps."""
    vars(wrapper)["_run_ddp_forward"] = run
    try:
        return wrapper(*args, **kwargs)
    finally:
        del vars(wrapper)["_run_ddp_forward"]
