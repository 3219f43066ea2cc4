"""A kernel: compiled at its first use, checked, and kept on disk.

Its twin is the plain code that gives the same result, and that runs when the kernel cannot.
"""

import importlib
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from seqbatch._base.messages import warn_once
from seqbatch._frameworks.numba import object_code
from seqbatch._kernels import host
from seqbatch._kernels.cache import cache_path, load_worker, save_code
from seqbatch._kernels.threads import Worker

_lock = threading.Lock()

if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is half way
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class Kernel:
    """Machine code for one type of job.

    Args:
        subject: what it computes, for messages. Kernels of one subject share one warning.
        job_type: a named tuple of integers, which are sizes and addresses.
        module: has `build(*variant)`, which gives the function that runs one job. It is imported
            only to compile. Its folder, and the job type's file, must hold all of its source.
        check: runs a tiny case on the new worker, and raises if the twin's result differs.
        variant: the arguments of `build`.
    """

    def __init__(
        self,
        subject: str,
        job_type: type,
        module: str,
        check: Callable[[Worker], None],
        variant: tuple[str, ...] = (),
    ) -> None:
        self._subject = subject
        self._job_type = job_type
        self._module = module
        self._check = check
        self._variant = variant
        self._worker: Worker | None = None
        self._failure: str | None = None

    def why_not(self) -> str | None:
        """The end of a sentence that says why it cannot run, if so. The first call readies it."""
        if reason := host.why_no_numba():
            return reason
        if self._worker is None:
            with _lock:
                if self._worker is None and self._failure is None:
                    self._prepare()
        return self._failure

    @property
    def worker(self) -> Worker:
        reason = self.why_not()
        if self._worker is None:
            raise RuntimeError(f"The {self._subject} kernel {reason}.")
        return self._worker

    def _prepare(self) -> None:
        try:
            name = "-".join([self._subject, *self._variant]).lower()
            path = cache_path(name, self._source_files())
            self._worker = load_worker(path) or self._compile(path)
        except Exception as error:  # a compiler, or a Numba that we do not know, raises all sorts
            self._failure = warn_of_failure(self._subject, error)

    def _source_files(self) -> list[Path]:
        top = Path(__file__).parent.parent.parent
        own_folder = top.joinpath(*self._module.split(".")).parent
        shared_folder = Path(__file__).with_name("code")
        job_file = Path(str(sys.modules[self._job_type.__module__].__file__))
        return [job_file, *sorted(own_folder.glob("*.py")), *sorted(shared_folder.glob("*.py"))]

    def _compile(self, path: Path | None) -> Worker:
        _explain_the_pause()
        from seqbatch._kernels.code.worker import compile_worker

        run = importlib.import_module(self._module).build(*self._variant)
        function = compile_worker(run, self._job_type)
        worker = Worker(function.address, function)
        code = object_code(function)
        # A new thread has none of the caller's modes of torch, such as autocast or checkpointing.
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self._check, worker).result()
        save_code(path, function.native_name, code)
        return worker


def warn_of_failure(subject: str, error: Exception) -> str:
    """Returns the end of a sentence that says why that kernel cannot run."""
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    failure = f"could not be built with {host.versions()} ({cause})"
    warn_once(
        f"the {subject} kernel",
        f"seqbatch's {subject} kernel {failure}, so slower code gives the same results. Try "
        "another version of Numba, or upgrade seqbatch.",
    )
    return failure


def require_close(found: Any, expected: Any, tolerance: float) -> None:
    """For a kernel's `check`."""
    if not np.allclose(found, expected, rtol=tolerance, atol=tolerance):
        raise ArithmeticError("its result for a small test is wrong")


@cache
def _explain_the_pause() -> None:
    print(
        "seqbatch is compiling its kernels for this CPU. Each takes some seconds at its first "
        "use, and is kept for later runs.",
        file=sys.stderr,
        flush=True,
    )
