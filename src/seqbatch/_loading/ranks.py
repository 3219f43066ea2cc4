"""Let the ranks of a group tell each other small things, on the host."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as distributed

from seqbatch._base.arguments import Array
from seqbatch._frameworks.torch_distributed import gloo_twin

Found = TypeVar("Found")

_host_groups: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()
# Each group's latest collective. If we let go of it, a thread of gloo's would free its tensors and
# enter Python to do so. A DataLoader worker that is forked at that moment hangs, up to Python 3.11.
_latest_work: "WeakKeyDictionary[Any, Any]" = WeakKeyDictionary()


def has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def world_size() -> int:
    return distributed.get_world_size() if has_process_group() else 1


def own_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and world size of the process group, with which a lone argument must agree."""
    if not has_process_group():
        if rank is None and world_size is None:
            return 0, 1
        raise ValueError(
            f"rank is {rank} and world_size is {world_size}, and there is no process group to "
            "supply the missing one. Pass both, or call torch.distributed.init_process_group."
        )
    found_rank = distributed.get_rank()
    found_size = distributed.get_world_size()
    if world_size not in (None, found_size) or rank not in (None, found_rank):
        raise ValueError(
            f"rank={rank} and world_size={world_size} do not match the process group, where this "
            f"is rank {found_rank} of {found_size}. Pass both to override it, or neither."
        )
    return found_rank, found_size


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
            raise ValueError("This rank is not in `group`. Give each rank a group that holds it.")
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
            _latest_work[self._group] = work
            return table

        return result

    def objects(self, own: Any) -> list[Any]:
        found = [own] * self.size
        if self.size > 1:
            try:
                with torch.device("cpu"):
                    distributed.all_gather_object(found, own, self._group)
            except ValueError as error:  # from torch's log of a failure, which knows no such group
                raise error.__context__ or error from None
            self.numbers([0])  # in the meantime, gloo frees the tensors that we cannot keep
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


def has_host_group() -> bool:
    """Whether all ranks can talk on the host without first connecting."""
    return has_process_group() and distributed.group.WORLD in _host_groups


def _host_group(group: Any) -> Any:
    given = group or distributed.group.WORLD
    if given not in _host_groups:
        try:
            _host_groups[given] = gloo_twin(given)
        except RuntimeError as error:
            raise RuntimeError(
                "The ranks could not connect through gloo, which seqbatch uses to exchange "
                "counts on the CPU. Make this call on every rank of the group. On "
                "several nodes, set GLOO_SOCKET_IFNAME to a network interface that joins them, "
                f"such as that of NCCL_SOCKET_IFNAME. The cause: {error}"
            ) from error
    return _host_groups[given]
