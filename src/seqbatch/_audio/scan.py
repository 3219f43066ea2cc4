"""Read many files' headers."""

import time
from concurrent.futures import ThreadPoolExecutor

from seqbatch._audio.decode import AudioFault, read_header
from seqbatch._audio.headers import Header
from seqbatch._base.messages import progress

_CHUNK = 64
_THREADS = 16
_SLOW_HEADER = 2e-4  # seconds: under this, threads cost more than the waiting that they hide


def _headers(paths: list[str]) -> list[Header | AudioFault]:
    found: list[Header | AudioFault] = []
    for path in paths:
        try:
            found.append(read_header(path))
        except AudioFault as fault:
            found.append(fault.with_traceback(None))
    return found


def scan_headers(paths: list[str]) -> dict[str, Header | AudioFault]:
    """One at a time while that is quick, and in threads once the disk or a decoder is slow."""
    chunks = iter([paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK)])
    found: list[Header | AudioFault] = []
    with progress("Reading headers", len(paths), unit=" files") as bar:
        began = time.perf_counter()
        for chunk in chunks:
            found += _headers(chunk)
            bar.update(len(chunk))
            if time.perf_counter() - began > _SLOW_HEADER * len(found):
                break
        pool = ThreadPoolExecutor(_THREADS)
        try:
            for some in pool.map(_headers, chunks):
                found += some
                bar.update(len(some))
        finally:
            pool.shutdown(cancel_futures=True)
    return dict(zip(paths, found, strict=True))
