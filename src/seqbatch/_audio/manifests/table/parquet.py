"""The rows of a Parquet file."""

from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.table.numbers import looks_numeric
from seqbatch._audio.manifests.text import file_error
from seqbatch._base.arguments import Array
from seqbatch._samples.arrow import BadLengthError, has_lengths, list_depth, open_parquet

_HEAD = 200


class Parquet:
    delimiter = None
    is_typed = True
    row_word = "row"

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows = open_parquet(path)
        self.names: list[str] = self._rows.schema.names
        if not len(self._rows):
            raise file_error(path, "it has no rows of data. It needs one for each sample.")

    def list_columns(self) -> list[int]:
        return [at for at, field in enumerate(self._rows.schema) if list_depth(field.type)]

    def columns(self, which: list[int], most: int | None = None) -> list[list[Any]]:
        """A look at the first rows leaves out lists and bytes, which may be whole recordings."""
        names = [self.names[at] for at in which]
        if most is None:
            found: list[list[Any]] = [[] for _ in names]
            for group in self._rows.groups(names):
                for cells, name in zip(found, names, strict=True):
                    cells += group[name].to_pylist()
            return found
        types = {name: self._rows.schema.field(name).type for name in names}
        small = [name for name in names if not _is_bulky(types[name])]
        head = self._rows.head(most, small).to_pydict() if small else {}
        return [head.get(name, [None]) for name in names]

    def line_of(self, row: int) -> int:
        return row + 1

    def quick_numbers(self, which: list[int]) -> Array | None:
        """The lengths of lists and strings too. None for strings that spell numbers."""
        if not all(has_lengths(self._rows.schema.field(at).type) for at in which):
            return None
        for cells in self.columns(which, _HEAD):
            spelled = sum(isinstance(cell, str) and looks_numeric(cell) for cell in cells)
            if 2 * spelled > len(cells):
                return None
        try:
            return self._rows.measure([self.names[at] for at in which])
        except BadLengthError as error:
            raise file_error(self.path, error.reason, self.line_of(error.row), "row") from None


def _is_bulky(column_type: Any) -> bool:
    return bool(column_type.num_fields) or "binary" in str(column_type)
