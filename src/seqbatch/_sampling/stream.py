"""Bucketing for data that has no index, through a bounded buffer."""

import dataclasses
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
from numpy.random import Generator
from torch.utils.data import IterableDataset, get_worker_info

from seqbatch._arguments import whole
from seqbatch._plan.buckets import BucketBatcher
from seqbatch._plan.caps import column_budgets
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import make_options
from seqbatch._plan.planning import MaxTokens
from seqbatch._sampling.workers import WorkerBoard
from seqbatch._scan.measure import Key, Measurer

_BUCKETS = 64  # the buffer's contents change all the time, which keeps batch-mates fresh


class BucketStream(IterableDataset[list[Any]]):
    """Lists of samples of similar length, from any iterable. Each sample comes out once.

    Use it as `DataLoader(stream, batch_size=None, collate_fn=PadCollator())`. It holds at most
    `buffer_size` samples. Sharding among workers and ranks is the source's job. `batch_size`,
    `max_tokens` and `seed` are as in `BucketSampler`, and `key` and `axis` as in `scan_lengths`.

    >>> stream = BucketStream([[1], [2, 2, 2], [3], [4, 4, 4]], batch_size=2)
    >>> sorted(sorted(batch) for batch in stream)
    [[[1], [3]], [[2, 2, 2], [4, 4, 4]]]
    """

    def __init__(
        self,
        source: Iterable[Any],
        batch_size: int | None = None,
        *,
        max_tokens: MaxTokens = None,
        key: Key = None,
        axis: int = 0,
        buffer_size: int = 10_000,
        seed: int = 0,
    ) -> None:
        if not hasattr(source, "__iter__") and not hasattr(source, "__getitem__"):
            raise TypeError(
                f"source must be an iterable of samples, but is a {type(source).__name__}."
            )
        self._options = make_options(batch_size, max_tokens=max_tokens, seed=seed)
        self._buffer_size = whole("buffer_size", buffer_size)
        if self._buffer_size < (self._options.batch_size or 1):
            raise ValueError(
                f"buffer_size={buffer_size} cannot hold one batch of batch_size={batch_size}. "
                "Raise it to at least that, and ideally to a few hundred batches."
            )
        self._source, self._measurer = source, Measurer(key, axis)
        self._board = WorkerBoard()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's epoch, here, in running workers and in the source."""
        self._board.set_epoch(whole("epoch", epoch, least=0))
        self._tell_source(epoch)

    def __iter__(self) -> Iterator[list[Any]]:
        epoch = self._board.begin_pass()
        self._tell_source(epoch)
        worker = get_worker_info()
        key = (epoch, worker.id if worker else 0)
        rng = np.random.default_rng(np.random.SeedSequence(self._options.seed, spawn_key=key))
        return self._batches(rng, epoch)

    def _tell_source(self, epoch: int) -> None:
        if hasattr(self._source, "set_epoch"):
            self._source.set_epoch(epoch)

    def _batches(self, rng: Generator, epoch: int) -> Iterator[list[Any]]:
        source = enumerate(self._samples())
        buffer: list[tuple[Any, Any]] = []  # (sample, length)
        first = True
        while True:
            room = self._buffer_size - len(buffer)
            buffer += ((item, self._length(item, place)) for place, item in islice(source, room))
            if first:
                self._board.warn_if_duplicated(self._source, [row[1] for row in buffer[:64]])
                self._refuse_spent_source(bool(buffer), epoch)
                first = False
            last = len(buffer) < self._buffer_size
            for batch in self._choose(buffer, rng, last) if buffer else ():
                samples = [buffer[place][0] for place in batch]
                for place in batch:
                    buffer[place] = (None, None)
                yield samples
            if last:
                return
            buffer = [row for row in buffer if row[1] is not None]

    def _samples(self) -> Iterator[Any]:
        source: Any = self._source
        if not hasattr(source, "__iter__") and hasattr(source, "__len__"):
            return (source[index] for index in range(len(source)))  # need not raise IndexError
        return iter(self._source)

    def _refuse_spent_source(self, has_samples: bool, epoch: int) -> None:
        if not has_samples and epoch > 0 and isinstance(self._source, Iterator):
            raise ValueError(
                f"source is an iterator with nothing left for epoch {epoch}. Pass an object whose "
                "__iter__ starts afresh, such as an IterableDataset."
            )

    def _length(self, sample: Any, place: int) -> Any:
        length = self._measurer(sample, f"sample {place} of the stream")
        columns = length if isinstance(length, tuple) else (length,)
        for column, budget in column_budgets(self._options, len(columns)):
            if columns[column] > budget:
                raise ValueError(
                    f"sample {place} of the stream has length {columns[column]}, over "
                    f"max_tokens={budget}. Raise max_tokens, or filter or cut the source's samples."
                )
        return length

    def _choose(self, buffer: list[tuple[Any, Any]], rng: Generator, last: bool) -> list[list[int]]:
        """Batch the whole buffer, and let a random half go; at the end, all of it."""
        options = dataclasses.replace(self._options, num_buckets=_BUCKETS)
        drawn = BucketBatcher(as_lengths([row[1] for row in buffer]), options).draw(
            rng, rng.random()
        )
        batches = list(drawn.as_lists(np.arange(len(drawn))))
        if not last and len(batches) > 1 and len(batches[-1]) != options.batch_size:
            batches.pop()  # it may not be full yet
        count = len(batches) if last else -(-len(batches) // 2)
        return [batches[number] for number in rng.permutation(len(batches))[:count]]
