"""The rows of a Parquet file."""

from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.table.numbers import looks_numeric
from seqbatch._audio.manifests.table.table import HEAD, Table
from seqbatch._base.arguments import Array
from seqbatch._plan.lengths import MAX_LENGTH
from seqbatch._samples.arrow import BadLengthError, has_lengths, list_depth, open_parquet


class ParquetTable(Table):
    _ROW_WORD = "row"

    def __init__(self, path: Path) -> None:
        self._rows = open_parquet(path)
        self._types = self._rows.schema.types
        lines = range(1, len(self._rows) + 1)
        super().__init__(path, self._rows.schema.names, lines, is_typed=True)

    def _first_cells(self) -> list[list[Any]]:
        """It leaves out lists and bytes, which may be whole recordings."""
        fields = self._rows.schema
        small = [field.name for field in fields if not _is_bulky(field.type)]
        head = self._rows.head(HEAD, small).to_pydict() if small else {}
        return [head.get(name, []) for name in self.names]

    def _load(self, columns: set[int]) -> None:
        for at in columns:
            groups = self._rows.groups([self.names[at]])
            self._columns[at] = [cell for group in groups for cell in group[0].to_pylist()]

    def _list_columns(self) -> list[int]:
        return [at for at, column_type in enumerate(self._types) if list_depth(column_type)]

    def _measure(self, columns: list[int]) -> Array:
        """The lengths of lists and strings too, unless the strings spell numbers."""
        if not all(has_lengths(self._types[at]) and not self._spells_numbers(at) for at in columns):
            return super()._measure(columns)
        try:
            lengths = self._rows.measure([self.names[at] for at in columns])
        except BadLengthError as error:
            raise self.file_error(error.reason, error.row) from None
        return lengths if lengths.max() < MAX_LENGTH else super()._measure(columns)  # which refuses

    def _spells_numbers(self, column: int) -> bool:
        cells = self.head[column]
        return 2 * sum(isinstance(cell, str) and looks_numeric(cell) for cell in cells) > len(cells)


def _is_bulky(column_type: Any) -> bool:
    return bool(column_type.num_fields) or "binary" in str(column_type)
