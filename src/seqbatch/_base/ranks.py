"""Let the ranks of a group tell each other small things, on the host."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as distributed

from seqbatch._base.arguments import Array

Found = TypeVar("Found")

_host_groups: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()


def has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class Ranks:
    """Each method is collective. They use a group of their own, which DDP's cannot interleave."""

    def __init__(self, group: Any) -> None:
        """`group` is a process group, or None for all ranks."""
        self.rank = 0
        self.size = 1
        if has_process_group():
            self.rank = distributed.get_rank(group)
            self.size = distributed.get_world_size(group)
        if self.rank < 0:
            raise ValueError("This rank is not in group. Pass each rank the group that it is in.")
        self._group = _host_group(group) if self.size > 1 else None

    def numbers(self, own: list[float]) -> Array:
        """(ranks, k), from each rank's k."""
        return self.post(own)()

    def post(self, own: list[float]) -> Callable[[], Array]:
        """Begin `numbers` in the background. The function waits for its result."""
        table = np.zeros((self.size, len(own)))
        table[self.rank] = own
        if self.size == 1:
            return lambda: table
        rows = list(torch.from_numpy(table))
        work = distributed.all_gather(rows, rows[self.rank].clone(), self._group, async_op=True)

        def result() -> Array:
            work.wait()
            return table

        return result

    def objects(self, own: Any) -> list[Any]:
        found = [own] * self.size
        if self.size > 1:
            with torch.device("cpu"):
                distributed.all_gather_object(found, own, self._group)
        return found

    def results_of(self, work: Callable[[], Found]) -> list[Found]:
        """The result of `work` on each rank. If it fails on one, it fails on all."""
        try:
            own = work()
        except Exception as error:
            self.raise_together(error)
        self.raise_together(None)
        return self.objects(own)

    def raise_together(self, error: Exception | None) -> None:
        """If any rank has an error, all raise, so that none waits for ever."""
        failures = self.objects(error and f"{type(error).__name__}: {error}")
        if error is not None:
            raise error
        for rank, failure in enumerate(failures):
            if failure is not None:
                raise RuntimeError(f"Rank {rank} failed with {failure}")


def _host_group(group: Any) -> Any:
    given = group or distributed.group.WORLD
    if given not in _host_groups:
        members = distributed.get_process_group_ranks(given)
        is_part = len(members) < distributed.get_world_size()  # the others are not here to join in
        _host_groups[given] = distributed.new_group(
            members, backend="gloo", use_local_synchronization=is_part
        )
    return _host_groups[given]
