"""What the copies of a stream in DataLoader workers must know of each other."""

import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch.utils.data import get_worker_info

from seqbatch._frameworks.dataloader import first_workers_number
from seqbatch._loading.position import Position, Saved

MAX_WORKERS = 256

Topic = Literal[
    "lengths",
    "contents",
    "second look",
    "share",
    "sequence",
    "sum of lengths",
    "longest",
    "sum of digests",
    "turn",
]

_TOPICS = get_args(Topic)
_MEMORY = 3  # numbers that each worker keeps for its successor in the next pass
_COLUMNS = _MEMORY + 2 * len(_TOPICS)


def worker_place() -> tuple[int, int]:
    """This worker and their number. One worker gives the same batches as none."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


class SharedState:
    """The epoch, and a row of notes for each worker, in shared memory.

    Slot 0 packs the epoch with a mark of the pass that took it (0 for none yet). As one int64 it is
    read and written whole, so workers that start together agree without a lock.
    """

    def __init__(self) -> None:
        slots = torch.zeros(1 + MAX_WORKERS * _COLUMNS, dtype=torch.int64, device="cpu")
        self._use(slots.share_memory_())
        self._passes = 0
        self._mark = 0
        self.is_of_one_worker = get_worker_info() is not None  # which has made the stream itself

    def _use(self, slots: torch.Tensor) -> None:
        self._slots = slots
        self._view = slots.numpy()  # which is many times quicker to read
        self._rows = self._view[1:].reshape(MAX_WORKERS, _COLUMNS)

    def encode(self) -> dict[str, Any]:
        """For a pickle. On its way to a spawned worker, the tensor stays the same memory."""
        return {"slots": self._slots, "passes": self._passes, "mark": self._mark}

    def decode(self, values: dict[str, Any]) -> None:
        slots = values["slots"]
        if slots.is_shared() and slots.shape == self._slots.shape:
            self._use(slots)
        else:
            self._slots[0] = slots[0]  # a copy has workers of its own
        self._passes = values["passes"]
        self._mark = values["mark"]

    def position(self, resumed: Saved | None) -> Position[Saved]:
        """Workers move the epoch on for all copies. Each copy has its own resumed place."""
        epoch, mark = divmod(int(self._slots[0]), 2**32)
        return Position(epoch, mark != 0, resumed)

    def is_read_elsewhere(self) -> bool:
        return self._view.item(0) % 2**32 not in (0, self._mark)

    def take_epoch(self, epoch: int) -> None:
        """Make the pass that has begun here one of `epoch`."""
        self._slots[0] = epoch << 32 | self._mark

    def set_epoch(self, epoch: int) -> None:
        if epoch >= 2**31:
            raise ValueError(f"epoch must be under 2**31, but is {epoch}.")
        self._slots[0] = epoch << 32

    def begin_pass(self, resumed: Saved | None) -> Position[Saved]:
        """The position of the pass that starts now."""
        if (workers := worker_place()[1]) > MAX_WORKERS:
            raise ValueError(f"A stream takes up to {MAX_WORKERS} workers, but has {workers}.")
        self._passes += 1
        # Persistent workers keep their numbers, but count their passes.
        name = (first_workers_number(), self._passes)
        self._mark = zlib.crc32(repr(name).encode()) or 1
        epoch, mark = divmod(int(self._slots[0]), 2**32)
        # Another worker of this very pass may have taken its epoch already.
        position = Position(epoch, mark not in (0, self._mark), resumed).begin()
        self.take_epoch(position.epoch)
        return position

    def post(self, topic: Topic, value: int) -> None:
        """For the other workers of this pass."""
        row = self._row_of(worker_place()[0])
        column = _MEMORY + 2 * _TOPICS.index(topic)
        row[column] = value
        row[column + 1] = self._mark  # last, as it says that the value is there

    def posted(self, topic: Topic) -> list[int]:
        """What the workers of this pass have posted so far."""
        return [value for [value] in self.posted_together([topic])]

    def posted_together(self, topics: Sequence[Topic]) -> list[list[int]]:
        """The values of each worker that has posted all of these topics."""
        columns = np.array([_MEMORY + 2 * _TOPICS.index(topic) for topic in topics])
        rows = map(self._row_of, range(worker_place()[1]))
        return [row[columns].tolist() for row in rows if (row[columns + 1] == self._mark).all()]

    @contextmanager
    def one_at_a_time(self) -> Iterator[None]:
        """Each worker of this pass raises a flag, and goes on when it sees no other."""
        try:
            self.post("turn", 1)
            while sum(self.posted("turn")) > 1:
                self.post("turn", 0)
                time.sleep((1 + worker_place()[0]) / 1000)
                self.post("turn", 1)
            yield
        finally:
            self.post("turn", 0)

    def _row_of(self, worker: int) -> Any:
        """By the process's number, as the workers of an abandoned pass may still be running."""
        return self._rows[((first_workers_number() or 0) + worker) % MAX_WORKERS]

    @property
    def memory(self) -> Any:
        """An array that outlives this worker. The worker of its number in the next pass gets it."""
        return self._rows[worker_place()[0], :_MEMORY]
