"""A file of lengths, used only while it still matches the dataset. See docs/formats.md."""

import json
import logging
import os
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.atomic import atomic_write
from seqbatch._base.messages import printable, warn
from seqbatch._base.random_state import seeded
from seqbatch._samples.scan.fingerprint import fingerprint
from seqbatch._samples.scan.fingerprint_1 import fingerprint_1
from seqbatch._samples.scan.measure import Measurer

_log = logging.getLogger("seqbatch")

FORMAT_VERSION = 2
_PROBES = 8  # samples that are measured again each time the cache is used
_FIRST_KEY = '"format_version"'.encode("utf-32-le")[:-3]  # as NumPy stores it, in either byte order
_HEAD = 300  # bytes, which reach past it


def cached_lengths(
    path: Path, dataset: Any, measurer: Measurer, cache_key: str | None, scan: Callable[[], Array]
) -> Array:
    if os.path.isdir(path):
        raise ValueError(
            f"cache must be a file, but {printable(path)} is a folder. Name a file in it."
        )
    before = fingerprint(dataset, measurer, cache_key)

    def digests(version: int) -> dict[str, str]:
        return fingerprint_1(dataset, measurer) if version == 1 and cache_key is None else before

    def save(lengths: Array) -> None:
        # What reading changes, such as a counter or an open file, says nothing about the data.
        after = fingerprint(dataset, measurer, cache_key)
        kept = {name: digest for name, digest in before.items() if after.get(name) == digest}
        header = json.dumps({"format_version": FORMAT_VERSION, "fingerprint": kept})
        with atomic_write(path, _why_not_ours) as file:
            np.savez(file, header=np.array(header), lengths=lengths)

    if os.path.isfile(path) and not _why_not_ours(path):
        version, found = _load(path, digests)
        if not isinstance(found, str):
            found = _probe(found, dataset, measurer)
        if not isinstance(found, str):
            if version < FORMAT_VERSION:  # whose digests miss more changes
                with suppress(OSError):
                    save(found)
            return found
        _log.info("The length cache %s is %s. Rebuilding it.", printable(path), found)
    lengths = scan()
    try:
        save(lengths)
    except OSError as error:
        warn(f"The length cache {printable(path)} cannot be written ({error.strerror}).")
    return lengths


def _why_not_ours(path: Path) -> str | None:
    """Why the file must not be overwritten. Our caches are known by their start, even if cut."""
    try:
        with path.open("rb") as file:
            head = file.read(_HEAD)
    except OSError:
        return "It cannot be read"
    is_archive = b"PK\3\4".startswith(head[:4]) and b"header.npy".startswith(head[30:40])
    if is_archive and (len(head) < _HEAD or _FIRST_KEY in head):
        return None
    return "It is not a length cache, so it is left alone. Name another file, or delete this one"


def _load(path: Path, digests: Callable[[int], dict[str, str]]) -> tuple[int, Array | str]:
    """Its version; and the lengths, or why they cannot be used."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(str(_member(archive, "header")))
            if (version := header["format_version"]) not in (1, FORMAT_VERSION):
                return 0, f"in format {version}, which this seqbatch cannot read"
            current = digests(version)
            for name, digest in header["fingerprint"].items():
                if current.get(name) != digest:
                    return version, f"stale: {printable(name)} has changed"
            return version, _member(archive, "lengths")
    except Exception:  # zipfile, json and NumPy each have their own ways to fail
        return 0, "damaged"


def _member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        file.read()  # the checksum is verified at the end
    return array


def _probe(lengths: Array, dataset: Any, measurer: Measurer) -> Array | str:
    if lengths.shape[:1] != (len(dataset),) or lengths.dtype.kind not in "iuf":
        return "damaged"
    probes = min(_PROBES, max(2, len(lengths) // 8))
    for index in np.unique(np.linspace(0, len(lengths) - 1, probes).astype(int)).tolist():
        with seeded(index):
            sample = dataset[index]
            length = measurer(sample, f"sample {index}")
        measurer.look_at(sample)
        if not np.array_equal(length, lengths[index]):
            return f"stale: sample {index} has another length now"
    return lengths
