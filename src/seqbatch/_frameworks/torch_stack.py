"""What torch's stack frames say of an operation: its module, and whether a hook made it.

A function with a `top` looks at its callers up to the one of that name, which is a function of
ours. Within a greenlet, the callers end where the greenlet began.
"""

import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint

_MODULE_FILE = inspect.getfile(nn.Module)
_CHECKPOINT_FILE = inspect.getfile(checkpoint)
_OWN_BACKWARD = {
    _CHECKPOINT_FILE: "checkpoint",
    inspect.getfile(torch.autograd.Function): "an autograd Function",
}
_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", bool)  # torch 2.8


def _frames(top: str | None = None, frame: FrameType | None = None) -> Iterator[FrameType]:
    """From `frame`, or else from here. There are none while torch.compile traces."""
    if frame is None and not torch.compiler.is_dynamo_compiling():
        frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != top:
        yield frame
        frame = frame.f_back


def current_module(top: str | None = None) -> nn.Module | None:
    for frame in _frames(top):
        if frame.f_code.co_filename == _MODULE_FILE:
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module):
                return module
    return None


def current_hook(top: str) -> FrameType | None:
    """The outermost function that a module's `__call__` has called besides its `forward`."""
    hook = None
    callee = None
    for frame in _frames(top):
        if frame.f_code.co_filename != _MODULE_FILE:
            callee = frame
        elif callee is not None:
            module = frame.f_locals.get("self")
            if isinstance(module, nn.Module) and callee.f_code is not _code_of(module.forward):
                hook = callee
            callee = None
    return hook


def _code_of(function: Any) -> Any:
    """Of a function, a method or a `partial`."""
    return getattr(getattr(function, "func", function), "__code__", None)


def own_backward(top: str | None = None) -> str | None:
    """The name of a caller whose backward pass runs untracked code, such as `checkpoint`."""
    files = (frame.f_code.co_filename for frame in _frames(top))
    return next((_OWN_BACKWARD[file] for file in files if file in _OWN_BACKWARD), None)


def may_have_own_backward() -> bool:
    """Quicker than `own_backward`. A Function turns forward mode off, and checkpoint has hooks."""
    return not torch._C._is_fwd_grad_enabled() or _saving_hooks(True) is not None


def is_testing_a_mask(top: str) -> bool:
    """Whether torch's encoder is asking if its mask is the causal one."""
    return any(frame.f_code.co_name == "_detect_is_causal_mask" for frame in _frames(top))


def is_checkpointed() -> bool:
    """Whether this is either pass of a `checkpoint`."""
    return any(frame.f_code.co_filename == _CHECKPOINT_FILE for frame in _frames())


def is_from_checkpoint(error: Exception) -> bool:
    """By such an exception, `checkpoint` ends its second pass as soon as it has what it needs."""
    return type(error).__module__ == checkpoint.__name__


def wrap_second_passes(wrap: Callable[[Any], Any]) -> None:
    """Each `checkpoint` around this call will run `wrap(function)` as its second pass."""
    for frame in _frames():
        if frame.f_code.co_filename != _CHECKPOINT_FILE:
            continue
        names = frame.f_locals
        if "run_function" in names:  # the reentrant kind
            names["ctx"].run_function = wrap(names["ctx"].run_function)
        elif "gen" in names:
            record = names["gen"].gi_frame.f_locals["new_frame"]
            record.recompute_fn = wrap(record.recompute_fn)


def place_in_code(frame: FrameType | None) -> list[int]:
    """How far each caller has come in its code, outermost first."""
    return [caller.f_lasti for caller in _frames(frame=frame)][::-1]
