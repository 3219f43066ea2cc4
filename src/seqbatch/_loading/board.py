"""Notes that ranks leave for one another in the process group's store.

Unlike a collective, a note cannot interleave with DDP's, and a DataLoader worker can leave one.
"""

import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as distributed
from torch.utils.data import get_worker_info

from seqbatch._frameworks.torch_distributed import store_of, timeout_of
from seqbatch._loading.ranks import world_size

PATIENCE = 10.0  # seconds of waiting, after which we say what for
_LONGEST_PAUSE = 0.1

_log = logging.getLogger("seqbatch")


@dataclass(frozen=True)
class Address:
    """What a DataLoader worker needs to reach the store. It must not use its parent's socket."""

    rank: int
    size: int
    timeout: float
    location: tuple[str, int] | str | None  # a host and port, a file, or None for another kind


class Board:
    def __init__(self, store: Any, address: Address) -> None:
        self._store = distributed.PrefixStore(f"seqbatch/{address.size}", store)
        self.rank = address.rank
        self.size = address.size
        self.timeout = address.timeout

    @classmethod
    def of_this_process(cls) -> "Board":
        return cls(store_of(None), own_address())

    @classmethod
    def at(cls, address: Address) -> "Board":
        """The same notes for a rank and for its workers, which cannot know its store's prefixes."""
        if get_worker_info() is None:
            return cls(_bare_store(), address)
        return cls(_connect(address, os.getpid()), address)

    def write(self, key: str, value: Any) -> None:
        self._store.set(key, json.dumps(value))

    def read(self, key: str) -> Any:
        """None if nobody has written it."""
        found = self.read_all([key])
        return found and found[0]

    def read_all(self, keys: list[str]) -> list[Any] | None:
        """None until all have been written."""
        if not self._store.check(keys):
            return None
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def add(self, key: str, number: int) -> int:
        """A counter's new value. It starts at 0."""
        return self._store.add(key, number)

    def advance(self, key: str, value: int) -> None:
        """Add 1 to a counter if it has that value, so that two ranks do not both add it."""
        self._store.compare_set(key, str(value), str(value + 1))

    def erase(self, key: str) -> None:
        self._store.delete_key(key)


def has_other_ranks() -> bool:
    """Under torch's fake backend, the other ranks do not exist."""
    return world_size() > 1 and distributed.get_backend() != "fake"


def _bare_store() -> Any:
    store = store_of(None)
    while isinstance(store, distributed.PrefixStore):
        store = store.underlying_store
    return store


@cache
def _connect(address: Address, process: int) -> Any:
    """Once in each process, as torch looks up host names, which may take seconds."""
    if address.location is None:
        raise RuntimeError(
            "A DataLoader worker cannot reach this process group's store, so the ranks cannot "
            "compare their samples. Pass rank and world_size to the stream, or world_size=1 if "
            "each rank has samples of its own."
        )
    if isinstance(address.location, str):
        return distributed.FileStore(address.location, -1)
    return distributed.TCPStore(*address.location, timeout=timedelta(seconds=address.timeout))


def own_address() -> Address:
    store = _bare_store()
    location: tuple[str, int] | str | None = None
    if isinstance(store, distributed.TCPStore):
        location = store.host, store.port
    elif isinstance(store, distributed.FileStore):
        location = store.path  # type: ignore[attr-defined]
    timeout = timeout_of(None).total_seconds()
    return Address(distributed.get_rank(), distributed.get_world_size(), timeout, location)


def unless_closed() -> suppress:
    """For a check that may come after rank 0 has finished its job, and taken the store with it."""
    return suppress(distributed.DistNetworkError)


def wait_until(is_done: Callable[[], Any], timeout: float, for_what: str) -> Any:
    """The first true result of `is_done`. `for_what` goes on after "Waiting for"."""
    began = time.monotonic()
    has_said = False
    while not (result := is_done()):
        waited = time.monotonic() - began
        if waited > timeout:
            raise RuntimeError(f"Waited {waited:.0f} s in vain for {for_what}")
        if waited > PATIENCE and not has_said:
            has_said = True
            _log.warning("seqbatch is waiting for %s", for_what)
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE))
    return result
