"""Files' true lengths, and their samples. Faults are `AudioFault`s, for the caller to name."""

import io
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import soundfile

from seqbatch._audio.decoded import DecodedRecordings
from seqbatch._audio.headers import (
    Header,
    mp3_has_length_tag,
    nist_sample_count,
    ogg_is_cut,
    plain_wav_header,
)
from seqbatch._base.arguments import Array
from seqbatch._base.messages import progress

MAX_SECONDS = 6 * 3600  # of one clip; a segment of a longer file is fine
# Suffixes of audio that libsndfile cannot read, or that has no header to say how.
UNDECODABLE = (
    *(
        ".3ga",
        ".aac",
        ".ac3",
        ".amr",
        ".ape",
        ".awb",
        ".dts",
        ".m4a",
        ".m4b",
        ".mka",
        ".mpc",
        ".ra",
    ),
    *(".shn", ".spx", ".tta", ".weba", ".webm", ".wma", ".wv", ".alaw", ".pcm", ".ulaw"),
)
_BLOCK = 2**16
_CHUNK = 64  # headers that a thread reads at a time
_THREADS = 16
_SLOW_HEADER = 2e-4  # seconds: under this, threads cost more than the waiting that they hide
# libsndfile seeks exactly in these encodings, but for the last block of a PAF or SDS file.
_SEEKABLE = re.compile(r"PCM_\w+|FLOAT|DOUBLE|[UA]LAW|(IMA|MS)_ADPCM|VORBIS|OPUS")
_LONGEST_OGG_PAGE = 255 * 4096  # samples; libsndfile's seek is late in a Vorbis file's last page
# Seconds. At low bit rates, Opus differs by 0.003 after a seek, for some seconds.
_OPUS_SETTLES = 30
_FOREIGN = (
    "is in a format that libsndfile cannot read (convert it to WAV or FLAC, as ffmpeg does, or "
    "pass a list of the other files)"
)
_UNKNOWN = 2**62
_STREAMED = range(0x7FFF0000, 2**32)  # sizes that a writer leaves when it cannot seek back
# libsndfile shortens a truncated file in silence, but for these lines of its log.
_SHORT = re.compile(r"^ *(?:data|SSND|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)\)", re.M)

_decoded = DecodedRecordings()


class AudioFault(Exception):
    """What is wrong with a file, in words that follow its name."""


class _NoSeekFile(soundfile.SoundFile):  # type: ignore[misc]
    """soundfile seeks after every read, which fails where the length is unknown."""

    def seekable(self) -> bool:
        return False


class _LongerFile(io.RawIOBase):
    """A file that claims to be far longer than it is.

    libsndfile guesses an untagged MP3's length from its size and first frame, and never reads past
    the guess, which for a variable bit rate can be a fraction of the audio.
    """

    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            self._data = file.read()
        self._size = 64 * len(self._data)
        self._place = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._size}
        self._place = origins[whence] + offset
        return self._place

    def readinto(self, buffer: Any) -> int:
        chunk = self._data[self._place : self._place + len(buffer)]
        if self._place >= self._size - 128:  # the decoder looks for an ID3v1 tag here
            chunk = bytes(min(len(buffer), self._size - self._place))
        buffer[: len(chunk)] = chunk
        self._place += len(chunk)
        return len(chunk)


@contextmanager
def _faults() -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        reason = error.error_string.strip().rstrip(".") or "it may be truncated"
        raise AudioFault(f"cannot be decoded ({reason})") from None
    except OSError as error:
        raise AudioFault(f"cannot be opened ({error.strerror})") from None
    except (TypeError, ValueError) as error:  # soundfile's own, as for a headerless .raw
        raise AudioFault(f"cannot be decoded ({error})") from None


def _open(path: str) -> tuple[Any, bool]:
    """The file, and whether its length is known."""
    # A name need not be valid UTF-8.
    file = _NoSeekFile(path if os.name == "nt" else os.fsencode(path))
    if file.format == "MP3" and not mp3_has_length_tag(path):
        file.close()
        return _NoSeekFile(_LongerFile(path)), False
    return file, file.frames < _UNKNOWN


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


