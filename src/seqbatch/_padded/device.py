"""Move a whole batch."""

from typing import Any, TypeVar, cast

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqbatch._padded.padded import Padded, move
from seqbatch._samples.structure import map_tensors

Batch = TypeVar("Batch")


def to_device(batch: Batch, device: Any) -> Batch:
    """A batch of the same structure with every tensor on `device`, those in lists too.

    >>> import torch
    >>> to_device({"x": torch.ones(2), "names": ["a", "b"]}, "meta")
    {'x': tensor(..., device='meta', size=(2,)), 'names': ['a', 'b']}
    """

    def moved(value: Any) -> Any:
        return move(value, device, None) if isinstance(value, Tensor) else value.to(device)

    # A PackedSequence keeps its batch_sizes on the CPU.
    return cast(Batch, map_tensors(batch, moved, also=(Padded, PackedSequence)))
