"""A folder of computed features, keyed on the file and the options. See docs/formats.md."""

import hashlib
import logging
import os
import struct
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from seqbatch._audio.clips import Clip
from seqbatch._base.arguments import Array
from seqbatch._base.atomic import atomic_write
from seqbatch._base.messages import printable, warn

FORMAT_VERSION = 1
_HEADER = struct.Struct("<8sIIQII")  # mark, version, bytes in a number, frames, columns, CRC-32
_MARK = b"seqbatch"
# Release 0.2.0 may have cached the wrong samples for segments of these, so they get another key.
_SOUGHT_INEXACTLY = (".caf", ".oga", ".ogg", ".opus")


class FeatureCache:
    def __init__(self, folder: Path, settings: str) -> None:
        if os.path.exists(folder) and not folder.is_dir():
            raise ValueError(f"cache must be a folder, but {printable(folder)} is a file.")
        self.folder = folder.absolute()
        self._settings = settings

    def get(self, clip: Clip, compute: Callable[[Clip], Array], part: str = "") -> Array:
        """`part` names the steps that `compute` gives, unless it gives all."""
        try:
            status = os.stat(clip.path)
        except OSError:
            return compute(clip)  # which says what is wrong with the file
        settings = self._settings + part
        path = self.folder / entry_name(clip, status.st_size, status.st_mtime_ns, settings)
        try:
            features = decode(path.read_bytes())
            if features is not None:
                return features
            message = f"The cached features of {printable(clip.path)} are damaged. Rebuilding them."
            logging.getLogger("seqbatch").info(message)
        except OSError:
            pass  # not cached yet
        features = compute(clip)
        try:
            with atomic_write(path) as file:
                file.write(encode(features))
        except OSError as error:
            warn(
                f"The feature cache {printable(self.folder)} cannot be written ({error.strerror})."
            )
        return features


def entry_name(clip: Clip, size: int, modified: int, settings: str) -> str:
    if clip.start and clip.path.lower().endswith(_SOUGHT_INEXACTLY):
        settings += ", exact"
    if not clip.is_mono:
        settings += ", audible"  # up to release 0.3.0, channels that cancel were cached as silence
    path = os.path.abspath(clip.path)
    key = (path, size, modified, clip.start, clip.size, clip.channels, settings)
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()
    return f"{digest[:2]}/{digest[2:40]}.v{FORMAT_VERSION}"


def encode(features: Array) -> bytes:
    body = features.astype(f"<f{features.itemsize}", copy=False).tobytes()
    shape = (*features.shape, 0)[:2]  # a waveform has no columns
    return _HEADER.pack(_MARK, FORMAT_VERSION, features.itemsize, *shape, zlib.crc32(body)) + body


def decode(data: bytes) -> Array | None:
    if len(data) < _HEADER.size:
        return None
    mark, version, size, frames, columns, checksum = _HEADER.unpack_from(data)
    body = memoryview(data)[_HEADER.size :]
    is_intact = (mark, version, checksum) == (_MARK, FORMAT_VERSION, zlib.crc32(body))
    if not is_intact or size not in (4, 8) or len(body) != size * frames * (columns or 1):
        return None
    values = np.frombuffer(body, f"<f{size}").astype(f"=f{size}")
    return values.reshape(frames, columns) if columns else values
