"""Which dtype a field gets, and conversions that never change a value in silence."""

import math
from collections.abc import Collection
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.arguments import Array

ArrayOrTensor = Array | Tensor

_NAMES = "bool uint8 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES.split()}
_TORCH_DTYPES: dict[Any, torch.dtype] = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_STEPS = 16  # that are looked at, so that the cost does not grow with a sample
_OFFSET = 8  # under this, steps too small for float32 are those of a signal that has settled
_LARGE = 2**24  # from here on, float32 cannot hold every integer
_LIKE_UNIX_TIME = 2**29  # seconds, since 1987


def natural_dtype(dtype: Any) -> torch.dtype:
    """What an array or tensor of `dtype` becomes when nothing else is asked for."""
    if isinstance(dtype, torch.dtype):
        return torch.int64 if dtype in _WIDE_UNSIGNED else dtype
    return _natural_for_numpy(dtype) or torch.get_default_dtype()


def is_narrowed(dtype: Any) -> bool:
    """Whether it is NumPy's float64, or wider, which torch's default dtype cannot hold."""
    is_wide = not isinstance(dtype, torch.dtype) and _natural_for_numpy(dtype) is None
    return is_wide and torch.get_default_dtype() != torch.float64


@cache
def _natural_for_numpy(dtype: np.dtype[Any]) -> torch.dtype | None:
    if dtype.kind == "f" and dtype.itemsize >= 8:
        return None
    fallback = torch.complex128 if dtype.kind == "c" else torch.int64
    return _TORCH_DTYPES.get(dtype.newbyteorder("="), fallback)


def promote(dtypes: Collection[torch.dtype]) -> torch.dtype:
    common = reduce(torch.promote_types, dtypes)
    if common.is_floating_point and not all(dtype.is_floating_point for dtype in dtypes):
        return torch.promote_types(common, torch.get_default_dtype())
    return common


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype.name


def assigns_safely(source: Any, target: torch.dtype) -> bool:
    """Whether NumPy's own assignment keeps every value, but for a float's rounding or overflow."""
    wanted = NUMPY_DTYPES.get(target)
    if wanted is None or isinstance(source, torch.dtype):
        return False
    if source.kind in "iu" and wanted.kind in "fc" and source.itemsize == 8:
        return False
    return bool(source.kind == wanted.kind == "f" or np.can_cast(source, wanted))


def dense(row: Any) -> Any:
    return row.to_dense() if getattr(row, "layout", torch.strided) != torch.strided else row


def as_tensor(row: ArrayOrTensor) -> Tensor:
    """A tensor that torch can compute with, of the same values. It may share their memory."""
    if isinstance(row, Tensor):
        tensor: Tensor = dense(row)
        if row.dtype not in _WIDE_UNSIGNED:
            return tensor
        return as_tensor(tensor.cpu().numpy()).to(row.device)
    dtype = row.dtype.newbyteorder("=")
    if dtype not in _TORCH_DTYPES:
        if dtype.kind == "u" and row.size and int(row.max()) >= 2**63:
            raise OverflowError(f"{row.max()} does not fit int64")
        dtype = np.dtype({"u": np.int64, "f": np.float64, "c": np.complex128}[dtype.kind])
    try:
        with np.errstate(over="raise"):
            plain = np.require(row, dtype, ["C", "W", "A", "E"])
    except FloatingPointError:
        raise OverflowError(f"{np.abs(row).max()} does not fit float64") from None
    return torch.from_numpy(plain if min(plain.strides, default=0) >= 0 else plain.copy())


def cast(row: ArrayOrTensor, dtype: torch.dtype) -> Tensor:
    """`row` as `dtype`. Raises OverflowError where a value would change by more than rounding."""
    source = as_tensor(row)
    if source.dtype == dtype:
        return source
    if source.is_complex() and not dtype.is_complex:
        raise OverflowError(f"complex numbers do not fit {dtype_name(dtype)}")
    result = source.to(dtype)
    changed = _changed(source.detach(), result.detach())
    if changed.any():
        raise OverflowError(f"{source[changed][0].item()} does not fit {dtype_name(dtype)}")
    return result


def _changed(source: Tensor, result: Tensor) -> Tensor:
    inexact = result.is_floating_point() or result.is_complex()
    if source.is_floating_point() or source.is_complex():
        if inexact:
            return result.isinf() & ~source.isinf()
        return (result.double() != source.double()) | (source >= 2.0**63)
    if inexact:
        real = result.real
        return real.isinf() | (real.double() >= 2.0**63) | (real.long() != source)
    return result.long() != source.long()


def check_pad_value(value: Any, dtype: torch.dtype) -> Any:
    """`value` as a Python number that `dtype` can hold."""
    if dtype.is_floating_point or dtype.is_complex:
        fits = dtype.is_complex or not isinstance(value, complex)
        fits = fits and not (math.isfinite(abs(value)) and abs(value) > torch.finfo(dtype).max)
    else:
        low, high = (
            (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
        )
        fits = not isinstance(value, complex) and low <= value <= high and value == int(value)
        value = int(value) if fits else value
    if not fits:
        raise ValueError(
            f"pad_value={value} does not fit {dtype_name(dtype)}. Give this field a rule with "
            "another value or a wider type: Pad(pad_value=..., dtype=...)."
        )
    return value


def loses_steps(array: Array, badly: bool = False) -> bool:
    """Whether float32 would distort most differences between neighbours, on an outer axis.

    `badly` leaves out a signal that moves slowly here, but far enough in all to keep its shape.

    >>> loses_steps(1.7e9 + np.arange(5) * 0.4), loses_steps(np.arange(5) * 1e9 / 3)
    (True, False)
    """
    if not array.ndim or not array.size:
        return False
    return _along_rows(array, badly) or (array.ndim > 1 and _along_rows(array[:_STEPS].T, badly))


def _along_rows(whole: Array, badly: bool) -> bool:
    values = whole[:_STEPS]
    # A quick exit: in ordinary data, the last difference is not tiny beside its values.
    last = zip(*(row.ravel().tolist() for row in values[-2:]), strict=True)
    if len(values) < 2 or not any(abs(b) >= _OFFSET and abs(b - a) < abs(b) / 1e3 for a, b in last):
        return False
    with np.errstate(all="ignore"):
        sizes = abs(values[1:])
        steps = abs(values[1:] - values[:-1])
        errors = values.astype(np.float32) - values
        errors = abs(errors[1:] - errors[:-1])
        is_large = sizes >= _LARGE
        moves = steps > np.where(is_large, 0, sizes * 1e-13)  # more than float64's own rounding
        wrong = moves & (sizes >= _OFFSET) & (errors > steps * np.where(is_large, 1e-4, 1e-2))
        if badly and wrong.any():
            span = np.fmax.reduce(whole) - np.fmin.reduce(whole)
            wrong &= (sizes >= _LIKE_UNIX_TIME) | (10 * errors > span)
    if not wrong.any():
        return False
    count = wrong.sum(axis=0)
    is_ruined = (wrong & is_large & (4 * errors > steps)).any(axis=0)
    return bool(((2 * count >= moves.sum(axis=0)) & ((count > 1) | is_ruined)).any())


def first_changed(integers: Any, dtype: torch.dtype) -> int | None:
    """Of integers that NumPy has made floats, the first that would not arrive as it was."""
    floats = torch.from_numpy(np.array(integers, np.float64))
    if dtype.is_floating_point or dtype.is_complex:
        floats = floats.to(dtype).real.double()
    pairs = zip(integers.tolist(), floats.tolist(), strict=True)
    return next((whole for whole, held in pairs if whole != held or abs(whole) >= 2**63), None)
