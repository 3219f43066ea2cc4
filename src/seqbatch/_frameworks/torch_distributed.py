"""What torch keeps to itself of a process group: its store, its timeout, and how to make one."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as distributed

from seqbatch._frameworks.dataloader import relying_on


@relying_on("torch")
def store_of(group: Any) -> Any:
    """`group` is a process group, or None for all ranks."""
    given: Any = group or distributed.group.WORLD
    return distributed.distributed_c10d._get_process_group_store(given)


@relying_on("torch")
def timeout_of(group: Any) -> timedelta:
    """The one that the user gave it. A backend that does not tell has that of its store."""
    given: Any = group or distributed.group.WORLD
    options = (getattr(given._get_backend(kind), "options", None) for kind in given._device_types)
    timeouts: list[timedelta] = [one._timeout for one in options if one is not None]
    return max(timeouts or [store_of(group).timeout])


@relying_on("torch")
def gloo_twin(group: Any) -> Any:
    """A group of the same ranks on the host. Only they take part in making it.

    `new_group` would name it by how many groups this rank is in, on which they may not agree.
    """
    # A restarted job may find the addresses of an earlier one in the store.
    made = store_of(group).add("seqbatch groups", 0)
    store = distributed.PrefixStore(f"seqbatch group {made}", store_of(group))
    rank = distributed.get_rank(group)
    size = distributed.get_world_size(group)
    backend: Any = distributed.ProcessGroupGloo(store, rank, size, timeout_of(group))
    store_of(group).compare_set("seqbatch groups", str(made), str(made + 1))
    twin: Any = distributed.ProcessGroup(store, rank, size)
    kind = distributed.ProcessGroup.BackendType.GLOO
    twin._set_default_backend(kind)
    twin._register_backend(torch.device("cpu"), kind, backend)
    return twin
