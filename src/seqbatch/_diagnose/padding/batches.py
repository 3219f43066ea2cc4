"""Learn from a collate function's own batches where it puts a sample, and how it pads one wider."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqbatch._diagnose.padding.real_parts import BatchRow, real_parts
from seqbatch._samples.structure import CONTAINERS, children, kind_of, rebuild, tensors_in


def size_of(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


def find_rows(batch: Any, alone: list[Any]) -> list[int]:
    """For each sample, the row that has most of its fields. It may have been sorted elsewhere."""
    count = len(alone)
    rows: dict[int, int] = {}
    # The longest first, as a short sample may also be the start of a long one.
    for number in sorted(range(count), key=lambda number: -size_of(alone[number])):
        free = [row for row in (number, *range(count)) if row not in rows.values()]
        matches = [_fields_found(batch, alone[number], BatchRow(row, count)) for row in free]
        rows[number] = free[matches.index(max(matches))]
    return [rows[number] for number in range(count)]


def _fields_found(batch: Any, alone: Any, row: BatchRow) -> int:
    wanted = real_parts(alone, alone, BatchRow())
    return sum(
        any(torch.equal(crop, wanted[path].crops[0]) for crop in part.crops)
        for path, part in real_parts(batch, alone, row).items()
        if path in wanted
    )


def widened(narrow: Any, wide: Any, longest: Any, rows: list[int]) -> Any:
    """`wide` with only those `rows`, which are the samples of `narrow` in its order.

    `wide` has one sample more, and `longest` is that sample's batch.
    """
    count = len(rows)
    if isinstance(wide, PackedSequence):
        return narrow
    if isinstance(wide, Tensor):
        sizes = list(zip(longest.shape, narrow.shape, wide.shape, strict=False))
        if (1, count, count + 1) in sizes:
            axis = sizes.index((1, count, count + 1))
            return wide.index_select(axis, torch.tensor(rows, device=wide.device))
        return narrow if wide.ndim else wide  # joined end to end, or one number for the batch
    if isinstance(wide, list | tuple) and len(wide) != len(narrow):  # an entry for each sample
        return narrow
    if isinstance(wide, list):
        return [widened(*parts, rows) for parts in zip(narrow, wide, longest, strict=True)]
    kind = kind_of(wide)
    if kind not in CONTAINERS:
        return narrow if hasattr(wide, "__len__") else wide
    of_narrow = children(narrow, kind)
    of_longest = children(longest, kind)
    fields = {
        name: widened(of_narrow[name], field, of_longest[name], rows)
        for name, field in children(wide, kind).items()
    }
    return rebuild(wide, kind, fields)
