"""Between `Padded` and torch's `PackedSequence`, by one index.

torch's own functions make a copy for each time step, and their gradients are quadratic in time.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from seqbatch._base.arguments import Array, optional_int
from seqbatch._batch.padded.axes import length_list, length_mask
from seqbatch._batch.padded.order import StepOrder, order_of_packed, order_of_padded
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.right_padded import right_padded
from seqbatch._batch.padded.transfer import on_host, send
from seqbatch._frameworks.torch_graphs import is_capturing, never_compiled

# torch's index operators lack the others, such as uint16.
_INDEXABLE = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.complex128, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


@never_compiled
def pack(padded: Padded) -> PackedSequence:
    """A batch as a `PackedSequence`, in time that is linear in its size.

    Args:
        padded: (B, T, ...) in any order, padded on either side, and without an empty row.

    Examples:
        >>> batch = Padded.from_lengths(torch.tensor([[1, 0], [2, 3]]), [1, 2])
        >>> pack(batch).data, unpack(pack(batch)).data.tolist()
        (tensor([2, 1, 3]), [[1, 0], [2, 3]])
    """
    steps = right_padded(padded, "pack")
    empty = (steps.lengths == 0).nonzero()
    if len(empty):
        raise ValueError(
            f"row {int(empty[0])} is empty, and a PackedSequence cannot hold an empty row. Filter "
            "out such samples, or keep the batch a Padded, which run_rnn takes with them."
        )
    return pack_rows(steps.data, steps.lengths)


def pack_rows(data: Tensor, lengths: Tensor) -> PackedSequence:
    """`data` is padded on the right. `lengths` are on the CPU, and none is 0."""
    if not _takes_an_index(data):
        return pack_padded_sequence(data, lengths.cpu(), batch_first=True, enforce_sorted=False)
    if not len(data):
        raise ValueError("This batch has no rows, and a PackedSequence needs at least one.")
    rows = np.array(length_list(lengths.argsort(descending=True)))  # torch's order for ties
    order = order_of_padded(length_list(lengths), data.shape[1]).padded(rows, data.shape[1])
    return PackedSequence(
        gather_steps(data, order),
        torch.from_numpy(order.batch_sizes),
        _beside(data, rows),
        _beside(data, rows.argsort()),
    )


@never_compiled
def unpack(packed: PackedSequence, *, total_length: int | None = None) -> Padded:
    """A `PackedSequence` as a `Padded`, in its original order and with zeros on the right.

    Its `data` is that of `pad_packed_sequence(packed, batch_first=True)`, but the time for the
    gradient is linear in the length.

    Args:
        packed: the `PackedSequence`, such as the output of a recurrent module.
        total_length: the width to pad to. By default it is the longest row's length.

    Examples:
        >>> from torch.nn.utils.rnn import pack_sequence
        >>> data, lengths, mask = unpack(pack_sequence([torch.tensor([1, 2]), torch.tensor([3])]))
        >>> data.tolist(), lengths.tolist()
        ([[1, 2], [3, 0]], [2, 1])
    """
    if not isinstance(packed, PackedSequence):
        raise TypeError(
            f"unpack takes a PackedSequence, but got a {type(packed).__name__}. A recurrent module "
            "returns (output, state): pass the output."
        )
    total_length = optional_int("total_length", total_length, least=packed.batch_sizes.shape[0])
    data, lengths = pad_rows(packed, total_length)
    mask = length_mask(lengths, data.shape[1])
    return Padded(data, send(lengths, data.device), send(mask, data.device))


def pad_rows(packed: PackedSequence, width: int | None) -> tuple[Tensor, Tensor]:
    """The data, batch first, and the lengths, on the CPU."""
    if not is_capturing():
        order, rows = read_order(packed)
        if _takes_an_index(packed.data):
            order = order.padded(rows, max(width or 0, len(order.batch_sizes)))
            return scatter_steps(packed.data, order), torch.from_numpy(order.lengths)
    return pad_packed_sequence(packed, batch_first=True, total_length=width)


def read_order(packed: PackedSequence) -> tuple[StepOrder, Array]:
    """The order of its data, and its rows from the longest on. Raises if its parts disagree."""
    data, batch_sizes, sorted_indices, unsorted_indices = packed
    if not data.ndim or batch_sizes.ndim != 1 or batch_sizes.dtype != torch.int64:
        raise ValueError(
            "A PackedSequence needs data of shape (steps, ...) and int64 batch_sizes of one axis, "
            f"but has {tuple(data.shape)}, and {batch_sizes.dtype} batch_sizes of shape "
            f"{tuple(batch_sizes.shape)}. Build it with pack_padded_sequence or pack_sequence."
        )
    order = order_of_packed(length_list(batch_sizes), (len(data),))
    if sorted_indices is None and unsorted_indices is None:
        return order, order.rows
    given = [indices for indices in (sorted_indices, unsorted_indices) if indices is not None]
    lists = [length_list(indices) for indices in on_host(*given)]
    ranks = np.array([] if unsorted_indices is None else lists[-1])
    rows = ranks.argsort()
    lists_each_once = ranks.ndim == 1 and ranks[rows].tolist() == order.rows.tolist()
    is_inverse = sorted_indices is None or lists[0] == rows.tolist()
    if not (lists_each_once and is_inverse):
        raise ValueError(
            f"A PackedSequence of {len(order.rows)} rows needs sorted_indices that list each row "
            "once, and unsorted_indices that undo them. Build it with pack_padded_sequence or "
            "pack_sequence."
        )
    return order, rows


def gather_steps(data: Tensor, order: StepOrder) -> Tensor:
    """The real steps of (B, T, ...) data, as (real steps, ...)."""
    return data.flatten(0, 1).index_select(0, _beside(data, order.places))


def scatter_steps(steps: Tensor, order: StepOrder) -> Tensor:
    """The reverse of `gather_steps`, with zeros in the padding."""
    rows, width = order.shape
    data = steps.new_zeros(rows * width, *steps.shape[1:])
    data.index_copy_(0, _beside(steps, order.places), steps)
    return data.view(rows, width, *steps.shape[1:])


def _takes_an_index(data: Tensor) -> bool:
    """A trace would freeze the index, and hold for these lengths alone."""
    return data.dtype in _INDEXABLE and not is_capturing()


def _beside(data: Tensor, index: Array) -> Tensor:
    return send(torch.from_numpy(index), data.device)
