"""What torch's stack frames say of an operation: its module, and whether a hook made it.

Each function looks at its callers up to the one named `top`, which is a function of ours.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn
from torch.utils import checkpoint

_MODULE_FILE = inspect.getfile(nn.Module)
_OWN_BACKWARD = {
    inspect.getfile(checkpoint): "checkpoint",
    inspect.getfile(torch.autograd.Function): "an autograd Function",
}


def _frames(top: str) -> Iterator[FrameType]:
    """There are none while torch.compile traces."""
    frame = None if torch.compiler.is_dynamo_compiling() else inspect.currentframe()
    while frame is not None and frame.f_code.co_name != top:
        yield frame
        frame = frame.f_back


def current_module(top: str) -> nn.Module | None:
    for frame in _frames(top):
        if frame.f_code.co_filename == _MODULE_FILE:
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module):
                return module
    return None


def is_in_hook(top: str) -> bool:
    """Whether some module's `__call__` has come here by another way than its `forward`."""
    has_forward = False
    was_in_call = False
    for frame in _frames(top):
        is_in_call = frame.f_code.co_filename == _MODULE_FILE
        if is_in_call and not was_in_call:
            if not has_forward:
                return True
            has_forward = False
        elif frame.f_code.co_name == "forward":
            has_forward = True
        was_in_call = is_in_call
    return False


def own_backward(top: str) -> str | None:
    """The name of a caller whose backward pass runs untracked code, such as `checkpoint`."""
    for frame in _frames(top):
        if frame.f_code.co_filename in _OWN_BACKWARD:
            return _OWN_BACKWARD[frame.f_code.co_filename]
    return None
