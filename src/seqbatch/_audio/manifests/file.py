"""A manifest's text and the user's arguments, as each reader gets them. Nothing is parsed twice."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from seqbatch._audio.manifests.table.delimited import Delimited
from seqbatch._audio.manifests.table.json_rows import JsonText, as_cells
from seqbatch._audio.manifests.table.layout import TableLayout, find_layout
from seqbatch._audio.manifests.table.parquet import Parquet
from seqbatch._audio.manifests.table.table import Table
from seqbatch._audio.manifests.text import lines_of, read_utf8
from seqbatch._samples.arrow import is_parquet

_HEAD = 200


@dataclass
class ManifestFile:
    path: Path
    wanted: list[str] = field(default_factory=list)  # names of columns that the user gave
    root: Path | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    is_declared: bool = False  # the user named its format
    targets: Sequence[str] = ()  # names of columns whose files are not the input

    @cached_property
    def name(self) -> str:
        return self.path.name.lower().removesuffix(".gz")

    @cached_property
    def data(self) -> bytes:
        """Empty for Parquet, which is no text."""
        return b"" if is_parquet(self.path) else read_utf8(self.path)

    @cached_property
    def head(self) -> list[str]:
        """The first lines that are not empty."""
        return list(islice(filter(None, map(str.strip, lines_of(self.data))), _HEAD))

    @cached_property
    def json(self) -> JsonText | None:
        return JsonText.of(self.data, self.path)

    @cached_property
    def table(self) -> Table:
        """As any table is read."""
        if is_parquet(self.path):
            return Table(Parquet(self.path), self.wanted)
        if self.json is not None:
            return Table(as_cells(self.json.chunks(), self.path, self.wanted), self.wanted)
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
        return Table(Delimited(self.data, self.path, layout), self.wanted)

    def beside(self, name: str) -> "ManifestFile | None":
        path = self.path.parent / name
        return ManifestFile(path) if os.path.isfile(path) else None
