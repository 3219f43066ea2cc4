"""Allocate a batch once, and copy each row into it once."""

import math
import os
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.dtypes import NUMPY_DTYPES, ArrayOrTensor, assigns_safely, cast
from seqbatch._batch.collate.errors import SampleError, TooLargeError
from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch import shared_storage

_SHORT_ROW = 8192  # bytes: under this, a call for each row costs more than a second copy
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class BatchSpec:
    """Where each row goes in the batch."""

    lengths: Array  # (B, k), on each of `axes`
    axes: tuple[int, ...]
    shape: tuple[int, ...]  # of one padded sample
    left: bool
    dtype: torch.dtype
    pad_value: Any


@cache
def _memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return math.inf


def _amount(size: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:,.1f} {unit}"
    return f"{size} bytes"


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device = _CPU) -> Tensor:
    """Uninitialised. In a worker it is shared memory, which saves the copy on the way out."""
    size = math.prod(shape) * dtype.itemsize
    if size and device == _CPU and get_worker_info() is not None:
        try:
            storage = shared_storage(size)
        except (RuntimeError, OSError) as error:
            raise TooLargeError(
                f"a batch of shape {shape} needs {_amount(size)} of shared memory, which a worker "
                f"cannot get ({error}). Enlarge /dev/shm (in Docker, with --shm-size), use fewer "
                "workers, or pass num_workers=0."
            ) from None
        if storage is not None:
            return torch.empty(0, dtype=dtype, device=_CPU).set_(storage).view(shape)
    return torch.empty(shape, dtype=dtype, device=device)


def allocate_data(spec: BatchSpec, device: torch.device) -> Tensor:
    shape = (len(spec.lengths), *spec.shape)
    size = math.prod(shape) * spec.dtype.itemsize
    reason = "more than this machine's memory"
    if device != _CPU or size <= _memory():
        try:
            return allocate(shape, spec.dtype, device)
        except RuntimeError as error:
            reason = f"which cannot be allocated ({error})"
    longest = int(spec.lengths.prod(axis=1, dtype=float).argmax())
    raise TooLargeError(
        f"a batch of shape {shape} needs {_amount(size)}, {reason}. The longest is ",
        longest,
        f", with length {' × '.join(map(str, spec.lengths[longest]))}. Use max_tokens in the "
        "sampler, Pad(truncate=...) or a smaller batch.",
    )


def _finish(data: Tensor, spec: BatchSpec) -> tuple[Padded, Array]:
    """`data` with its lengths and mask, and the mask as an array."""
    count = len(spec.lengths)
    rank = spec.axes[-1] + 1
    widths = [spec.shape[at] if at in spec.axes else 1 for at in range(rank)]
    mask = allocate((count, *widths), torch.bool)
    real = mask.numpy()
    for number, at in enumerate(spec.axes):
        small = np.int16 if widths[at] < 2**15 else np.int64  # narrow numbers compare faster
        steps = np.arange(widths[at], dtype=small)[:: -1 if spec.left else 1].copy()
        steps = steps.reshape([-1 if other == at else 1 for other in range(rank)])
        column: Array = spec.lengths[:, number].astype(small).reshape(count, *[1] * rank)
        if number:
            real &= steps < column
        else:
            np.less(steps, column, out=real)
    lengths = torch.from_numpy(spec.lengths[:, 0].copy() if len(spec.axes) == 1 else spec.lengths)
    padded = Padded(data, lengths, mask)
    return (padded if data.device == _CPU else padded.to(data.device)), real


def fill_joined(joined: Array, spec: BatchSpec) -> Padded:
    """Scatter rows that lie end to end, in the batch's dtype, through the mask."""
    padded, mask = _finish(allocate_data(spec, _CPU), spec)
    data = padded.data.numpy()
    data.fill(spec.pad_value)
    if data.ndim > 2 and joined.size:  # one wide item for each step is faster to scatter
        step = np.dtype((np.void, joined[0].nbytes))
        data = data.reshape(*mask.shape, -1).view(step)[..., 0]
        joined = np.ascontiguousarray(joined).reshape(len(joined), -1).view(step)[:, 0]
    data[mask] = joined
    return padded


def fill_rows(rows: list[Any], spec: BatchSpec) -> Padded:
    """Short rows that are all alike are joined in one call. Others are copied one by one."""
    are_short = math.prod(spec.shape) * spec.dtype.itemsize <= _SHORT_ROW
    if are_short and spec.axes == (0,) and spec.dtype in NUMPY_DTYPES:
        dtypes = {row.dtype for row in rows}
        try:
            if dtypes == {spec.dtype}:
                return fill_joined(torch.cat(rows).numpy(), spec)
            if all(assigns_safely(dtype, spec.dtype) for dtype in dtypes):
                with np.errstate(over="raise"):
                    return fill_joined(np.concatenate(rows, dtype=NUMPY_DTYPES[spec.dtype]), spec)
        except (FloatingPointError, RuntimeError, TypeError):
            pass  # an overflow, a gradient or another device: the row-by-row path deals with each
    return _finish(fill_data(rows, spec), spec)[0]


def fill_data(rows: list[ArrayOrTensor], spec: BatchSpec) -> Tensor:
    devices = {row.device for row in rows if isinstance(row, Tensor)} or {_CPU}
    if len(devices) > 1:
        raise ValueError(
            f"samples are on different devices ({', '.join(sorted(map(str, devices)))}). Keep them "
            "on the CPU, and move the batch with seqbatch.to_device."
        )
    data = allocate_data(spec, devices.pop())
    try:  # NumPy indexes faster than torch, and takes any strides or byte order
        arrays = [row.numpy() if isinstance(row, Tensor) else row for row in rows]
        if all(assigns_safely(dtype, spec.dtype) for dtype in {row.dtype for row in arrays}):
            with np.errstate(over="raise"):
                _copy(data.numpy(), arrays, spec)
            return data
    except (FloatingPointError, RuntimeError, TypeError):
        pass  # an overflow, a gradient, another device or a dtype that only torch has
    _copy(data, [_cast_row(row, index, spec.dtype) for index, row in enumerate(rows)], spec)
    return data


def _cast_row(row: ArrayOrTensor, index: int, dtype: torch.dtype) -> Tensor:
    try:
        return cast(row, dtype)
    except OverflowError as error:
        cure = "Give the field a rule with a dtype that holds it, or correct the sample."
        raise SampleError("in ", index, f", {error}. {cure}") from None


def _copy(data: Any, rows: list[Any], spec: BatchSpec) -> None:
    """Write each row, and the padding beside it, into an array or tensor."""
    if spec.axes == (0,) and not spec.left:  # the usual case, with the least indexing
        for index, row in enumerate(rows):
            data[index, : len(row)] = row
            data[index, len(row) :] = spec.pad_value
        return
    whole = [slice(None)] * (max(spec.axes, default=-1) + 1)
    for index, (row, lengths) in enumerate(zip(rows, spec.lengths.tolist(), strict=True)):
        place: list[Any] = [index, *whole]
        for at, length in zip(spec.axes, lengths, strict=True):
            gap = spec.shape[at] - length
            if gap:
                place[at + 1] = slice(0, gap) if spec.left else slice(length, None)
                data[tuple(place)] = spec.pad_value
                place[at + 1] = slice(gap, None) if spec.left else slice(0, length)
        data[tuple(place)] = row
