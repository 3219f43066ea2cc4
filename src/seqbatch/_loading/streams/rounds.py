"""One pass's batches. In each round, the buffer is filled and some of it is released."""

import zlib
from collections import deque
from itertools import chain, islice
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._loading.streams.batching import Batching
from seqbatch._loading.streams.oversize import Oversize
from seqbatch._loading.streams.reader import Mark, Reader, Snapshot
from seqbatch._loading.streams.share import Sharing
from seqbatch._loading.workers import worker_place
from seqbatch._samples.scan.measure import Length
from seqbatch._samples.scan.stream import check_one_length

_LOOKED_AT = 32  # samples of the first buffer, for the checks of their lengths


class Rounds:
    """The batches depend only on the epoch, the share, the worker and the source's order."""

    def __init__(
        self,
        batching: Batching,
        sharing: Sharing,
        epoch: int,
        snapshot: Snapshot | None,
        jumps: bool,
    ) -> None:
        """With `jumps`, the source goes to the snapshot's mark by its own state."""
        self._batching = batching
        self._oversize = Oversize(batching.options, batching.cost)
        self.sharing = sharing
        seed = np.random.SeedSequence(batching.options.seed, spawn_key=(epoch, worker_place()[0]))
        self._rng = np.random.default_rng(seed)
        self._buffer: list[tuple[Any, Length, int]] = []  # sample, length and place in the source
        self._to_split: dict[int, Any] = {}  # by place, the whole length of each such sample
        self._ready: deque[list[Any]] = deque()
        self._is_drained = False
        self._has_checked_lengths = snapshot is not None
        self._next_snapshot = 1  # the samples read at which one is due
        self.batches = 0  # given so far
        self.released = 0  # a checksum of the samples in each batch that has been made
        self.snapshot = ""  # the latest, as text
        mark, start = (snapshot.mark, snapshot.start) if snapshot and jumps else (Mark(), None)
        self.reader = Reader(
            batching.source, sharing, epoch, batching.buffer_size // 2, mark, start
        )
        if snapshot is not None:
            self._restore(snapshot)

    def next_batch(self) -> list[Any] | None:
        while not (self._ready or self._is_drained):
            if self.reader.count >= self._next_snapshot:
                self._take_snapshot()
            self._fill()
            if not self._ready and self._buffer:
                self._release()
        if not self._ready:
            return None
        self.batches += 1
        return self._ready.popleft()

    def _fill(self) -> None:
        """Stops early at a sample that gets a batch of its own."""
        batching = self._batching
        for place, sample, length in self.reader.samples:
            self.sharing.see(sample, length)
            if not self._hold(sample, length, place) and batching.oversize == "alone":
                self._ready.append([sample])
            if self._ready or len(self._buffer) == batching.buffer_size:
                break
        else:
            self._is_drained = True
            self.sharing.finish()
        if not self._has_checked_lengths:
            self._has_checked_lengths = True
            self._check_lengths()

    def _check_lengths(self) -> None:
        """On the first buffer. One that is small and not the last may have one length by chance."""
        if len(self._buffer) < _LOOKED_AT and not self._is_drained:
            return
        if len({length for _, length, _ in self._buffer}) == 1:
            some = [sample for sample, _, _ in self._buffer[:: 1 + len(self._buffer) // _LOOKED_AT]]
            is_capped = self._batching.options.max_tokens is not None
            check_one_length(some, self._batching.source.measurer, is_capped)

    def _hold(self, sample: Any, length: Length, place: int) -> bool:
        """Put it in the buffer, if it fits. One that will be split counts as its last piece."""
        if self._batching.oversize == "split" and self._oversize.excess(length):
            self._to_split[place] = length
            length = self._oversize.last_piece(length, place)
        elif self._oversize.is_over(length, place):
            return False
        self._buffer.append((sample, length, place))
        return True

    def _release(self) -> None:
        buffer = self._buffer
        places = self._places()
        ages = (self.reader.count - places) / self._batching.buffer_size
        lengths = [length for _, length, _ in buffer]
        chosen = self._batching.release(lengths, ages, self._rng, self._is_drained)
        gone = np.fromiter(chain.from_iterable(chosen), np.int64)
        layout = np.concatenate([places[gone], [len(batch) for batch in chosen]])
        self.released = zlib.crc32(layout.astype("<i8").tobytes(), self.released)
        if self._to_split:
            self._ready += self._with_pieces(chosen)
        else:
            self._ready += ([buffer[at][0] for at in batch] for batch in chosen)
        self._buffer = [buffer[at] for at in np.delete(np.arange(len(buffer)), gone).tolist()]
        self._next_snapshot = 0

    def _with_pieces(self, chosen: list[list[int]]) -> list[list[Any]]:
        """Each piece but a sample's last fills a batch by itself."""
        measurer = self._batching.source.measurer
        batches: list[list[Any]] = []
        for batch in chosen:
            samples = []
            for sample, _, place in (self._buffer[at] for at in batch):
                if place in self._to_split:
                    length = self._to_split.pop(place)
                    *whole, sample = self._oversize.pieces(sample, length, place, measurer)
                    batches += ([piece] for piece in whole)
                samples.append(sample)
            batches.append(samples)
        return [batches[number] for number in self._rng.permutation(len(batches))]

    def _places(self) -> Array:
        return np.array([place for _, _, place in self._buffer], np.int64)

    def _take_snapshot(self) -> None:
        reader = self.reader
        held = self._places()
        self.snapshot = Snapshot(
            batches=self.batches,
            released=self.released,
            samples=reader.count,
            held=held,
            random=dict(self._rng.bit_generator.state),
            mark=reader.mark_before(held.min(initial=reader.count)),
            start=reader.start,
        ).to_text()
        self._next_snapshot = reader.count + self._batching.buffer_size  # or after a release

    def _restore(self, snapshot: Snapshot) -> None:
        held = set(snapshot.held.tolist())
        oldest = min(held, default=snapshot.samples)
        reader = self.reader
        for place, sample, length in islice(reader.samples, snapshot.samples - reader.count):
            if place in held:
                self._hold(sample, length, place)
            elif place < oldest:
                reader.mark_before(place)  # so that a long replay does not keep every mark
        self.batches = snapshot.batches
        self.released = snapshot.released
        self._rng.bit_generator.state = snapshot.random
