"""Run jobs on torch's threads. They share no results, so they need no barrier."""

import ctypes
import os
import threading
from array import array
from functools import cache
from itertools import chain
from typing import Any

import torch

from seqbatch._nn.rnn.native.job import Job

_Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # a call releases the GIL
_FIRST_PROCESS = os.getpid()


def run_jobs(worker: int, jobs: list[Job], threads: int) -> None:
    """`worker` is the address of the compiled function in kernel/worker.py."""
    queue = array("q", chain((0, len(jobs)), *jobs))
    address, threads = queue.buffer_info()[0], min(threads, len(jobs))
    if threads == 1:
        _Worker(worker)(address)
    elif os.getpid() == _FIRST_PROCESS and (run_in_pool := _openmp_pool()):
        # In a forked child that pool hangs. A team of torch's size is one that it need not rebuild.
        run_in_pool(worker, address, torch.get_num_threads(), 0)
    else:
        _run_in_python_threads(_Worker(worker), address, threads)


@cache
def _openmp_pool() -> Any:
    """torch's idle threads spin for a while, so threads of our own would have to fight them."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    function.restype = None
    return function


def _run_in_python_threads(work: Any, address: int, count: int) -> None:
    helpers, interruption = [], None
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
