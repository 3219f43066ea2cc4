"""Whether torch is recording this code as a graph."""

import torch

_is_exporting = getattr(torch.compiler, "is_exporting", bool)  # new in torch 2.7


def is_exporting() -> bool:
    return bool(_is_exporting())


def is_tracing() -> bool:
    return bool(torch.jit.is_tracing())  # type: ignore[attr-defined, no-untyped-call]


def is_capturing() -> bool:
    """Under `torch.jit.trace` or `torch.export`, a branch on a tensor's values would be frozen."""
    return is_tracing() or is_exporting()
