"""Recordings in which libsndfile cannot seek exactly, decoded once into temporary files.

Each segment would otherwise decode its recording from the start, in a time that grows with the
square of the recording's length.
"""

import os
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array

MAX_BYTES = 4 * 2**30  # in one process; only the recording in use may take it further
MAX_RECORDINGS = 32
_BLOCK = 120 * 512  # whole blocks of PAF and SDS, whose last one cannot be read in two parts


class _Recording:
    """One recording, decoded into a temporary file as far as it has been read."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._dtype = np.dtype(np.float32 if file.format == "MP3" else np.float64)  # its decoder's
        self._step = self._dtype.itemsize * file.channels
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        self.size = 0  # in bytes

    def read(self, start: int, count: int) -> Array:
        self._copy.seek(self.size)
        while self.size < (start + count) * self._step:
            block = self._file.read(_BLOCK, dtype=self._dtype.name)
            if not len(block):
                break
            self.size += self._copy.write(block.tobytes())
        self._copy.seek(start * self._step)
        values = np.frombuffer(self._copy.read(count * self._step), self._dtype)
        return values.astype(np.float64).reshape(-1, self._file.channels)

    def close(self) -> None:
        self._file.close()
        self._copy.close()


class DecodedRecordings:
    """An LRU cache of decoded recordings."""

    def __init__(self) -> None:
        self._begin()
        if hasattr(os, "register_at_fork"):  # a child would share the files' positions
            os.register_at_fork(after_in_child=self._begin)

    def _begin(self) -> None:
        self._lock = threading.Lock()
        self._recordings: OrderedDict[Any, _Recording] = OrderedDict()

    def has(self, key: Any) -> bool:
        return key in self._recordings

    def read(self, key: Any, open_file: Callable[[], Any], start: int, count: int) -> Array:
        """(count, channels), or fewer at the end. `key` changes whenever the file does."""
        with self._lock:
            recording = self._recordings.pop(key, None) or _Recording(open_file())
            signal = recording.read(start, count)  # after an error, it is forgotten
            self._make_room(recording.size)
            self._recordings[key] = recording
            return signal

    def _make_room(self, needed: int) -> None:
        kept = self._recordings
        while kept and (
            len(kept) >= MAX_RECORDINGS
            or needed + sum(one.size for one in kept.values()) > MAX_BYTES
        ):
            kept.popitem(last=False)[1].close()
