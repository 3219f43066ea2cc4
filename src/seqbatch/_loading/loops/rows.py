"""Call the user's function on a batch, and take its result apart into one for each sample."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from seqbatch._base.arguments import require_bool
from seqbatch._batch.collate.collator import Collate
from seqbatch._batch.padded.device import to_device
from seqbatch._batch.padded.packing import unpack
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import to_host
from seqbatch._frameworks.torch_training import call_in_evaluation
from seqbatch._samples import structure
from seqbatch._samples.values import has_parts

_kind_at = partial(structure.kind_in_batch, whole=(list, Padded, PackedSequence))


class Runner:
    """Calls `fn` on batches, and takes its results apart into one for each sample."""

    def __init__(
        self, fn: Callable[[Any], Any], collate: Collate, device: Any, allow_training: bool
    ) -> None:
        self.collate = collate
        self._fn = fn
        self._device = device
        self._is_watching = not require_bool("allow_training", allow_training)
        self._is_clear = False  # that each list in a result has an item for each sample
        self._count = 1  # the samples in the latest batch

    @property
    def is_in_doubt(self) -> bool:
        """Whether a list may have held several results. With one sample, none can be mixed up."""
        return not self._is_clear and self._count > 1

    @torch.no_grad()
    def rows(self, batch: Any, count: int) -> list[Any]:
        batch = batch if self._device is None else to_device(batch, self._device)
        output = call_in_evaluation(self._fn, batch) if self._is_watching else self._fn(batch)
        self._is_watching = False  # watching is slow, and one batch shows the model's mode
        rows = _split_rows(output, count)
        if not self._is_clear:
            has_new_size = self.is_in_doubt and count != self._count
            self._is_clear = has_new_size or (count > 1 and not _may_list_fields(output, count))
            self._count = count
        return rows

    def settle_doubt(self, sample: Any) -> None:
        """A list of several results keeps its size in a smaller batch, and is then refused."""
        count = max(self._count - 1, 1)
        self.rows(self.collate([sample] * count), count)


def _split_rows(result: Any, count: int) -> list[Any]:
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


def _may_list_fields(value: Any, count: int) -> bool:
    """Whether it has a list of `count` rows that could as well be `count` results for the batch."""
    lists = (part for part in _fields(value) if isinstance(part, list))
    return any(_sizes(tuple(part)) == {count} for part in lists)


def _fields(value: Any) -> Iterator[Any]:
    found = structure.walk(value, kind_at=_kind_at)
    return (field for _, kind, field in found if kind not in structure.CONTAINERS)


def _sizes(value: Any) -> set[int]:
    """The numbers of rows of those fields that have any."""
    fields = (unpack(f) if isinstance(f, PackedSequence) else f for f in _fields(value))
    arrays = (field.data if isinstance(field, Padded) else field for field in fields)
    return {len(array) for array in arrays if has_parts(array)}
