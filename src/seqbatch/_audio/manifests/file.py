"""A manifest's text and the user's arguments, as each reader gets them. Nothing is parsed twice."""

import gzip
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from seqbatch._audio.manifests.table.delimited import DelimitedTable
from seqbatch._audio.manifests.table.json_rows import JsonText, as_table, is_json
from seqbatch._audio.manifests.table.layout import TableLayout, find_layout
from seqbatch._audio.manifests.table.parquet import ParquetTable
from seqbatch._audio.manifests.table.table import HEAD, Table
from seqbatch._audio.manifests.text import as_utf8, file_error, lines_of
from seqbatch._samples.arrow import is_parquet

MAX_LINE = 16 * 2**20
MAX_FILE = 4 * 2**30  # after decompression
_BLOCK = 2**20
_GZIP_SAMPLE = 2**28  # unpacked bytes, from which the size of the whole is estimated
_TOO_LARGE = "it is over the limit of 4 GiB. Save its lengths as .npy."
_GROWS_TOO_LARGE = (
    "judging by its start, it would unpack to more than the limit of 4 GiB. Save its lengths as "
    ".npy, or if it is smaller than that, unpack it with gunzip."
)


@dataclass
class ManifestFile:
    path: Path
    wanted: list[str] = field(default_factory=list)  # names of columns that the user gave
    root: Path | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    is_declared: bool = False  # the user named its format
    targets: Sequence[str] = ()  # a column that one of these names does not hold the input

    @property
    def top(self) -> Path:
        """The folder that a table's paths start from."""
        return self.root or self.path.parent

    @cached_property
    def name(self) -> str:
        return self.path.name.lower().removesuffix(".gz")

    @cached_property
    def data(self) -> bytes:
        """Empty for Parquet, which is no text."""
        return b"" if is_parquet(self.path) else as_utf8(b"".join(_blocks(self.path)), self.path)

    @cached_property
    def head(self) -> list[str]:
        """The first lines that are not empty."""
        return list(islice(filter(None, map(str.strip, lines_of(self.data))), HEAD))

    @cached_property
    def json(self) -> JsonText | None:
        return JsonText(self.data, self.path) if is_json(self.data) else None

    @cached_property
    def table(self) -> Table:
        """As any table is read."""
        if is_parquet(self.path):
            return ParquetTable(self.path)
        if self.json is not None:
            return as_table(self.json.rows(), self.path, self.wanted)
        return self.laid_out(self.layout)

    @cached_property
    def layout(self) -> TableLayout:
        return find_layout(self.data, self.path, self.wanted)

    def with_quoting(self, quoting: Literal["none", "by cell"]) -> Table:
        """The table, for a format that says what its quotes mean."""
        if self.table.is_typed or b'"' not in self.data:
            return self.table
        return self.laid_out(replace(self.layout, quoting=quoting))

    def laid_out(self, layout: TableLayout) -> Table:
        return DelimitedTable(self.data, self.path, layout, self.wanted)

    def beside(self, name: str) -> "ManifestFile | None":
        path = self.path.parent / name
        return ManifestFile(path) if os.path.isfile(path) else None


def _blocks(path: Path) -> Iterator[bytes]:
    """Decompressed, and within the limits."""
    size = path.stat().st_size  # 0 for a pipe
    if size > MAX_FILE:
        raise file_error(path, _TOO_LARGE)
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
                    reason = "a line is over the limit of 16 MiB. Put each row on its own line."
                    raise file_error(path, reason)
                if total > MAX_FILE:
                    raise file_error(path, _TOO_LARGE)
                # Unpacking 4 GiB, only to refuse it, would take seconds and all that memory.
                if size and total >= _GZIP_SAMPLE and total * size > MAX_FILE * raw.tell():
                    raise file_error(path, _GROWS_TOO_LARGE)
                yield block
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise file_error(path, f"its gzip data is damaged ({error}). Copy it again.") from None
