"""Kernels' machine code on disk.

Numba's own cache would not do. It is a pickle, it runs damaged code unchecked, and it misses a
change to any file but the entry point's.
"""

import contextlib
import hashlib
import os
import re
import sys
import zipfile
from pathlib import Path

from seqbatch._base.atomic import atomic_write
from seqbatch._frameworks.numba import describe_target, load_runtime
from seqbatch._kernels import host
from seqbatch._kernels.threads import Worker

# Any other setting of Numba's may change the code, as NUMBA_OPT and NUMBA_BOUNDSCHECK do.
_IDLE_SETTINGS = re.compile("CUDA|THREAD|CACHE|PROFILER")


def cache_path(name: str, sources: list[Path]) -> Path | None:
    """Named by a digest of all that decides the code. None where there is no home folder."""
    import numba

    settings = [
        (setting, value)
        for setting, value in sorted(vars(numba.config).items())
        if re.fullmatch("[A-Z][A-Z0-9_]*", setting) and not _IDLE_SETTINGS.search(setting)
    ]
    compiler = (sys.version_info[:2], host.versions(), settings)
    facts = (compiler, describe_target(), host.vector_width(), [*map(Path.read_bytes, sources)])
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    try:
        root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    except RuntimeError:
        return None
    return Path(root, "seqbatch", f"{name}-{digest}.zip")


def load_worker(path: Path | None) -> Worker | None:
    """None if the file is missing, or damaged, which a zip's own checksums show."""
    if path is None:
        return None
    try:
        with zipfile.ZipFile(path) as archive:
            symbol = archive.read("name").decode()
            code = archive.read("code")
    except Exception:  # zipfile raises many kinds
        return None
    return _link(symbol, code)


def save_code(path: Path | None, symbol: str, code: bytes) -> None:
    """Where the folder cannot be written, each process compiles for itself."""
    if path is None:
        return
    with (
        contextlib.suppress(OSError),
        atomic_write(path) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        archive.writestr("name", symbol)
        archive.writestr("code", code)


def _link(symbol: str, code: bytes) -> Worker | None:
    """In an engine of its own, as other processes may have given other kernels the same names."""
    from llvmlite import binding

    load_runtime()
    target = binding.Target.from_triple(binding.get_process_triple())
    engine = binding.create_mcjit_compiler(
        binding.parse_assembly(""), target.create_target_machine(jit=True)
    )
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address(symbol)
    return Worker(address, engine) if address else None
