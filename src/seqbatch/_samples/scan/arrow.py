"""Lengths from Arrow's columns, without decoding a row: of `datasets`, pyarrow and Parquet."""

import math
import sys
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._frameworks.datasets import stored_rows
from seqbatch._samples.arrow import (
    ArrowRows,
    BadLengthError,
    has_lengths,
    list_depth,
    measure_columns,
)
from seqbatch._samples.scan.measure import ChosenFields, Measurer

_LOOKED_AT = 64  # rows
_AT_ONCE = 2**18  # cells, each of which is a slice of its own in a shuffled dataset
_IN_FLOAT32 = ("numpy", "torch", "tensorflow", "jax")  # the formats of `datasets` that give that


def arrow_lengths(dataset: Any, measurer: Measurer) -> Array | None:
    """None where the rows must be read."""
    if callable(measurer.key) or measurer.axis != 0:
        return None
    try:
        return _of_columns(dataset, measurer)
    except BadLengthError:
        if isinstance(measurer, ChosenFields):
            return None  # there, a null is an empty field
        raise


def _of_columns(dataset: Any, measurer: Measurer) -> Array | None:
    if isinstance(dataset, ArrowRows):
        return _of_table(dataset, measurer)
    datasets = sys.modules.get("datasets")
    if type(dataset) is getattr(datasets, "Dataset", None):
        return _of_dataset(dataset, measurer, measurer.paths)
    is_column = type(dataset) is getattr(datasets, "Column", None) and measurer.key is None
    if is_column and type(dataset.source) is getattr(datasets, "Dataset", None):
        return _of_dataset(dataset.source, Measurer(None, 0), (dataset.column_name,))
    return None


def _of_table(rows: ArrowRows, measurer: Measurer) -> Array | None:
    schema = rows.schema
    sequences = _sequence_columns(list(schema), is_formatted=False)
    names = measurer.paths or (schema.names if len(schema) == 1 else sequences[:1])
    if not _can_measure(schema, names):
        return None
    lengths = rows.measure(list(names))
    head = rows.head(_LOOKED_AT, _looked_at(schema, sequences, names))
    return _after_a_look(lengths, head, measurer, names)


def _of_dataset(dataset: Any, measurer: Measurer, given: tuple[str, ...]) -> Array | None:
    form = dataset.format
    if form["type"] == "custom":
        return None  # a transform may change the lengths
    schema = dataset.data.schema
    shown = [field for field in schema if field.name in form["columns"]]
    if form["output_all_columns"]:
        shown += [field for field in schema if field.name not in form["columns"]]
    sequences = _sequence_columns(shown, is_formatted=form["type"] is not None)
    names = given or sequences[:1]
    if not _can_measure(schema, names):
        return None
    undecoded = dataset.with_format("arrow")  # `dataset.data` is not shuffled or selected
    lengths = _of_stored_rows(dataset, names)
    if lengths is None:
        tables = undecoded.iter(math.ceil(_AT_ONCE / len(schema)))
        lengths = measure_columns(tables, schema, names, len(dataset))
    if lengths.dtype.kind == "f" and form["type"] in _IN_FLOAT32:
        lengths = lengths.astype(np.float32)
    head = next(undecoded.iter(_LOOKED_AT)).select(_looked_at(shown, sequences, names))
    return _after_a_look(lengths, head, measurer, names)


def _of_stored_rows(dataset: Any, names: Any) -> Array | None:
    """For a shuffled dataset, this is some fifty times as fast as going through it in order."""
    if (rows := stored_rows(dataset)) is None:
        return None
    table = dataset.data.table
    try:
        lengths: Array = measure_columns([table], table.schema, names, len(table))[rows]
    except BadLengthError:  # perhaps in a row that was filtered out
        return None
    return lengths


def _can_measure(schema: Any, names: Any) -> bool:
    return bool(names) and all(
        schema.names.count(name) == 1 and has_lengths(schema.field(name).type) for name in names
    )


def _sequence_columns(fields: list[Any], is_formatted: bool) -> list[str]:
    """The columns that hold sequences of numbers, in order, as far as the schema can tell."""
    import pyarrow.types as types

    found = []
    for field in fields:
        inner = field.type
        depth = list_depth(inner)
        for _ in range(depth):
            inner = inner.value_type
        if types.is_nested(inner) or hasattr(inner, "storage_type"):
            break  # a sequence may lie within, or appear on decoding
        if depth > 1 and is_formatted:
            break  # a format makes a ragged row a list of arrays
        is_number = types.is_integer(inner) or types.is_floating(inner) or types.is_boolean(inner)
        if depth and is_number:
            found.append(field.name)
    return found


def _looked_at(fields: Any, sequences: list[str], names: Any) -> list[str]:
    from pyarrow.types import is_integer

    integers = [field.name for field in fields if is_integer(field.type)]
    return list(dict.fromkeys([*sequences, *integers, *names]))


def _after_a_look(lengths: Array, head: Any, measurer: Measurer, names: Any) -> Array | None:
    """`head` is a table of the first rows, which the checks of the lengths get to see."""
    depth = list_depth(head.schema.field(names[0]).type)
    if depth > 1 and np.ptp(lengths) == 0:
        return None  # perhaps the wrong axis, which reading the rows will say
    if depth:
        for row in range(len(head)):
            measurer.look_at({name: _stand_in(head[name][row]) for name in head.column_names})
    return lengths[:, 0] if len(names) == 1 else lengths


def _stand_in(cell: Any) -> Any:
    """Its value, without making a Python object of each number in a list."""
    depth = list_depth(cell.type)
    if not (depth and cell.is_valid):
        return cell.as_py()
    if depth == 1:
        return cell.values.to_numpy(zero_copy_only=False)
    return np.broadcast_to(1.0, (len(cell), *np.shape(_stand_in(cell[0]) if len(cell) else ())))
