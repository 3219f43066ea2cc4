"""Run jobs, on torch's threads if on several. They share no results, so they need no barrier."""

import ctypes
import os
import struct
import threading
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # a call releases the GIL
_FIRST_PROCESS = os.getpid()


class Worker:
    """The compiled function in code/worker.py. `owner` is what keeps its machine code alive."""

    def __init__(self, address: int, owner: Any) -> None:
        self._address = address
        self._function = _Function(address)
        self._owner = owner

    def run(self, jobs: Sequence[Sequence[int]], threads: int = 1) -> None:
        queue = array("q", (0, len(jobs)))
        for job in jobs:
            queue.frombytes(struct.pack(f"{len(job)}q", *job))
        queue_address = queue.buffer_info()[0]
        threads = min(threads, len(jobs))
        if threads <= 1:
            self._function(queue_address)
        elif os.getpid() == _FIRST_PROCESS and (run_in_pool := _openmp_pool()):
            # In a forked child that pool hangs. A size of 0 means torch's own team, as it stands.
            run_in_pool(self._address, queue_address, 0, 0)
        else:
            _run_in_python_threads(self._function, queue_address, threads)


@cache
def _openmp_pool() -> Any:
    """torch's idle threads spin for a while, so threads of our own would have to fight them."""
    from seqbatch._frameworks.torch import extension_path

    # A runtime that is preloaded, and so in the program itself, takes the place of torch's own.
    for find_path in (lambda: None, extension_path):
        with suppress(OSError, AttributeError, TypeError):  # it has no OpenMP, or is on Windows
            runtime = ctypes.CDLL(find_path())
            if _is_torchs_runtime(runtime):
                function = runtime.GOMP_parallel
                function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
                function.restype = None
                return function
    return None


def _is_torchs_runtime(runtime: ctypes.CDLL) -> bool:
    """Whether torch notices a change to its number of threads."""
    import torch

    other = torch.get_num_threads() + 1
    own = runtime.omp_get_max_threads()
    runtime.omp_set_num_threads(other)
    try:
        return torch.get_num_threads() == other
    finally:
        runtime.omp_set_num_threads(own)


def _run_in_python_threads(work: Any, address: int, count: int) -> None:
    helpers = []
    interruption = None
    try:
        for _ in range(count - 1):
            done = threading.Event()
            threading.Thread(target=lambda done=done: (work(address), done.set())).start()
            helpers.append(done)
        work(address)
    finally:
        # Even after Ctrl-C: the helpers write to buffers that the caller is about to free.
        while not all(done.is_set() for done in helpers):
            try:
                for done in helpers:
                    done.wait()
            except KeyboardInterrupt as error:
                interruption = error
    if interruption:
        raise interruption
