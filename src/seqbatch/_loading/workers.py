"""What the copies of a stream in DataLoader workers must know of each other."""

import zlib
from typing import Any

import torch
from torch.utils.data import get_worker_info

from seqbatch._loading.position import Position, Saved

_WATCHED = 64  # workers whose samples are compared


def worker_place() -> tuple[int, int]:
    """This worker and their number. One worker gives the same batches as none."""
    worker = get_worker_info()
    return (worker.id, worker.num_workers) if worker else (0, 1)


class SharedState:
    """The epoch and two digests of each worker's samples, in shared memory.

    Slot 0 packs the epoch with a mark of the pass that took it (0 for none yet). As one int64 it is
    read and written whole, so workers that start together agree without a lock.
    """

    def __init__(self) -> None:
        self._slots = torch.zeros(1 + 2 * _WATCHED, dtype=torch.int64, device="cpu").share_memory_()
        self._view = self._slots.numpy()  # which is many times quicker to read
        self._passes = 0
        self._mark = 0

    def encode(self) -> dict[str, Any]:
        """For a pickle. On its way to a spawned worker, the tensor stays the same memory."""
        return {"slots": self._slots, "passes": self._passes, "mark": self._mark}

    def decode(self, values: dict[str, Any]) -> None:
        slots = values["slots"]
        if slots.is_shared() and slots.shape == self._slots.shape:
            self._slots = slots
            self._view = slots.numpy()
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
        self._passes += 1
        worker = get_worker_info()
        # All workers of a pass share a base seed. Persistent ones keep it, but count their passes.
        name = (worker.seed - worker.id if worker else None, self._passes)
        self._mark = zlib.crc32(repr(name).encode()) or 1
        epoch, mark = divmod(int(self._slots[0]), 2**32)
        # Another worker of this very pass may have taken its epoch already.
        position = Position(epoch, mark not in (0, self._mark), resumed).begin()
        self.take_epoch(position.epoch)
        return position

    def post(self, row: int, digest: int) -> list[int]:
        """Post this worker's digest in one of two rows. It gives that row, with 0 for none."""
        worker, workers = worker_place()
        posted = self._view[1 + row :: 2][:workers]
        if worker < _WATCHED:
            posted[worker] = digest ^ self._mark  # so that it equals none of an earlier pass
        return list(posted)
