"""Take a batch's result apart, into one for each sample."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqbatch._batch.padded.device import to_device
from seqbatch._batch.padded.packing import unpack
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import to_host
from seqbatch._samples import structure
from seqbatch._samples.values import has_parts

_kind_at = partial(structure.kind_in_batch, whole=(list, Padded, PackedSequence))


def split_rows(result: Any, count: int) -> list[Any]:
    fields = structure.walk(result, kind_at=_kind_at)
    columns = [
        _rows_of(value, count, path)
        for path, kind, value in fields
        if kind not in structure.CONTAINERS
    ]
    return [_filled(result, (column[row] for column in columns)) for row in range(count)]


def _filled(result: Any, fields: Iterator[Any]) -> Any:
    return structure.map_fields(result, lambda _: next(fields), _kind_at)


def _rows_of(value: Any, count: int, path: structure.FieldPath) -> list[Any]:
    value = unpack(value) if isinstance(value, PackedSequence) else value
    if value is None and path:
        return [None] * count
    if isinstance(value, Padded | Tensor):
        value = to_device(value, "cpu")
        value = value.unbind() if isinstance(value, Padded) else value
    has_rows = isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim)
    if not has_rows or len(value) != count:
        found = f"{len(value):,} rows" if has_rows else f"no rows, being {value!r:.40}"
        raise ValueError(
            f"fn must give one row for each of the batch's {count:,} samples, but "
            f"{structure.label(path) if path else 'its result'} has {found}. Return results batch "
            "first, not summed or averaged, and several of them as a tuple, not a list."
        )
    entries = list(value)
    arrived = iter(to_host([tensor.detach() for tensor in structure.tensors_in(entries)]))
    # Copies, or each row would keep its whole batch in memory.
    return list(structure.map_tensors(entries, lambda _: next(arrived).clone()))


def may_list_fields(value: Any, count: int) -> bool:
    """Whether it has a list of `count` rows that could as well be `count` results for the batch."""
    # Below the top, `walk` takes any list for one field.
    lists = (part for _, _, part in structure.walk((value,)) if isinstance(part, list))
    return any(all(_has_rows(item, count) for item in part) for part in lists)


def _has_rows(value: Any, count: int) -> bool:
    value = value.data if isinstance(value, Padded) else value
    return has_parts(value) and not isinstance(value, tuple) and len(value) == count
