"""A file's contents as UTF-8, whatever its compression and encoding, within limits."""

import gzip
import io
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import charset_normalizer

from seqbatch._base.messages import printable

MAX_LINE = 16 * 2**20
MAX_FILE = 4 * 2**30  # after decompression
_BLOCK = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_MOST_GZIP_GAIN = 1032
_TOO_LARGE = "it is over the limit of 4 GiB. Save its lengths as .npy."
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive, such as .xlsx or .npz",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1": "a Parquet file, which cannot be read compressed or from a pipe",
    b"RIFF": "a recording (pass its folder instead)",
    b"fLaC": "a recording (pass its folder instead)",
}


def file_error(path: Path, reason: str, line: int | None = None, word: str = "line") -> ValueError:
    where = printable(path) + (f", {word} {line}" if line else "")
    return ValueError(f"{where}: {reason}")


def read_utf8(path: Path) -> bytes:
    """With every line ending as a line feed."""
    _refuse_too_large(path)
    data = b"".join(_blocks(path))
    for start, name in _OTHER_FORMATS.items():
        if data.startswith(start) and b"\0" in data[:256]:
            raise file_error(path, f"this is {name}. Lengths can be in CSV, JSON Lines or .npy.")
    # A table is messier than the prose that the default threshold is for.
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=2)
    text = min(readings, key=lambda reading: reading.encoding != "utf_8", default=None)
    if text is None or "\0" in str(text):
        raise file_error(path, "it has a NUL, or is not text in UTF-8, UTF-16 or Windows-1252.")
    data = str(text).replace("\ufeff", "").encode()
    if b"\r" in data:
        data = data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.rstrip(b"\x1a")


def _refuse_too_large(path: Path) -> None:
    """Before any of it is held in memory."""
    size = path.stat().st_size
    if size > MAX_FILE:
        raise file_error(path, _TOO_LARGE)
    if size * _MOST_GZIP_GAIN > MAX_FILE and path.suffix.lower() == ".gz":
        deque(_blocks(path), maxlen=0)


def lines_of(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n")


def _blocks(path: Path) -> Iterator[bytes]:
    total = 0
    line = 0  # the bytes since the last line ending
    with path.open("rb") as raw:
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        try:
            while block := file.read(_BLOCK):
                end = max(block.rfind(b"\n"), block.rfind(b"\r"))
                total += len(block)
                line = line + len(block) if end < 0 else len(block) - end - 1
                if line > MAX_LINE:
                    raise file_error(
                        path, "a line is over the limit of 16 MiB. Write a row on each."
                    )
                if total > MAX_FILE:
                    raise file_error(path, _TOO_LARGE)
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise file_error(path, f"its gzip data is damaged ({error}). Copy it again.") from None