def _headers(paths: list[str]) -> list[Header | AudioFault]:
    found: list[Header | AudioFault] = []
    for path in paths:
        try:
            found.append(read_header(path))
        except AudioFault as fault:
            is_foreign = path.lower().endswith(UNDECODABLE) and os.path.isfile(path)
            found.append(AudioFault(_FOREIGN) if is_foreign else fault.with_traceback(None))
    return found


def read_header(path: str) -> Header:
    with _faults():
        header = plain_wav_header(path) or _libsndfile_header(path)
    if not header.samples:
        raise AudioFault("is empty: it has no samples")
    return header


def _libsndfile_header(path: str) -> Header:
    if not os.path.getsize(path):
        raise AudioFault("is empty: it has no bytes")
    file, known = _open(path)
    with file:
        log = file.extra_info
        sizes = [(int(said), int(held)) for said, held in _SHORT.findall(log)]
        short = any(said > held + 1 and said not in _STREAMED for said, held in sizes)
        short |= file.format == "NIST" and nist_sample_count(path) > file.frames
        short |= file.format == "OGG" and ogg_is_cut(path)
        if short or "lacks an end-of-stream bit" in log:
            raise AudioFault("is truncated: it is shorter than its header says")
        limit = (MAX_SECONDS + 1) * file.samplerate
        samples = file.frames if known else _skip(file, limit)
        return Header(samples, file.samplerate, file.channels)


def _skip(file: Any, most: int) -> int:
    """Decode and discard up to `most` samples; return how many there were."""
    block = np.empty((_BLOCK, file.channels), np.float32)
    count = 0
    while count < most and (read := len(file.read(min(_BLOCK, most - count), out=block))):
        count += read
    return count


def read_samples(path: str, header: Header, start: int, count: int) -> Array:
    """(count, channels) unclipped floats, full scale being 1."""
    with _faults():
        now = plain_wav_header(path) if header.pcm16_at is not None else None
        if now == header:
            with open(path, "rb", buffering=0) as raw:
                raw.seek((header.pcm16_at or 0) + 2 * start * header.channels)
                values = np.fromfile(raw, "<i2", count * header.channels)
            signal: Array = (values * np.float32(2**-15)).reshape(-1, header.channels)
        else:
            signal = _decode(path, header, start, count)
    if len(signal) != count:
        raise AudioFault(
            f"is truncated: it ends after {start + len(signal):,} samples, but its header says "
            f"{header.samples:,}"
        )
    return signal


def _decode(path: str, header: Header, start: int, count: int) -> Array:
    status = os.stat(path)
    key = path, status.st_size, status.st_mtime_ns
    if not _decoded.has(key):
        with _open_unchanged(path, header) as file:
            place = _exact_seek(file, start)
            if place is not None:
                if place:
                    file.seek(place)
                _skip(file, start - place)
                signal: Array = file.read(count, dtype="float64", always_2d=True)
                return signal
    return _decoded.read(key, partial(_open_unchanged, path, header), start, count)


def _open_unchanged(path: str, header: Header) -> Any:
    file, known = _open(path)
    if file.samplerate != header.rate or (known and file.frames != header.samples):
        with file:
            raise AudioFault(
                f"has changed since its header was read: it had {header.samples:,} samples at "
                f"{header.rate} Hz, and has {file.frames:,} at {file.samplerate} Hz"
            )
    return file


def _exact_seek(file: Any, start: int) -> int | None:
    """A position at or before `start` to which libsndfile can seek exactly, or None."""
    if not start:
        return 0
    is_exact = _SEEKABLE.fullmatch(file.subtype) and file.format not in ("PAF", "SDS")
    if not is_exact or file.frames >= _UNKNOWN or not soundfile.SoundFile.seekable(file):
        return None
    if file.subtype == "VORBIS":
        return max(min(start, int(file.frames) - _LONGEST_OGG_PAGE), 0)
    if file.subtype == "OPUS":
        return max(start - _OPUS_SETTLES * int(file.samplerate), 0)
    return start
