"""Call the user's function on a batch, and take its result apart into one for each sample."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from seqbatch._base.arguments import require_bool
from seqbatch._base.random_state import seeded
from seqbatch._batch.collate.collator import Collate
from seqbatch._batch.padded.device import to_device
from seqbatch._batch.padded.packing import unpack
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import to_host
from seqbatch._frameworks.torch_graphs import eagerly
from seqbatch._frameworks.torch_training import call_in_evaluation
from seqbatch._samples import structure
from seqbatch._samples.values import comes_from, has_parts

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
        self._is_repeating = False  # whether `fn` has been seen to give each sample several rows

    @property
    def is_in_doubt(self) -> bool:
        """Whether a list may have held several results. With one sample, none can be mixed up."""
        return not self._is_clear and self._count > 1

    @torch.no_grad()
    def rows(self, batch: Any, count: int) -> list[Any]:
        batch = batch if self._device is None else to_device(batch, self._device)
        output = call_in_evaluation(self._fn, batch) if self._is_watching else self._fn(batch)
        self._is_watching = False  # watching is slow, and one batch shows the model's mode
        rows = _split_rows(output, count, partial(self._repeats_samples, batch))
        if not self._is_clear:
            has_new_size = self.is_in_doubt and count != self._count
            self._is_clear = has_new_size or (count > 1 and not _may_list_fields(output, count))
            self._count = count
        return rows

    def _repeats_samples(self, batch: Any) -> bool:
        """A multiple of the rows could as well be steps, or results that come one after another."""
        if not self._is_repeating:
            with seeded(0), eagerly(), _Repeats() as repeats:
                self._fn(batch)
            self._is_repeating = repeats.were_seen
        return self._is_repeating

    def settle_doubt(self, sample: Any) -> None:
        """A list of several results keeps its size in a smaller batch, and is then refused."""
        count = max(self._count - 1, 1)
        self.rows(self.collate([sample] * count), count)


class _Repeats(TorchFunctionMode):
    """Sees `repeat_interleave` on the batch axis, by which `generate` makes several sequences."""

    were_seen = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in (torch.repeat_interleave, Tensor.repeat_interleave):
            self.were_seen |= kwargs.get("dim", args[2] if len(args) > 2 else None) == 0
        return function(*args, **kwargs)


def _split_rows(result: Any, count: int, repeats: Callable[[], bool]) -> list[Any]:
    fields = structure.walk(result, kind_at=_kind_at)
    columns = [
        _rows_of(value, count, path, repeats)
        for path, kind, value in fields
        if kind not in structure.CONTAINERS
    ]
    return [_filled(result, (column[row] for column in columns)) for row in range(count)]


def _filled(result: Any, fields: Iterator[Any]) -> Any:
    return structure.map_fields(result, lambda _: next(fields), _kind_at)


def _rows_of(
    value: Any, count: int, path: structure.FieldPath, repeats: Callable[[], bool]
) -> list[Any]:
    value = unpack(value) if isinstance(value, PackedSequence) else value
    is_cache = comes_from(value, "transformers") and type(value).__name__.endswith("Cache")
    if path and (value is None or is_cache):
        return [None] * count
    if isinstance(value, Padded | Tensor):
        value = to_device(value, "cpu")
        value = value.unbind() if isinstance(value, Padded) else value
    has_rows = isinstance(value, list) or (isinstance(value, Tensor | np.ndarray) and value.ndim)
    each, extra = divmod(len(value) if has_rows else 0, count)
    if extra or not each or (each > 1 and not repeats()):
        found = f"{len(value):,} rows" if has_rows else f"no rows, being {value!r:.40}"
        raise ValueError(
            f"fn must give one row for each of the batch's {count:,} samples, but "
            f"{structure.label(path) if path else 'its result'} has {found}. Return results batch "
            "first, not summed or averaged, and several of them as a tuple, not a list. If each "
            "sample has k rows, give the result the shape (samples, k, ...)."
        )
    entries = [*value] if each == 1 else [value[n * each : (n + 1) * each] for n in range(count)]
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
