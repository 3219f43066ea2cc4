"""One field's values as arrays of one dtype and rank."""

import os
import reprlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.arguments import Array
from seqbatch._base.messages import warn
from seqbatch._batch.collate.dtypes import (
    ArrayOrTensor,
    as_tensor,
    dtype_name,
    first_changed,
    is_narrowed,
    loses_steps,
    natural_dtype,
    promote,
)
from seqbatch._batch.collate.errors import CHECK_HINT, SampleError
from seqbatch._samples.values import NotNumbersError, is_image, to_numbers

_LOOKED_AT = 8  # rows, for values that float32 would spoil


@dataclass
class FieldArrays:
    """`items[i]` is the array or tensor of sample i, which gave `values[i]`."""

    values: Sequence[Any]
    items: list[ArrayOrTensor]


def is_untyped(value: Any) -> bool:
    """Whether its dtype is an accident of its values, as that of [1, 2] beside [0.5] is."""
    if isinstance(value, np.ndarray):
        return bool(value.dtype == object)
    return not (isinstance(value, Tensor | np.generic) or is_image(value))


def read_rows(values: Sequence[Any], dtype: torch.dtype | None, in_colour: bool) -> FieldArrays:
    types = set(map(type, values))
    items = list(values)
    are_arrays = types == {np.ndarray} and all(d.kind in "biufc" for d in {v.dtype for v in values})
    if are_arrays or types == {Tensor}:
        return FieldArrays(values, items)
    meanings: dict[str, int] = {}
    large = 2**8 if (dtype or torch.get_default_dtype()).itemsize < 4 else 2**24
    for index, value in enumerate(values):
        if not isinstance(value, Tensor):
            try:
                items[index], integers, meaning = to_numbers(value, in_colour, large)
            except NotNumbersError as error:
                raise SampleError(index, f" {error} It is {reprlib.repr(value)}.") from None
            if len(integers):
                _keep_integers(integers, dtype or natural_dtype(items[index].dtype), index)
            meanings.setdefault(meaning, index)
    meanings.pop("", None)
    if len(meanings) > 1:
        (one, first), (other, second), *_ = meanings.items()
        cure = "Give all samples the same columns, in one order, and one unit of time."
        raise SampleError(first, f" has {one}, but ", second, f" has {other}. {cure}")
    return FieldArrays(values, items)


def _keep_integers(integers: Any, dtype: torch.dtype, index: int) -> None:
    if (number := first_changed(integers, dtype)) is not None:
        raise SampleError(
            index,
            f" has the integer {number}, which does not fit {dtype_name(dtype)} beside its other "
            "values. Pass a wider dtype, or make the integers a field of their own.",
        )


@lru_cache(maxsize=4096)
def _packer(count: int, code: str) -> Any:
    return struct.Struct(f"{count}{code}").pack


def join_integer_lists(values: Sequence[Any]) -> Array | None:
    """Lists of Python integers end to end, or None if they hold anything else.

    `struct` is several times faster than NumPy at this, and refuses a float rather than cut it.
    """
    first = next((value[0] for value in values if value), None)
    if type(first) is not int:
        return None
    try:
        joined = b"".join([_packer(len(value), "q")(*value) for value in values])
    except (struct.error, TypeError):
        return None
    return np.frombuffer(joined, np.int64)


def common_dtype(rows: FieldArrays, field: str, warned: set[tuple[int, str]]) -> torch.dtype | None:
    """The promoted dtype, with a warning if arrays differ. None if all are empty lists."""
    items = rows.items
    found = {item.dtype for item in rows.items}
    are_untyped = False
    if len(found) > 1 or 0 in items[0].shape:  # empty rows count only if all are empty arrays
        untyped = {at for at, value in enumerate(rows.values) if is_untyped(value)}
        blank = {at for at in untyped if 0 in items[at].shape}
        typed = [at for at, item in enumerate(items) if item.shape != (0,) and at not in blank]
        typed = typed or [at for at in range(len(items)) if at not in untyped]
        items = [items[at] for at in typed]
        are_untyped = untyped.issuperset(typed)
        found = {item.dtype for item in items}
    dtypes = {natural_dtype(dtype) for dtype in found}
    common = promote(dtypes) if dtypes else None
    if len(dtypes) > 1 and not are_untyped and (os.getpid(), field) not in warned:
        warned.add((os.getpid(), field))
        warn(
            f"{field}: samples differ in dtype: {_ranges(items)}. They are promoted to "
            f"{dtype_name(common)} and not rescaled. For one dtype in every batch, give the field "
            f"a rule with dtype=. {CHECK_HINT}"
        )
    if common == torch.float32 and any(map(is_narrowed, found)):
        _refuse_lost_steps(items)
    return common


def _refuse_lost_steps(items: list[ArrayOrTensor]) -> None:
    wide: list[Any] = [item for item in items[:_LOOKED_AT] if is_narrowed(item.dtype)]
    largest = max(wide, key=lambda item: item.size, default=np.zeros(0))
    if largest.size == 1:  # one number in each sample
        largest = np.sort([item.item() for item in wide if item.size])
    if loses_steps(largest, badly=True):
        raise ValueError(
            "float64 values would become float32, which is too coarse for the differences "
            "between them, as with Unix times. Subtract a starting value, or give the field a rule "
            "with dtype=torch.float64; dtype=torch.float32 accepts the loss."
        )


def _ranges(items: list[ArrayOrTensor]) -> str:
    groups: dict[str, list[float]] = {}
    for item in items:
        ends = groups.setdefault(dtype_name(item.dtype), [])
        values = as_tensor(item).detach()
        values = values.abs() if values.is_complex() else values
        ends += [values.min().item(), values.max().item()] if values.numel() else []
    return " and ".join(
        f"{name} (from {min(ends):g} to {max(ends):g})" if ends else f"{name} (empty)"
        for name, ends in groups.items()
    )
