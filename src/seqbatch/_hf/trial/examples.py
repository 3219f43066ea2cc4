"""Choose the samples for the trial, out of an epoch's batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array

_FEW = 4


@dataclass(frozen=True)
class Examples:
    """Each list of samples begins with its shortest."""

    few: list[Any]  # of different lengths, and together no larger than a batch if that can be
    rows: list[list[Any]]  # the batch with the most tokens, and the one with the longest sample
    extremes: list[Any]  # the shortest and the longest, by each column of the lengths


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
