"""The rows of a CSV, TSV or other delimited file."""

import csv
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.layout import (
    ONE_COLUMN,
    SPACE,
    WORD,
    Line,
    TableLayout,
    is_comment,
    text_lines,
    unquote,
)
from seqbatch._audio.manifests.table.numbers import looks_numeric
from seqbatch._audio.manifests.table.table import HEAD, NO_ROWS, Table
from seqbatch._audio.manifests.text import file_error, lines_of

_SUMMARY = re.compile(r"((grand )?total|sum|average|mean):?", re.IGNORECASE)
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_MAX_CELL = 2**24  # characters


class DelimitedTable(Table):
    """Keeps only the columns that are asked for, as a transcript or an id may never be."""

    def __init__(self, data: bytes, path: Path, layout: TableLayout, wanted: Sequence[str]) -> None:
        """The `wanted` columns are read along with the first that are asked for."""
        super().__init__(path, [*layout.names], lines=None)
        self.delimiter = layout.delimiter
        self._layout = layout
        self._wanted = wanted
        start = 0
        for _ in range(layout.skip):
            start = data.find(b"\n", start) + 1 or len(data)
        self._body = data[start:]

    def _first_cells(self) -> list[list[Any]]:
        return self._read_columns(range(len(self._layout.names)), HEAD)[1]

    def _load(self, columns: set[int]) -> None:
        columns |= {at for name in self._wanted for at in self._matches(name)}
        columns |= {at for at, name in enumerate(self.names) if names.may_be_lengths(name)}
        missing = [*columns - self._columns.keys()]
        self._lines, found = self._read_columns(missing)
        self._columns.update(zip(missing, found, strict=True))

    def _read_columns(
        self, which: Sequence[int], most: int | None = None
    ) -> tuple[Sequence[int], list[list[str]]]:
        """Each row's line, and the cells of those columns."""
        lines = array("q")
        columns: dict[int, list[str]] = {at: [] for at in which}
        for line, cells in islice(self._rows(), most):
            lines.append(line)
            for at in which:
                columns[at].append(cells[at])
        if not lines:
            raise self.file_error(NO_ROWS)
        return lines, [[*map(self._cell_reader or str.strip, cells)] for cells in columns.values()]

    def _rows(self) -> Iterator[Line]:
        """Without comments, and with an empty cell for each that a short row lacks."""
        width = len(self._layout.names)
        read_cell = self._cell_reader or str.strip
        line = 0
        cells = [""]
        for line, cells in self._split_lines() if self._cell_reader else self._csv_rows():
            if "#" in cells[0] and self._is_comment(cells):
                continue
            if len(cells) != width:
                if any(map(read_cell, cells[width:])):
                    reason = (
                        f"this row has {len(cells)} cells, and the table {width} columns. Put "
                        f"quotes around any cell that holds {self.delimiter!r}."
                    )
                    raise file_error(self.path, reason, line)
                cells = cells + [""] * width
            yield line, cells
        if width > 1 and self._is_summary([*map(read_cell, cells)]):
            reason = "the last row is a total or an average, not a sample. Remove it."
            raise file_error(self.path, reason, line)

    def _is_comment(self, cells: list[str]) -> bool:
        """A row that fills several columns is data, whatever it starts with."""
        is_row = len(cells) == len(self._layout.names) > 1
        return not is_row and is_comment(unquote(cells[0]))

    def _is_summary(self, cells: list[str]) -> bool:
        is_from_wc = self.delimiter == SPACE and not self._layout.has_header and cells[0].isdigit()
        last = cells[len(self._layout.names) - 1 :][:1]
        return (is_from_wc and last == ["total"]) or bool(_SUMMARY.fullmatch(cells[0]))

    def _split_lines(self) -> Iterator[Line]:
        delimiter = self._layout.delimiter
        for number, line in text_lines(self._body, self._layout.skip + 1):
            yield number, WORD.findall(line) if delimiter == SPACE else line.split(delimiter)

    def _csv_rows(self) -> Iterator[Line]:
        """Strictly, or a quote that is never closed would swallow rows."""
        body = self._body
        delimiter = self._layout.delimiter
        if b'" ' in body:  # the reader takes no spaces after a closing quote
            cell = rf"(?:^|(?<={re.escape(delimiter)})) *({_QUOTED.pattern}) *"
            body = re.sub(cell.encode(), rb"\1", body, flags=re.MULTILINE)
        reader = csv.reader(lines_of(body), delimiter=delimiter, skipinitialspace=True, strict=True)
        first = self._layout.skip + 1
        number = first
        limit = csv.field_size_limit(_MAX_CELL)  # the default would refuse a long document
        try:
            for cells in reader:
                if "".join(cells).strip():
                    yield number, cells
                number = first + reader.line_num
        except csv.Error as error:
            reason = f"this row cannot be read ({error}). Check its quotes."
            raise file_error(self.path, reason, number) from None
        finally:
            csv.field_size_limit(limit)

    @cached_property
    def _cell_reader(self) -> Callable[[str], str] | None:
        """What gives a cell's text, or None for CSV, in which a cell in quotes may hold anything.

        Between tabs or bars quotes are text, unless a CSV writer plainly made the file.
        """
        layout = self._layout
        if b'"' not in self._body or layout.quoting == "none":
            return str.strip
        if layout.delimiter in (ONE_COLUMN, SPACE):
            return unquote
        if layout.delimiter in ",;":
            return None
        if not re.search(rb'[\t|\n] *"', b"\n" + self._body):  # no cell starts with a quote
            return str.strip
        return None if self._is_from_csv_writer() else _unescape

    def _is_from_csv_writer(self) -> bool:
        """Whether all text is quoted, or a quote is doubled, or a separator is in quotes."""
        has_doubled_quote = False
        has_bare_text = False
        for _, cells in self._split_lines():
            if self._is_comment(cells):
                continue
            if len(cells) != len(self._layout.names):
                return self._quotes_explain_widths()
            for cell in map(str.strip, cells):
                if _QUOTED.fullmatch(cell):
                    has_doubled_quote |= '""' in cell[1:-1]
                elif '"' in cell:
                    return False
                else:
                    has_bare_text = has_bare_text or not (cell == "" or looks_numeric(cell))
        return not has_bare_text or (has_doubled_quote and self._layout.quoting == "by file")

    def _quotes_explain_widths(self) -> bool:
        width = len(self._layout.names)
        try:
            return all(len(row) == width or self._is_comment(row) for _, row in self._csv_rows())
        except ValueError:
            return False


def _unescape(cell: str) -> str:
    """Quotes are text, but for a cell in quotes that has doubled ones inside.

    >>> [_unescape(cell) for cell in ('"Say ""no"" now"', '"No."')]
    ['Say "no" now', '"No."']
    """
    cell = cell.strip()
    return unquote(cell) if '""' in cell[1:-1] and _QUOTED.fullmatch(cell) else cell
