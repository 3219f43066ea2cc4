"""The rows of a CSV, TSV or other delimited file."""

import csv
import re
import warnings
from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from seqbatch._audio.manifests.table.layout import (
    SPACE,
    Line,
    TableLayout,
    is_blank,
    is_comment,
    split,
)
from seqbatch._audio.manifests.table.numbers import dot_may_group
from seqbatch._audio.manifests.table.quotes import (
    Quotes,
    csv_rows,
    find_quotes,
    has_only_plain_quotes,
    unescape,
)
from seqbatch._audio.manifests.text import file_error, lines_of
from seqbatch._base.arguments import Array

_SUMMARY = re.compile(r"((grand )?total|sum|average|mean):?", re.IGNORECASE)
_BLOCK = 2**16  # bytes that are split into lines at a time


class Delimited:
    is_typed = False
    row_word = "line"

    def __init__(self, data: bytes, path: Path, layout: TableLayout) -> None:
        self.path = path
        self.names = layout.names
        self.delimiter = layout.delimiter
        self._layout = layout
        start = 0
        for _ in range(layout.skip):
            start = data.find(b"\n", start) + 1 or len(data)
        self._body = data[start:].rstrip(b"\n")
        self._lines = array("q")  # of the first rows, as far as errors have named them
        self._unnumbered = self._rows()

    @cached_property
    def _quotes(self) -> Quotes:
        return find_quotes(self._body, self._layout)

    def columns(self, which: list[int], most: int | None = None) -> list[list[Any]]:
        found = self.quick_columns(which) if most is None else None
        if found is None:
            rows = [[cells[at] for at in which] for _, cells in islice(self._rows(), most)]
            found = [[*column] for column in zip(*rows, strict=True)] or [[] for _ in which]
        return found

    def line_of(self, row: int) -> int:
        while len(self._lines) <= row:
            self._lines.append(next(self._unnumbered)[0])
        return self._lines[row]

    def list_columns(self) -> list[int]:
        return []

    def _rows(self) -> Iterator[Line]:
        width = len(self.names)
        line = 0
        cells = [""]
        for line, cells in self._split_lines():
            if len(cells) != width:
                if is_comment(cells[0]):
                    continue
                if any(cells[width:]):
                    raise file_error(
                        self.path,
                        f"this row has {len(cells)} cells, and the table {width} columns. Put "
                        f"quotes around any cell that holds {self.delimiter!r}.",
                        line,
                    )
                cells = cells + [""] * width
            if width > 1 or not is_comment(cells[0]):
                yield line, cells
        if self._is_summary(cells):
            reason = "the last row is a total or an average, not a sample. Remove it."
            raise file_error(self.path, reason, line)

    def _is_summary(self, cells: list[str]) -> bool:
        is_from_wc = self.delimiter == SPACE and not self._layout.has_header and cells[0].isdigit()
        if is_from_wc and cells[len(self.names) - 1 :][:1] == ["total"]:
            return True
        return len(self.names) > 1 and bool(_SUMMARY.fullmatch(cells[0]))

    def _split_lines(self) -> Iterator[Line]:
        first = self._layout.skip + 1
        delimiter = self.delimiter
        if self._quotes is Quotes.CSV and delimiter:
            try:
                yield from csv_rows(self._body, delimiter, first)
            except csv.Error as error:
                reason = f"this row cannot be read ({error.args[0]}). Check its quotes."
                raise file_error(self.path, reason, error.args[1]) from None
            return
        for number, line in enumerate(lines_of(self._body), first):
            if is_blank(line):
                continue
            if self._quotes is Quotes.TEXT:
                yield number, [cell.strip() for cell in line.split(delimiter)]
            elif self._quotes is Quotes.ESCAPED:
                yield number, [unescape(cell.strip()) for cell in line.split(delimiter)]
            else:
                yield number, split(line.rstrip("\n"), delimiter)

    @cached_property
    def _has_only_samples(self) -> bool:
        """No comment, empty row or total, as far as a quick look can tell."""
        body = self._body
        last = split(body[body.rfind(b"\n") + 1 :].decode(), self.delimiter)
        odd = rb"[#\n]|[ \t,;|\"\xc2\xa0]+(#|\n|$)"
        has_odd_line = re.match(odd, body) or re.search(rb"\n(%b)" % odd, body)
        return not (has_odd_line or self._is_summary(last or [""]))

    def quick_columns(self, which: list[int]) -> list[list[Any]] | None:
        table = self._parse_quickly(dict.fromkeys(which, "O"))
        if table is None:
            return None
        found = [[*map(str.strip, table[f"c{at}"].tolist())] for at in which]
        if self._quotes is Quotes.ESCAPED and b'""' in self._body:
            return [[*map(unescape, cells)] for cells in found]
        return found

    def quick_numbers(self, which: list[int]) -> Array | None:
        # Where 1.234 might be 1234, only integers are taken here.
        are_whole = {at: dot_may_group(self.names[at], self.delimiter) for at in which}
        table = self._parse_quickly({at: "i8" if are_whole[at] else "f8" for at in which})
        return None if table is None else np.stack([table[f"c{at}"] for at in which], axis=1)

    def _parse_quickly(self, types: dict[int, str]) -> Array | None:
        """Those columns through NumPy's parser, or None unless every line is a plain row."""
        body = self._body
        if not (body and self._has_only_samples) or self._quotes is Quotes.AROUND_CELLS:
            return None
        is_csv = self._quotes is Quotes.CSV
        if is_csv and not has_only_plain_quotes(body, self.delimiter or ","):
            return None
        delimiter = self.delimiter or "\0"  # which no file has
        if delimiter == SPACE:
            body = body.replace(b"\t", b" ")
            if b"  " in body or b"\n " in body or b" \n" in body or body != body.strip():
                return None
        # Naming every column makes NumPy check each row's width.
        dtype = [(f"c{at}", types.get(at, "U1")) for at in range(len(self.names))]
        lines = chain.from_iterable(_blocks_of_lines(body))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", DeprecationWarning)  # old NumPy would cut a float
                return np.loadtxt(
                    lines, dtype, None, delimiter, quotechar='"' if is_csv else None, ndmin=1
                )
        except (ValueError, DeprecationWarning):
            return None


def _blocks_of_lines(body: bytes) -> Iterator[list[str]]:
    start = 0
    while start < len(body):
        stop = body.find(b"\n", start + _BLOCK) + 1 or len(body) + 1
        yield body[start : stop - 1].decode().split("\n")
        start = stop
