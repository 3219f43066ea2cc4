"""A mapping of columns, seen as a dataset of rows."""

from collections.abc import Mapping
from typing import Any

from seqbatch._messages import first_few


class Rows:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = dict(columns)
        sizes = {
            name: None if isinstance(column, str) or not hasattr(column, "__len__") else len(column)
            for name, column in self._columns.items()
        }
        first, *others = set(sizes.values())
        if first is None or others:
            found = [f"{name} has {size or 'none'}" for name, size in sizes.items()]
            raise ValueError(
                f"dataset is a mapping, so each of its columns must have a row for every sample, "
                f"but {first_few(found, 12)}. Leave out what is no column."
            )
        self._size = first

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self._columns.items()}
