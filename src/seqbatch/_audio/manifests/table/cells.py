"""A table's body that is already in memory, as columns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


class Cells:
    delimiter = None
    row_word = "line"

    def __init__(
        self,
        columns: dict[str, list[Any]],
        lines: Sequence[int],
        path: Path,
        is_typed: bool = False,
    ) -> None:
        self.names = [*columns]
        self._columns = [*columns.values()]
        self._lines = lines
        self.path = path
        self.is_typed = is_typed

    def columns(self, which: list[int], most: int | None = None) -> list[list[Any]]:
        return [self._columns[at] if most is None else self._columns[at][:most] for at in which]

    def list_columns(self) -> list[int]:
        return []

    def line_of(self, row: int) -> int:
        return self._lines[row]

    def quick_numbers(self, which: list[int]) -> None:
        return None
