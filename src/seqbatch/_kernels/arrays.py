"""Kernels work on raw memory, so each array is checked here before its address is taken."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array

WIDEST = 16  # floats in the widest vector, and in a cache line. Buffers are padded to it.


_allocators: list[Callable[[tuple[int, ...]], Array]] = [partial(np.empty, dtype=np.float32)]


@contextmanager
def allocating_by(allocator: Callable[[tuple[int, ...]], Array]) -> Iterator[None]:
    """Meanwhile, kernels get their float32 arrays from this function of a shape."""
    _allocators.append(allocator)
    try:
        yield
    finally:
        _allocators.remove(allocator)


def whole_vectors(floats: int) -> int:
    """Rounded up to a multiple of the widest vector."""
    return -(-floats // WIDEST) * WIDEST


def address_of(array: Array, dtype: Any, *shape: int) -> int:
    """The address, in floats. The caller keeps the array alive for as long as a job needs it."""
    flags = array.flags
    if not (array.dtype == dtype and array.shape == shape and flags.c_contiguous and flags.aligned):
        raise ValueError(
            f"A kernel needs a contiguous {np.dtype(dtype)} array of shape {shape}, but got a "
            f"{array.dtype} one of shape {array.shape} and strides {array.strides}."
        )
    return array.ctypes.data // 4


def allocate(floats: int) -> tuple[Array, int]:
    """Uninitialised float32 that begins at a cache line, and its address.

    NumPy asks for huge pages, which saves most of the page faults that torch's memory costs.
    """
    array = _allocators[-1]((floats + WIDEST,))
    address = ctypes.addressof(ctypes.c_char.from_buffer(array.data)) // 4  # `.ctypes` is slower
    first = -address % WIDEST
    return array[first : first + floats], address + first


def new_result(*shape: int) -> Array:
    """Uninitialised float32 that owns its memory, to hand to a user."""
    return _allocators[-1](shape)


class Scratch:
    """Named buffers of these many floats, cut from one allocation that lives as long as this."""

    def __init__(self, floats: dict[str, int]) -> None:
        self._memory, first = allocate(sum(floats.values()))
        self.addresses = dict(zip(floats, accumulate(floats.values(), initial=first), strict=False))
