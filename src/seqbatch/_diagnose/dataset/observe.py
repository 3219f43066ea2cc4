"""What decides whether one sample's fields fit in a batch, found by the collator's own code."""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seqbatch._batch.collate.dtypes import (
    ArrayOrTensor,
    cast,
    dense,
    first_changed,
    is_narrowed,
    loses_steps,
    natural_dtype,
)
from seqbatch._batch.collate.rows import is_untyped
from seqbatch._samples.structure import FieldPath, Kind, walk
from seqbatch._samples.values import (
    MissingValueError,
    NotNumbersError,
    Numbers,
    Shape,
    has_parts,
    is_image,
    is_nested,
    needs_rule,
    shape_of,
    to_numbers,
)

_FLOATS = {32: torch.float32, 64: torch.float64}


class ValueInfo(NamedTuple):
    kind: Kind
    shape: Shape = ()
    dtype: torch.dtype | None = None  # as the collator would make it
    untyped: bool = False  # Python numbers, whose dtype is an accident of their values
    ragged_axes: int = 0  # the first axes that must all be padded, for a ragged list
    float_bits: int = 32  # of the narrowest float that keeps what it means; 128 if none does
    fault: str = ""  # "NaN", "infinity" or "overflow"
    error_text: str = ""  # why the collator refuses it in any batch
    needs_rule: str = ""  # what it is, if it stays in a list without one
    meaning: str = ""  # its columns, or unit of time
    mode: str = ""  # a PIL image's

    @property
    def rank(self) -> int:
        return len(self.shape)


_LABEL = ValueInfo(Kind.NUMBER, dtype=torch.int64, untyped=True)


def observe(
    dataset: Any, index: int
) -> tuple[str, str] | list[tuple[FieldPath, ValueInfo, float | None]]:
    """The sample's fields, or the name and text of the exception that it raises."""
    try:
        fields = walk(dataset[index])
        return [(path, _describe(kind, value), _lone_float(value)) for path, kind, value in fields]
    except Exception as error:
        return type(error).__name__, str(error)[:300]


def _lone_float(value: Any) -> float | None:
    """A field's one float64, which is compared with other samples' for lost precision."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    is_one = isinstance(value, np.ndarray) and value.size == 1 and value.dtype == np.float64
    return float(np.ravel(np.asarray(value))[0]) if is_one or isinstance(value, float) else None


def _describe(kind: Kind, value: Any) -> ValueInfo:
    if type(value) is int and abs(value) <= 2**24:
        return _LABEL
    name = needs_rule(value) if kind is Kind.OBJECT else ""
    if not name and kind not in (Kind.SEQUENCE, Kind.NUMBER):
        return ValueInfo(kind)
    if isinstance(value, Tensor):
        return _of_row(dense(value))
    mode = value.mode if name and is_image(value) else ""
    try:
        found = to_numbers(value, in_colour=mode not in ("P", "1"))  # those may be labels
    except NotNumbersError as error:
        if ragged := _of_ragged(value):
            return ragged._replace(needs_rule=name)
        stays_a_list = name and not isinstance(error, MissingValueError)
        return ValueInfo(Kind.OBJECT, error_text="" if stays_a_list else str(error))
    info = _of_numbers(found, is_untyped(value))
    return info._replace(needs_rule=name, mode=mode) if name else info


def _of_numbers(found: Numbers, untyped: bool) -> ValueInfo:
    info = _of_row(found.array)
    if untyped:  # so an empty list, however nested, decides no dtype
        info = info._replace(untyped=True, dtype=info.dtype if found.array.size else None)
    if len(found.integers):
        fitting = (b for b in _FLOATS if first_changed(found.integers, _FLOATS[b]) is None)
        info = info._replace(float_bits=max(info.float_bits, next(fitting, 128)))
    return info._replace(meaning=found.meaning) if found.meaning else info


def _of_row(row: ArrayOrTensor) -> ValueInfo:
    dtype = natural_dtype(row.dtype)
    fault = ""
    bits = 32
    if dtype.is_floating_point or dtype.is_complex:
        library: Any = torch if isinstance(row, Tensor) else np
        if not library.isfinite(row).all():
            fault = "infinity" if library.isinf(row).any() else "NaN"
        if isinstance(row, np.ndarray) and is_narrowed(row.dtype):
            fault = fault if fault == "infinity" or _fits(row, dtype) else "overflow"
            bits = 64 if loses_steps(row) else 32
    elif row.dtype.itemsize >= 4 and not _is_small(row):
        fault = "" if _fits(row, dtype) else "overflow"
        bits = next((bits for bits, wide in _FLOATS.items() if _fits(row, wide)), 128)
    kind = Kind.SEQUENCE if row.ndim else Kind.NUMBER
    return ValueInfo(kind, tuple(row.shape), dtype, float_bits=bits, fault=fault)


def _is_small(row: Any) -> bool:
    """A quick yes for most integers and floats, which spares the cast."""
    if isinstance(row, Tensor) and not row.dtype.is_signed:  # torch cannot compare those
        return False
    return 0 in row.shape or bool(row.min() >= -(2**24) and row.max() <= 2**24)


def _fits(row: ArrayOrTensor, dtype: torch.dtype) -> bool:
    try:
        return _is_small(row) or cast(row, dtype) is not None
    except OverflowError:
        return False


def _of_ragged(value: Any) -> ValueInfo | None:
    """As `Pad` reads it, on the fewest axes that leave steps of one shape."""
    shape = (shape_of(value) if is_nested(value) else None) or ()
    steps = value
    for depth in range(2, len(shape) + 1):
        if not all(map(has_parts, steps)):
            break
        steps = [step for part in steps for step in part]
        with suppress(NotNumbersError):
            info = _of_numbers(to_numbers(steps), untyped=True)
            return info._replace(shape=shape, ragged_axes=depth)
    return None
