"""A manifest's bytes as text, and errors that name a line of it."""

import io
from pathlib import Path

from charset_normalizer import from_bytes

from seqbatch._base.messages import printable

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NOT_TEXT = (
    "it holds a NUL byte, or is not text in UTF-8, Windows-1252, or UTF-16 with a BOM. Save text "
    "or a workbook as CSV in UTF-8, and unpack a zip archive. Parquet cannot be read compressed or "
    "from a pipe. For a recording, pass its folder."
)


def as_utf8(data: bytes, path: Path) -> bytes:
    """With every line ending as a line feed. As `str`, one emoji would quadruple its size."""
    # With no sample to judge, the library takes the BOM's encoding, or else the first that decodes.
    # It judges a sample as prose, and so takes some tables in UTF-8 for another encoding.
    text = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if text is None or "\0" in str(text):
        raise file_error(path, _NOT_TEXT)
    data = str(text).replace("\ufeff", "").encode().rstrip(b"\x1a")  # marks of a start and an end
    return data.replace(b"\r\r\n", b"\n").replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def lines_of(data: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n")


def file_error(path: Path, reason: str, line: int | None = None, word: str = "line") -> ValueError:
    where = printable(path) + (f", {word} {line}" if line else "")
    return ValueError(f"{where}: {reason}")
