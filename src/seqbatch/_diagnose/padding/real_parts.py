"""Find one sample's row in a batch, and its real part in what a model computed for that batch."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqbatch._batch.padded.packing import unpack
from seqbatch._batch.padded.padded import Padded, broadcast_mask
from seqbatch._nn.rounding import gaps_between, is_beyond_rounding
from seqbatch._samples.structure import (
    CONTAINERS,
    MAX_DEPTH,
    FieldPath,
    children,
    kind_in_batch,
    tensors_in,
)


@dataclass(frozen=True)
class BatchRow:
    number: int = 0
    of: int = 1


@dataclass(frozen=True)
class Part:
    """`crops` has the sample's values, in each place where they may lie."""

    source: Tensor
    crops: list[Tensor]


def real_parts(value: Any, alone: Any, row: BatchRow) -> dict[FieldPath, Part]:
    """The sample's part of each tensor in `value`. `alone` is that value for the sample alone."""
    return {path: part for path, part in all_parts(value, alone, row) if part.crops}


def all_parts(
    value: Any, alone: Any, row: BatchRow, path: FieldPath = ()
) -> Iterator[tuple[FieldPath, Part]]:
    """As `real_parts`, and without crops the tensors in which the sample cannot be found."""
    if isinstance(value, Tensor | Padded | PackedSequence):
        source = value if isinstance(value, Tensor) else value.data
        can_crop = type(alone) is type(value) and not source.is_nested
        crops = _crops(_plain(value), _plain(alone).shape, row) if can_crop else []
        yield path, Part(source, crops)
    elif isinstance(value, list) and isinstance(alone, list) and len(alone) == 1 < len(value):
        if len(value) == row.of:  # an entry for each sample
            yield from all_parts(value[row.number], alone[0], BatchRow(), (*path, 0))
        else:
            yield from all_parts(value[0], None, row, (*path, 0))
    elif len(path) < MAX_DEPTH:
        others = _fields(alone)
        for name, field in _fields(value).items():
            yield from all_parts(field, others.get(name), row, (*path, name))


def _fields(value: Any) -> Mapping[Any, Any]:
    kind = kind_in_batch(value, ())
    return children(value, kind) if kind in CONTAINERS else {}


def _plain(value: Any) -> Tensor:
    value = unpack(value) if isinstance(value, PackedSequence) else value
    if not isinstance(value, Padded):
        return value  # type: ignore[no-any-return]
    return value.data.masked_fill(~broadcast_mask(value).to(value.data.device), 0)


def _crops(values: Tensor, shape: torch.Size, row: BatchRow) -> list[Tensor]:
    """The batch axis has size 1 alone. On the others, real steps lie at the start or the end."""
    if values.ndim != len(shape) or any(map(int.__lt__, values.shape, shape)) or not shape.numel():
        return []
    axes = [
        at for at, pair in enumerate(zip(shape, values.shape, strict=True)) if pair == (1, row.of)
    ]
    rows = [values] if row.of == 1 else [values.narrow(at, row.number, 1) for at in axes]
    sides = [[slice(size) for size in shape], [slice(-size, None) for size in shape]]
    return [one[tuple(side)] for one in rows for side in sides]


def size_of(batch: Any) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch))


def find_rows(batch: Any, alone: list[Any]) -> list[BatchRow]:
    """For each sample, the row that has most of its fields. It may have been sorted elsewhere."""
    every = [BatchRow(number, len(alone)) for number in range(len(alone))]
    rows: dict[int, BatchRow] = {}
    # The longest first, as a short sample may also be the start of a long one.
    for number in sorted(range(len(alone)), key=lambda number: -size_of(alone[number])):
        free = [row for row in (every[number], *every) if row not in rows.values()]
        rows[number] = max(free, key=partial(_fields_found, batch, alone[number]))
    return [rows[number] for number in range(len(alone))]


def _fields_found(batch: Any, alone: Any, row: BatchRow) -> int:
    wanted = real_parts(alone, alone, BatchRow())
    return sum(
        any(torch.equal(crop, wanted[path].crops[0]) for crop in part.crops)
        for path, part in real_parts(batch, alone, row).items()
        if path in wanted
    )


def compare(found: Part, wanted: Part, noisy: list[Part]) -> tuple[float, bool]:
    """The largest difference where the two fit best, and whether any is beyond rounding."""
    places = list(product(range(len(found.crops)), range(len(wanted.crops))))
    if len(found.crops) == len(wanted.crops):
        places = [(mine, theirs) for mine, theirs in places if mine == theirs]
    fits = ((gaps_between(found.crops[mine], wanted.crops[at]), at) for mine, at in places)
    gaps, at = min(fits, key=lambda fit: fit[0].max().item())
    moved = [part.crops[at] for part in noisy if len(part.crops) == len(wanted.crops)]
    return gaps.max().item(), is_beyond_rounding(gaps, wanted.crops[at], moved)
