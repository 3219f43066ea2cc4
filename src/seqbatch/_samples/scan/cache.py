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
from seqbatch._samples.scan.measure import ChosenFields, Measurer
from seqbatch._samples.scan.worth import Survey

_log = logging.getLogger("seqbatch")

FORMAT_VERSION = 2
_PROBES = 8  # samples that are measured again each time the cache is used
_FIRST_KEY = '"format_version"'.encode("utf-32-le")[:-3]  # as NumPy stores it, in either byte order
_HEAD = 300  # bytes, which reach past it


def cached_lengths(
    path: Path,
    dataset: Any,
    measurer: Measurer,
    cache_key: str | None,
    is_capped: bool,
    scan: Callable[[], Array],
) -> Array:
    """Like `scan`, it leaves in `measurer.chosen` what was measured in place of the default."""
    if os.path.isdir(path):
        raise ValueError(
            f"cache must be a file, but {printable(path)} is a folder. Name a file in it."
        )

    def is_cache(file: str) -> bool:  # caches often lie among the data
        return os.path.splitext(file)[1] == path.suffix and not _why_not_ours(Path(file))

    before = fingerprint(dataset, measurer, cache_key, is_cache)

    def digests(version: int) -> dict[str, str]:
        return fingerprint_1(dataset, measurer) if version == 1 and cache_key is None else before

    def save(lengths: Array) -> None:
        # What reading changes, such as a counter or an open file, says nothing about the data.
        after = fingerprint(dataset, measurer, cache_key, is_cache)
        chosen = measurer.chosen
        header = {
            "format_version": FORMAT_VERSION,
            "fingerprint": {name: text for name, text in before.items() if after.get(name) == text},
            "capped": is_capped,
            "chosen": chosen and {"names": chosen.names, "axis": chosen.axis},
        }
        with atomic_write(path, _why_not_ours) as file:
            np.savez(file, header=np.array(json.dumps(header, default=str)), lengths=lengths)

    if os.path.isfile(path) and not _why_not_ours(path):
        header, found = _load(path, digests)
        if not isinstance(found, str):
            found = _probe(found, header, dataset, measurer, is_capped)
        if not isinstance(found, str):
            if "capped" not in header:  # an earlier release's, whose digests miss more changes
                with suppress(OSError):
                    save(found)
            return found
        _log.info("The length cache %s is %s. Rebuilding it.", printable(path), found)
        measurer.glimpses.clear()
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


def _load(path: Path, digests: Callable[[int], dict[str, str]]) -> tuple[Any, Array | str]:
    """Its header; and the lengths, or why they cannot be used."""
    try:
        with zipfile.ZipFile(path) as archive:
            header = json.loads(str(_member(archive, "header")))
            if (version := header["format_version"]) not in (1, FORMAT_VERSION):
                return header, f"in format {version}, which this seqbatch cannot read"
            current = digests(version)
            for name, digest in header["fingerprint"].items():
                if current.get(name) != digest:
                    return header, f"stale: {printable(name)} has changed"
            return header, _member(archive, "lengths")
    except Exception:  # zipfile, json and NumPy each have their own ways to fail
        return None, "damaged"


def _member(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(f"{name}.npy") as file:
        array: Array = np.lib.format.read_array(file, allow_pickle=False)
        file.read()  # the checksum is verified at the end
    return array


def _probe(
    lengths: Array, header: Any, dataset: Any, asked: Measurer, is_capped: bool
) -> Array | str:
    if lengths.shape[:1] != (len(dataset),) or lengths.dtype.kind not in "iuf":
        return "damaged"
    has_same_use = header.get("capped") == is_capped
    stored = header.get("chosen") if has_same_use else None
    chosen = ChosenFields(stored["names"], stored["axis"], asked.key) if stored else None
    probes = min(_PROBES, max(2, len(lengths) // 8))
    for index in np.unique(np.linspace(0, len(lengths) - 1, probes).astype(int)).tolist():
        with seeded(index):
            sample = dataset[index]
            length = (chosen or asked)(sample, f"sample {index}")
            asked.look_at(sample)
        if not np.array_equal(length, lengths[index]):
            return f"stale: sample {index} has another length now"
    if not has_same_use:
        better = Survey(asked.glimpses, asked).choose(False, is_capped, is_whole=False)
        if better is not None or header.get("chosen") or lengths.min() == lengths.max():
            return "stale: it may hold the lengths of another field"
    asked.chosen = chosen
    return lengths
