"""Choose the samples for the trial, out of an epoch's batches."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._hf.fields import is_image_field, mask_name
from seqbatch._samples.values import shape_of

_FEW = 4
_SHORT = 8  # tokens


@dataclass(frozen=True)
class Examples:
    """Each list of samples begins with its shortest."""

    few: list[Any]  # of different lengths, and together no larger than a batch if that can be
    rows: list[list[Any]]  # the batch with the most tokens, and the one with the longest sample
    extremes: list[Any]  # the shortest and the longest, by each column of the lengths

    def shortened(self) -> "Examples":
        """With few tokens, for a large model that is still on the host."""
        few = [_ending(one, _SHORT + _SHORT * place // 2) for place, one in enumerate(self.few)]
        return replace(self, few=few, rows=[[few[0], few[-1]]])


def _ending(sample: Any, size: int) -> Any:
    """The last tokens, as those have labels. Images and audio cannot be cut."""
    if not isinstance(sample, Mapping) or any(map(is_image_field, sample)):
        return sample
    tokens = {len(sample[name]) for name in sample if mask_name(name)}
    if max(tokens, default=0) <= size:
        return sample
    short = {name: value for name, value in sample.items() if name != "seq_lengths"}
    for name, value in short.items():
        if len(shape := shape_of(value) or ()) == 1 and (
            shape[0] in tokens or _is_target(name, value)
        ):
            short[name] = value[-size:]
        elif name in ("start_positions", "end_positions"):
            short[name] = value % size
    return short


def _is_target(name: str, value: Any) -> bool:
    """Floats are one label for each class."""
    return name == "labels" and np.asarray(value).dtype.kind == "i"


def choose_examples(
    read: Callable[[list[int]], list[Any]], lengths: Array, batches: Iterable[list[int]]
) -> Examples:
    """`read` gives the samples at some indices, and `lengths` is (N, k)."""
    batches = list(batches)
    used = np.fromiter(chain.from_iterable(batches), np.int64)
    starts = np.cumsum([0, *map(len, batches[:-1])])
    totals = np.add.reduceat(lengths[used, 0], starts)
    with_longest = int(np.searchsorted(starts, lengths[used, 0].argmax(), side="right")) - 1
    rows = [batches[number] for number in sorted({int(totals.argmax()), with_longest})]
    extremes = used[[*lengths[used].argmin(axis=0), *lengths[used].argmax(axis=0)]]

    def in_order(indices: Iterable[int]) -> list[Any]:
        return read(sorted(map(int, indices), key=lambda index: lengths[index].tolist()))

    few = _few(used, lengths, totals.max())
    return Examples(in_order(few), [in_order(row) for row in rows], in_order(set(extremes)))


def _few(used: Array, lengths: Array, room: float) -> Array:
    if lengths[used, 0].any():
        used = used[lengths[used, 0] > 0]
    rising = used[np.lexsort(lengths[used].T[::-1])]
    differs = (lengths[rising] != lengths[rising[0]]).any(axis=1)
    fitting = np.count_nonzero(lengths[rising, 0] * _FEW <= room)
    if differs[:fitting].any():
        return np.asarray(rising[np.unique(np.linspace(0, fitting - 1, _FEW).astype(int))])
    return np.asarray(rising[[0, differs.argmax() or -1]])
