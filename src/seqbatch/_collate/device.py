"""Move a whole batch."""

from typing import Any, TypeVar, cast

from torch import Tensor

from seqbatch._collate.padded import Padded, move
from seqbatch._samples.structure import CONTAINERS, MAX_DEPTH, children, kind_of, rebuild, too_deep

Batch = TypeVar("Batch")


def to_device(batch: Batch, device: Any) -> Batch:
    """A batch of the same structure with every tensor on `device`, those in lists too.

    >>> import torch
    >>> to_device({"x": torch.ones(2), "names": ["a", "b"]}, "meta")
    {'x': tensor(..., device='meta', size=(2,)), 'names': ['a', 'b']}
    """
    return cast(Batch, _moved(batch, device, 0))


def _moved(value: Any, device: Any, depth: int) -> Any:
    if depth > 2 * MAX_DEPTH:  # a batch's lists can hold whole structures
        raise too_deep("The batch")
    if isinstance(value, Padded):
        return value.to(device)
    if isinstance(value, Tensor):
        return move(value, device, None)
    if isinstance(value, list):
        return [_moved(item, device, depth + 1) for item in value]
    kind = kind_of(value)
    if kind not in CONTAINERS:
        return value
    if hasattr(value, "batch_sizes"):
        return value.to(device)  # a PackedSequence keeps its batch_sizes on the CPU
    fields = children(value, kind).items()
    return rebuild(value, kind, {name: _moved(item, device, depth + 1) for name, item in fields})
