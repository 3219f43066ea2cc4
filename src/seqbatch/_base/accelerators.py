"""Wait for the accelerators that a step uses, and read their memory."""

import gc
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

# cuDNN has no other word for a workspace that does not fit than a plain NOT_SUPPORTED.
_OUT_OF_MEMORY = re.compile(
    r"(out of|not enough|can't allocate|cannot allocate) memory|alloc(ation)?[_ ]failed"
    r"|cudnn_status_not_supported\b",
    re.IGNORECASE,
)

_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Accelerators:
    """The devices of one kind that report holding memory. The CPU is none of them."""

    api: Any = None  # `torch.cuda` or `torch.accelerator`, which have the same functions
    indices: tuple[int, ...] = ()
    is_unreported: bool = False  # there is an accelerator, but torch reports no memory for it

    def synchronize(self) -> None:
        if (xla := sys.modules.get("torch_xla")) is not None:
            xla.sync(wait=True)  # it computes nothing until it is asked
        if self.api is None:
            return
        for index in self.indices or [None]:
            try:
                self.api.synchronize(index)
            except RuntimeError:
                if self.api is torch.cuda:
                    raise
                # Some backends cannot synchronise, so wait by reading a value back.
                device = self.api.current_accelerator() if index is None else index
                torch.zeros(1, device=device).cpu()

    def reset_peaks(self) -> None:
        for index in self.indices:
            self.api.reset_peak_memory_stats(index)

    def peaks(self) -> list[int]:
        return [self.api.max_memory_allocated(index) for index in self.indices]

    def allocated(self) -> list[int]:
        return [self.api.memory_allocated(index) for index in self.indices]

    def free(self) -> list[int]:
        self.release_memory()
        read = self.api.mem_get_info if self.api is torch.cuda else self.api.get_memory_info
        return [read(index)[0] for index in self.indices]

    def release_memory(self) -> None:
        gc.collect()
        if self.indices:
            self.api.empty_cache()


def accelerators_in_use() -> Accelerators:
    """Asking the allocator, unlike synchronising, makes no context on the other devices."""
    api: Any = torch.cuda
    if not api.is_initialized():
        api = torch.accelerator
        if not api.is_available() or api.current_accelerator().type == "cuda":
            return Accelerators(is_unreported="torch_xla" in sys.modules)
    try:
        used = [index for index in range(api.device_count()) if api.memory_reserved(index)]
    except (AttributeError, RuntimeError):
        used = []
    return Accelerators(api, tuple(used), is_unreported=not used and api is not torch.cuda)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def unless_out_of_memory(work: Callable[[], _Found]) -> _Found | None:
    """The result of `work`, or None if it runs out of memory. What it held is then released."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    accelerators_in_use().release_memory()  # outside `except`, as the exception holds the tensors
    return None
