"""What torch keeps for each thread, and so shares among the greenlets of that thread."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.backends import cuda

has_mode = torch._C._is_torch_function_mode_enabled


def show_to_mode(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Give a call to the innermost `TorchFunctionMode`. `handle_torch_function` is slower."""
    mode = torch._C._pop_torch_function_stack()
    try:
        return mode.__torch_function__(function, (), args, kwargs)
    finally:
        torch._C._push_on_torch_function_stack(mode)


def open_scopes() -> tuple[int, int, bool, bool]:
    """What a `with` block has begun and only its end can undo, such as a mode or `vmap`."""
    return (
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._are_functorch_transforms_active(),
        torch.is_inference_mode_enabled(),
    )


def settings_for(device: torch.device) -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """The getter and the setter of each setting that a model may change for a part of its call."""
    pairs: list[tuple[Any, Any]] = [
        (torch.is_grad_enabled, torch.set_grad_enabled),
        (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
        (torch._C._get_flash_sdp_enabled, cuda.enable_flash_sdp),
        (torch._C._get_mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        (torch._C._get_math_sdp_enabled, cuda.enable_math_sdp),
        (torch._C._get_cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    ]
    for kind in filter(torch.amp.is_autocast_available, sorted({"cpu", device.type})):
        pairs += [
            (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)),
            (partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)),
        ]
    if device.type == "cuda":
        pairs.append((torch.cuda.current_stream, torch.cuda.set_stream))
    return pairs


def keeping_the_warning_handler(work: Callable[[], None]) -> None:
    """Do `work`, whose greenlets may enter and leave torch's C++ functions in any order.

    Each of those functions points the thread to a warning handler on its own stack, and at its end
    restores the pointer that it found. Out of order, the last would restore one that is gone. So
    the work runs inside one more such function, `torch.Size`, which restores the right one.
    """
    errors = []

    class Index:
        def __index__(self) -> int:
            try:
                work()
            except BaseException as error:  # torch would put its own in the place of it
                errors.append(error)
            return 0

    torch.Size([Index()])  # type: ignore[list-item]
    if errors:
        raise errors.pop()
