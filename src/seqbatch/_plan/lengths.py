"""Turn whatever the user passes as lengths into one checked array."""

import reprlib
import struct
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array

MAX_SAMPLES = 2**31 - 1  # indices are held as int32
MAX_COLUMNS = 64
MAX_LENGTH = 2**53  # past this, float64 cannot tell lengths apart

_FROM_DATASET = (
    "To batch a dataset, use BucketSampler.from_dataset(dataset, ...), or measure it with "
    "seqbatch.scan_lengths(dataset)."
)


def as_lengths(lengths: Any) -> Array:
    """A private (N, k) copy: float64, or the narrowest of uint16, int32 and int64.

    >>> as_lengths([3, 0, 5]).shape
    (3, 1)
    """
    _refuse_other_things(lengths)
    array = _numbers(lengths)
    if array.size == 0:
        raise ValueError("lengths is empty. Pass one length for each sample of the dataset.")
    if array.ndim not in (1, 2) or array[0].size > MAX_COLUMNS:
        raise ValueError(
            f"lengths must have shape (N,), or (N, k) with k up to {MAX_COLUMNS} for pairs, but "
            f"has shape {array.shape}. {_FROM_DATASET}"
        )
    array = array.reshape(len(array), -1)
    longest = array.max()
    if not (array.min() >= 0 and longest.item() <= MAX_LENGTH):
        wide = array.astype(f"{array.dtype.kind}8")
        index, column = np.argwhere(~((wide >= 0) & (wide <= MAX_LENGTH)))[0]
        raise ValueError(
            f"lengths must be finite, not negative and at most 2**53, but sample {index} has "
            f"length {array[index, column]}. Correct or remove that sample."
        )
    if array.dtype.kind == "f":
        return array.astype(np.float64)
    if longest < 2**16:
        return array.astype(np.uint16)  # which NumPy sorts by radix
    return array.astype(np.int32 if longest < 2**31 else np.int64)


def public_lengths(lengths: Array) -> Array:
    """As users get them: a read-only copy, (N,) or (N, k) for pairs, in int64 or float64."""
    copy = lengths.astype(np.float64 if lengths.dtype.kind == "f" else np.int64)
    copy.flags.writeable = False
    return copy[:, 0] if copy.shape[1] == 1 else copy


def _refuse_other_things(lengths: Any) -> None:
    ancestors = {cls.__name__ for cls in type(lengths).__mro__}
    if "Sampler" in ancestors:
        raise TypeError(
            f"lengths must be numbers, but is a {type(lengths).__name__}. seqbatch's samplers "
            "shuffle and shard by themselves: pass the samples' lengths, and under Lightning use "
            "Trainer(use_distributed_sampler=False)."
        )
    unordered = isinstance(lengths, str | bytes | Mapping | Set)
    is_dataset = "Dataset" in ancestors and not hasattr(lengths, "dtype")  # unlike h5py's
    if is_dataset or unordered or not hasattr(lengths, "__iter__"):
        raise TypeError(
            "lengths must be a list or array with one number for each sample, but is a "
            f"{type(lengths).__name__}. {_FROM_DATASET}"
        )
    if getattr(lengths, "ndim", 1) and hasattr(lengths, "__len__") and len(lengths) > MAX_SAMPLES:
        raise ValueError(
            f"lengths has {len(lengths):,} samples, and the limit is {MAX_SAMPLES:,}. Split the "
            "dataset, or use BucketStream."
        )


def _numbers(lengths: Any) -> Array:
    if hasattr(lengths, "detach"):
        lengths = lengths.detach().cpu()
        lengths = lengths.double() if lengths.is_floating_point() else lengths
    elif isinstance(lengths, Iterator):
        lengths = list(lengths)
    elif type(lengths).__module__.startswith("datasets."):
        lengths = lengths[:]  # one Arrow read, where NumPy would ask for each row
    if type(lengths) is list and lengths and type(lengths[0]) is int:
        try:
            return np.frombuffer(struct.Struct(f"{len(lengths)}q").pack(*lengths), np.int64)
        except (struct.error, TypeError):
            pass  # not all integers
    try:
        array = np.asarray(lengths)
        if array.dtype == object:
            array = np.asarray(array.tolist())
    except (ValueError, TypeError, RuntimeError):
        raise ValueError(
            "lengths must hold one number, or one pair of numbers, for each sample, but its "
            f"entries differ in shape, as samples do. {_FROM_DATASET}"
        ) from None
    if array.size and array.dtype.kind not in "iuf":
        odd = (i for i, value in enumerate(np.array(lengths, object).flat) if _is_odd(value))
        position = next(odd, 0)
        raise TypeError(
            f"lengths must be numbers, but entry {position} is "
            f"{reprlib.repr(np.array(lengths, object).flat[position])}. {_FROM_DATASET}"
        )
    return array


def _is_odd(value: Any) -> bool:
    return np.asarray(value).dtype.kind not in "iuf"
