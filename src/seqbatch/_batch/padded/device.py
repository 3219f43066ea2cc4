"""Move a whole batch."""

from typing import Any, TypeVar, cast

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import move, send
from seqbatch._samples.structure import map_tensors

Batch = TypeVar("Batch")


def to_device(batch: Batch, device: Any) -> Batch:
    """A batch of the same structure with every tensor on `device`, those in lists too.

    A copy from the host does not block. The host keeps the lengths of each `Padded` and
    `PackedSequence`, so that no helper has to wait for the device.

    Args:
        batch: tensors, `Padded` and `PackedSequence`, in mappings, tuples, lists or dataclasses.
        device: where they go.

    Examples:
        >>> import torch
        >>> to_device({"x": torch.ones(2), "names": ["a", "b"]}, "meta")
        {'x': tensor(..., device='meta', size=(2,)), 'names': ['a', 'b']}
    """

    def moved(value: Any) -> Any:
        if isinstance(value, Tensor):
            return move(value, device)
        if isinstance(value, Padded):
            return value.to(device)
        indices = [None if part is None else send(part, device) for part in value[2:]]
        return type(value)(move(value.data, device), value.batch_sizes, *indices)

    return cast(Batch, map_tensors(batch, moved, also=(Padded, PackedSequence)))
