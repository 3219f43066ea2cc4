"""Named columns: find one, and read it as lengths, numbers or labels."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.numbers import CellError, looks_numeric, parse_column
from seqbatch._audio.manifests.text import file_error
from seqbatch._base.arguments import Array
from seqbatch._base.messages import first_few

HEAD = 200  # the rows by which a file's layout, and its columns' contents, are judged
NO_ROWS = "it has no rows of data. It needs one for each sample."


@dataclass(frozen=True)
class Column:
    lengths: Array  # (N,) or (N, k); int64 where all are whole numbers
    name: str


class Table:
    """Columns in memory. A subclass reads each from its file when it is first asked for.

    Args:
        path: the file, for messages.
        names: the columns'.
        lines: each row's place in the file, or None if `_load` finds them.
        columns: each column's cells.
        is_typed: whether the cells are values, as in JSON, and not all text.
    """

    _ROW_WORD = "line"
    delimiter: str | None = None

    def __init__(
        self,
        path: Path,
        names: list[str],
        lines: Sequence[int] | None,
        columns: Iterable[list[Any]] = (),
        is_typed: bool = False,
    ) -> None:
        if lines is not None and not (lines and names):
            raise file_error(path, NO_ROWS)
        self.path = path
        self.names = names
        self.is_typed = is_typed
        self.default_lengths: list[str] = []  # the columns that the file's format has them in
        self._lines = lines or ()
        self._columns = dict(enumerate(columns))

    def _load(self, columns: set[int]) -> None:
        """Add them to `_columns`."""

    def _first_cells(self) -> list[list[Any]]:
        return [cells[:HEAD] for cells in self._columns.values()]

    def _list_columns(self) -> list[int]:
        return []

    def _measure(self, columns: list[int]) -> Array:
        self.cells(*columns)
        return np.stack([self.numbers(at) for at in columns], axis=1)

    def file_error(self, reason: str, row: int | None = None) -> ValueError:
        line = None if row is None else self._lines[row]
        return file_error(self.path, reason, line, self._ROW_WORD)

    def where(self, row: int) -> str:
        return f"{self._ROW_WORD} {self._lines[row]}"

    def listed(self, columns: Iterable[int] | None = None) -> str:
        """The names of those columns, or of all, for a message."""
        chosen = self.names if columns is None else [self.names[at] for at in columns]
        return first_few([f"{name!r:.60}" for name in chosen], 20)

    @cached_property
    def head(self) -> list[list[Any]]:
        """The first cells of each column, without the empty ones."""
        return [[cell for cell in cells if cell not in ("", None)] for cells in self._first_cells()]

    def cells(self, *columns: int) -> list[list[Any]]:
        """Columns that are asked for together are read in one pass."""
        if missing := set(columns) - self._columns.keys():
            self._load(missing)
        return [self._columns[at] for at in columns]

    def add_column(self, name: str, cells: list[Any]) -> None:
        if len(cells) != (rows := len(self.cells(0)[0])):
            reason = f"it has {rows:,} rows, but there are {len(cells):,} of {name!r}."
            raise self.file_error(reason)
        self._columns[len(self.names)] = cells
        self.names.append(name)

    def _matches(self, name: str) -> list[int]:
        found = [at for at, own in enumerate(self.names) if own == name]
        found = found or [at for at, own in enumerate(self.names) if names.same_name(own, name)]
        is_number = name.isdecimal() and len(name) < 9 and 1 <= int(name) <= len(self.names)
        return [int(name) - 1] if is_number and not found else found

    def place(self, name: str) -> int | None:
        return next(iter(self._matches(name)), None)

    def find(self, name: str, argument: str = "") -> int:
        """A column by its name in any letter case, or else by its number from 1."""
        if len(found := self._matches(name)) != 1:
            purpose = f", for {argument}" if argument else ""
            raise self.file_error(
                f"it has {'several columns' if found else 'no column'} named {name!r}{purpose}. "
                f"Give a name or a number from 1; the columns are {self.listed()}."
            )
        return found[0]

    def _numeric(self) -> list[int]:
        head = enumerate(self.head)
        return [
            at for at, cells in head if cells and 2 * sum(map(looks_numeric, cells)) >= len(cells)
        ]

    def usual_length_columns(self) -> list[int]:
        numeric = self._numeric()
        found = [at for at in numeric if names.is_length(self.names[at])]
        # A "duration" without numbers has bad cells, but "words" may simply be text.
        found = found or [at for at, name in enumerate(self.names) if names.is_plain_length(name)]
        own = [at for at in found if not names.is_setting(self.names[at])]
        if found and not own:  # beside a hop_length, "samples" are those of the audio
            return [at for at in numeric if names.words(self.names[at]) == ["samples"]]
        return own

    def _length_columns(self) -> list[int]:
        if self.default_lengths:
            return [*map(self.find, self.default_lengths)]
        found = self.usual_length_columns() or self._list_columns()
        # An empty one is an error that names it, and no reason to take another.
        empty = (at for at, cells in enumerate(self.head) if not cells)
        found = found or [at for at in empty if names.is_length(self.names[at])]
        if not found:
            found = [at for at in self._numeric() if not names.is_row_number(self.names[at])]
            found = [at for at in found if not names.is_setting(self.names[at])] or found
            if len(found) == 1 and names.is_never_length(self.names[found[0]]):
                found = []
        if self.is_typed and self.names == [str(at + 1) for at in found]:
            return found  # a list of pairs
        if len(found) > 1:
            raise self.file_error(
                f"several columns could hold the lengths: {self.listed(found)}. Choose with "
                "--column NAME, or --column A,B for pairs."
            )
        if not found and len(self.names) != 1:
            raise self.file_error(
                f"no column looks like lengths among {self.listed()}. Choose with --column NAME."
            )
        return found or [0]

    def lengths(self, column: str | None) -> Column:
        if column is None:
            columns = self._length_columns()
        else:
            is_one = any(names.same_name(column, name) for name in self.names)
            parts = [column] if is_one else column.split(",")
            columns = [self.find(part.strip()) for part in parts]
        values = self._measure(columns)
        values = values[:, 0] if len(columns) == 1 else values
        is_whole = values.dtype.kind != "f" or (values == np.floor(values)).all()
        lengths = values.astype(np.int64 if is_whole else np.float64, copy=False)
        return Column(lengths, ", ".join(self.names[at] for at in columns))

    def numbers(self, column: int, none: Collection[Any] = ()) -> Array:
        """NaN for the cells that are in `none`."""
        [cells] = self.cells(column)
        values = np.full(len(cells), np.nan)
        rows = np.arange(len(cells))
        if not all(cells) or any(value in cells for value in none if value):
            rows = np.flatnonzero([cell not in none for cell in cells])
            cells = [cell for cell in cells if cell not in none]
        try:
            values[rows] = parse_column(cells, self.names[column], self.delimiter)
        except CellError as error:
            raise self.file_error(error.args[0], int(rows[error.args[1]])) from None
        return values

    def labels(self, name: str) -> list[Any]:
        """Numbers if every cell spells one plainly; otherwise the cells as they are."""
        column = self.find(name, "labels")
        [cells] = self.cells(column)
        empty = None if self.is_typed else ""
        if empty in cells:
            reason = f"column {self.names[column]!r} is empty. Add the label, or remove the row."
            raise self.file_error(reason, cells.index(empty))
        if self.is_typed or not isinstance(cells[0], str):
            return cells
        if all(map(re.compile(r"-?(0|[1-9]\d{0,17})").fullmatch, cells)):
            return [*map(int, cells)]
        mark = "[.]" if self.delimiter == "," else "[.,]"
        number = re.compile(rf"-?(0|[1-9]\d{{0,14}})({mark}\d+)?([eE][-+]?\d+)?")
        are_numbers = all(map(number.fullmatch, cells))
        return [float(cell.replace(",", ".")) for cell in cells] if are_numbers else cells
