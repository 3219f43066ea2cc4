"""Arrow tables and Parquet files as datasets, and the lengths in their columns."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.atomic import user_path
from seqbatch._base.messages import printable


class BadLengthError(ValueError):
    """`row` counts from 0."""

    def __init__(self, reason: str, row: int) -> None:
        super().__init__(f"sample {row}: {reason}")
        self.reason = reason
        self.row = row


def is_parquet(path: Path) -> bool:
    if not path.is_file():
        return False  # a pipe can be read only once
    with path.open("rb") as file:
        start = file.read(256)
    return start.startswith(b"PAR1") and b"\0" in start


def open_parquet(path: Path) -> "ArrowRows":
    try:
        import pyarrow.parquet
    except ImportError:
        raise ImportError(
            f"{printable(path)} is a Parquet file, which needs pyarrow. Run: pip install pyarrow"
        ) from None
    try:
        return ArrowRows(pyarrow.parquet.ParquetFile(path), path)
    except (ValueError, OSError) as error:
        raise ValueError(f"{printable(path)} cannot be read ({error}). Copy it again.") from None


def as_rows(dataset: Any) -> Any:
    """pyarrow's tables and columns, and a Parquet file's path, become `ArrowRows`."""
    if isinstance(dataset, str | os.PathLike) and is_parquet(user_path(dataset)):
        return open_parquet(user_path(dataset))
    if not type(dataset).__module__.startswith("pyarrow"):
        return dataset
    pyarrow = sys.modules["pyarrow"]
    if isinstance(dataset, pyarrow.Array | pyarrow.ChunkedArray):
        return ArrowRows(pyarrow.table({"values": dataset}))
    if isinstance(dataset, pyarrow.Table | pyarrow.RecordBatch):
        return ArrowRows(pyarrow.table(dataset))
    return ArrowRows(dataset) if hasattr(dataset, "read_row_group") else dataset


class ArrowRows:
    """A `pyarrow.Table`, or a `ParquetFile`, of which one row group is in memory at a time."""

    def __init__(self, source: Any, path: Path | None = None) -> None:
        self._source = source
        self._path = path
        self._is_file = hasattr(source, "read_row_group")
        self.schema = source.schema_arrow if self._is_file else source.schema
        if self._is_file:
            groups = map(source.metadata.row_group, range(source.num_row_groups))
            self._edges = np.cumsum([0, *(group.num_rows for group in groups)])
        else:
            self._edges = np.array([0, len(source)])
        self._last_read: tuple[int, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """An open file cannot go to a spawned worker, which opens it again."""
        if self._is_file and self._path is None:
            raise TypeError("an open ParquetFile cannot be pickled, so pass its path")
        return (open_parquet, (self._path,)) if self._is_file else (ArrowRows, (self._source,))

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> Any:
        group = int(np.searchsorted(self._edges, index, side="right")) - 1
        if self._last_read is None or self._last_read[0] != group:
            self._last_read = group, self._group(group, self.schema.names)
        return self._last_read[1].slice(index - self._edges[group], 1).to_pylist()[0]

    def groups(self, names: list[str]) -> Iterator[Any]:
        return (self._group(group, names) for group in range(len(self._edges) - 1))

    def head(self, count: int, names: list[str]) -> Any:
        """A table of up to that many first rows."""
        if not self._is_file:
            return self._source.select(names).slice(0, count)
        return sys.modules["pyarrow"].table(next(self._source.iter_batches(count, columns=names)))

    def measure(self, names: list[str]) -> Array:
        """The lengths in those columns, as (N, k)."""
        return measure_columns(self.groups(names), self.schema, names, len(self))

    def _group(self, number: int, names: list[str]) -> Any:
        names = list(dict.fromkeys(names))
        if self._is_file:
            return self._source.read_row_group(number, columns=names)
        return self._source.select(names)


def list_depth(column_type: Any) -> int:
    import pyarrow.types as types

    tests = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    is_list = any(test(column_type) for test in tests)
    return 1 + list_depth(column_type.value_type) if is_list else 0


def has_lengths(column_type: Any) -> bool:
    """Whether its cells are numbers, strings or lists."""
    return _measuring(column_type) is not None


def _measuring(column_type: Any) -> Any:
    import pyarrow
    import pyarrow.compute as compute
    import pyarrow.types as types

    if types.is_dictionary(column_type):
        inner = _measuring(column_type.value_type)
        return inner and (lambda column: inner(column.cast(column_type.value_type)))
    if list_depth(column_type):
        return compute.list_value_length
    if types.is_string(column_type) or types.is_large_string(column_type):
        return compute.utf8_length
    if str(column_type) == "string_view":  # as from Polars
        return lambda column: compute.utf8_length(column.cast(pyarrow.large_string()))
    if types.is_binary(column_type) or types.is_large_binary(column_type):
        return compute.binary_length
    if types.is_integer(column_type) or types.is_floating(column_type):
        return lambda column: column
    return None


def measure_columns(tables: Iterable[Any], schema: Any, names: Sequence[str], count: int) -> Array:
    """(count, k), for tables one after another."""
    is_floating = sys.modules["pyarrow"].types.is_floating
    are_whole = not any(is_floating(schema.field(name).type) for name in names)
    lengths = np.empty((count, len(names)), np.int64 if are_whole else np.float64)
    first = 0
    for table in tables:
        for number, name in enumerate(names):
            column = _measuring(table[name].type)(table[name])
            lengths[first : first + len(table), number] = _checked(column, name, first)
        first += len(table)
    return lengths


def _checked(lengths: Any, name: str, first_row: int) -> Array:
    values: Array = lengths.to_numpy()  # in which a null is NaN
    is_signed = values.dtype.kind == "i"  # so it cannot be too large for the result
    if len(values) and not (values.min() >= 0 and (is_signed or values.max() < 2**63)):
        row = int(((values >= 0) & (values < 2**63)).argmin())
        found = f"holds {values[row]}" if lengths[row].is_valid else "is null"
        raise BadLengthError(
            f"column {name!r} {found}, where a length is needed: a list, a string or a finite "
            "number, not negative. Correct or remove that row.",
            first_row + row,
        )
    return values
