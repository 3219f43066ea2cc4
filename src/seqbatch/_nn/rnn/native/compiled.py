"""The kernel's machine code: compiled once for each CPU, and kept on disk.

Numba's own cache would not do. It is a pickle, it runs damaged code unchecked, and it misses a
change to any file but the entry point's.
"""

import contextlib
import hashlib
import os
import threading
import zipfile
from functools import cache
from pathlib import Path
from typing import Any

from seqbatch._atomic import atomic_write
from seqbatch._nn.rnn.native import host

_lock = threading.Lock()
_workers: dict[tuple[str, str], tuple[int, Any]] = {}  # an address, and what keeps it alive

if hasattr(os, "register_at_fork"):  # a child must not inherit a compiler that is half way
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def worker_address(mode: str, direction: str) -> int:
    """Of the C function that takes a queue of jobs."""
    with _lock:
        if (mode, direction) not in _workers:
            _workers[mode, direction] = _load_or_compile(mode, direction)
        return _workers[mode, direction][0]


def _load_or_compile(mode: str, direction: str) -> tuple[int, Any]:
    # The file may be missing, or damaged, which a zip's own checksums show.
    with contextlib.suppress(Exception), zipfile.ZipFile(_path(mode, direction)) as archive:
        return _link(archive.read("name").decode(), archive.read("code"))

    from seqbatch._nn.rnn.native.kernel.worker import compile_worker

    worker = compile_worker(mode, direction)
    with contextlib.suppress(OSError, RuntimeError):  # read-only, or no home folder
        _, _, (code, _) = worker._library.serialize_using_object_code()
        with atomic_write(_path(mode, direction)) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr("name", worker.native_name)
            archive.writestr("code", code)
    return worker.address, worker


def _link(name: str, code: bytes) -> tuple[int, Any]:
    """In an engine of its own, as other processes may have given other cells the same names."""
    from llvmlite import binding
    from numba.core.registry import cpu_target
    from numba.core.runtime import rtsys

    rtsys.initialize(cpu_target.target_context)  # the code names functions of Numba's runtime
    target = binding.Target.from_triple(binding.get_process_triple())
    engine = binding.create_mcjit_compiler(
        binding.parse_assembly(""), target.create_target_machine(jit=True)
    )
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(name), engine


def _path(mode: str, direction: str) -> Path:
    import numba

    root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root, "seqbatch", f"{mode.lower()}-{direction}-{_digest()}.zip")


@cache
def _digest() -> str:
    """Of all that the machine code depends on."""
    import llvmlite
    import numba

    here = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted([here / "job.py", *here.glob("kernel/*.py")])]
    versions = numba.__version__, llvmlite.__version__
    facts = (*versions, *host.describe(), host.vector_width(), *sources)
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
