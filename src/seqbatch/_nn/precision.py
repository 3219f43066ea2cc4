"""Keep float32 products in full precision. TF32 rounds by more than many leaks move a result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def full_precision() -> Iterator[None]:
    """torch has two sets of switches. Each older one also sets some of the newer."""
    backends: Any = torch.backends
    owners = {"cuda": ["matmul"], "cudnn": ["conv", "rnn"], "mkldnn": ["matmul", "conv", "rnn"]}
    found = [
        getattr(getattr(backends, backend), name, None)
        for backend, names in owners.items()
        for name in names
    ]
    switches: list[Any] = [switch for switch in found if hasattr(switch, "fp32_precision")]
    with ExitStack() as undo:
        for switch in switches:
            undo.callback(_restore, switch, switch.fp32_precision)
        _set_older(
            undo, torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"
        )
        cudnn = (backends.cudnn, "allow_tf32")
        _set_older(undo, partial(getattr, *cudnn), partial(setattr, *cudnn), False)
        for switch in switches:
            if switch.fp32_precision not in ("ieee", "none"):
                switch.fp32_precision = "ieee"
        yield


def _set_older(
    undo: ExitStack, read: Callable[[], Any], write: Callable[[Any], None], value: Any
) -> None:
    try:
        was = read()
    except RuntimeError:  # the newer switches are in use
        return
    if was != value:
        undo.callback(write, was)
        write(value)


def _restore(switch: Any, was: str) -> None:
    """Where it can, the switch goes on following its backend's."""
    for value in ("none", was):
        if switch.fp32_precision != was:
            switch.fp32_precision = value
