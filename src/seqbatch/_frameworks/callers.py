"""Tell the user's own code from a library's, by its stack frame."""

import dis
import inspect
import sysconfig
from types import FrameType

import torch

_STANDARD_LIBRARY = (sysconfig.get_path("stdlib"), "<frozen ")
_INSTALLED = ("site-packages", "dist-packages")
# Wherever their files are: frameworks are run from checkouts, and an editor brings its debugger.
_LIBRARIES = {
    *("torch", "lightning", "lightning_utilities", "pytorch_lightning", "accelerate"),
    *("transformers", "pydevd", "_pydev_bundle", "_pydevd_bundle", "pydevd_plugins"),
}
_COMPILER = "torch._dynamo."
# The instructions of `f(*batch)`, `[*batch]` and `match batch`, which ask by themselves.
_UNPACKING = {dis.opmap[name] for name in ("CALL_FUNCTION_EX", "LIST_EXTEND", "GET_LEN")}


def user_asks_for_len() -> bool:
    """Whether the `__len__` that calls this function was itself called by the user's own code.

    A library asks in order to rebuild or to display a tuple. The compiler does too, and it checks
    a function's arguments from the frame of that function's caller, which may be the user's.
    """
    if torch.compiler.is_compiling():
        return False
    frame = inspect.currentframe()
    for _ in range(2):
        frame = frame and frame.f_back
    if frame is None or frame.f_code.co_code[frame.f_lasti] in _UNPACKING:
        return False
    return not (_is_library(frame) or _is_under_compiler(frame))


def _is_library(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    if package == "seqbatch":  # otherwise, it calls a `len` that the user gave as `key` or `count`
        return "len" in frame.f_code.co_names
    file = frame.f_code.co_filename
    is_installed = file.startswith(_STANDARD_LIBRARY) or any(name in file for name in _INSTALLED)
    return is_installed or package in _LIBRARIES


def _is_under_compiler(frame: FrameType | None) -> bool:
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_COMPILER):
        frame = frame.f_back
    # `torch.compiler.disable` has a frame there too, and so `checkpoint` and an optimizer's step.
    return frame is not None and type(frame.f_locals.get("self")).__name__ != "DisableContext"
