"""Measure a whole dataset, reading as little of it as possible."""

import os
from functools import partial
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.atomic import Location, user_path
from seqbatch._samples.arrow import as_rows
from seqbatch._samples.reading import count_samples, summaries
from seqbatch._samples.scan.cache import cached_lengths
from seqbatch._samples.scan.glimpse import Glimpse
from seqbatch._samples.scan.known import KnownLengths
from seqbatch._samples.scan.measure import SAMPLES_LOOKED_AT, Key, Length, Measurer
from seqbatch._samples.scan.worth import warn_of_constant_axis, warn_of_poor_lengths
from seqbatch._samples.values import Shape


def scan_lengths(
    dataset: Any,
    *,
    key: Key = None,
    axis: int = 0,
    cache: str | os.PathLike[str] | None = None,
    cache_key: str | None = None,
    num_workers: int = 0,
) -> Array:
    """Each sample's length: shape (N,), or (N, k) for a `key` of k fields.

    A sample that draws from the global generators of Python, NumPy or torch is read under a seed of
    its index, so every rank finds the same lengths. Your random state is left as it was.

    Args:
        dataset: anything with `__len__` and `__getitem__`. Without `key` and `axis`, its `.lengths`
            is used where it has one, also inside `Subset` and `ConcatDataset`. Also a pyarrow
            table or column, or a Parquet file or its path. A `datasets.Dataset` is measured far
            more quickly before it is shuffled, sorted or filtered, or after `flatten_indices()`.
        key: a field's name, position or dotted path; a tuple of them; or a function of the sample.
            A field or result that is a number is itself the length. None: the first sequence.
        axis: the field's length axis.
        cache: a file that keeps the result. A stale or damaged one is rebuilt, and the logger
            "seqbatch" says why at the level INFO. Any other file is left alone.
        cache_key: a name for this data, by which the cache goes instead of by its attributes.
        num_workers: processes that read the samples.

    Examples:
        >>> pairs = [{"source": [1, 2, 3], "target": [4]}, {"source": [5], "target": [6, 7]}]
        >>> scan_lengths(pairs, key=("source", "target")).tolist()
        [[3, 1], [1, 2]]
    """
    return find_lengths(dataset, Measurer(key, axis), cache, cache_key, num_workers)


def find_lengths(
    dataset: Any,
    measurer: Measurer,
    cache: Location | None,
    cache_key: str | None,
    num_workers: int,
    is_capped: bool = False,
) -> Array:
    """`is_capped` says that `max_tokens` will rely on them."""
    workers = require_int("num_workers", num_workers, least=0)
    if cache_key is not None and (cache is None or not isinstance(cache_key, str)):
        raise TypeError("cache_key must be a string, and has no effect without cache. Pass both.")
    dataset = as_rows(dataset)
    count_samples(dataset)
    known = KnownLengths(measurer)
    if (own := known.of(dataset)) is not None:
        lengths = own.astype(np.float64 if own.dtype.kind == "f" else np.int64, copy=False)
    else:
        # Only the samples whose lengths no part of the dataset knows are read.
        everything = np.arange(len(dataset))
        parts = list(known.parts(dataset, everything, everything))
        unknown = np.delete(everything, np.concatenate([everything[:0], *(at for at, _ in parts)]))

        def scan() -> Array:
            read = [(unknown, _read(dataset, unknown, measurer, workers))] if len(unknown) else []
            return _join(parts + read, len(everything))

        if cache is None or not len(unknown):
            lengths = scan()
        else:
            lengths = cached_lengths(user_path(cache), dataset, measurer, cache_key, scan)
    if measurer.glimpses:
        warn_of_poor_lengths(measurer.glimpses, measurer, lengths.min() == lengths.max(), is_capped)
    return lengths


def _join(parts: list[tuple[Array, Array]], count: int) -> Array:
    """Each part has its places, and their lengths."""
    if len(shapes := {some.shape[1:] for _, some in parts}) > 1:
        raise ValueError(
            "The parts of this ConcatDataset have different numbers of lengths for a sample. Pass "
            "key, so that all are measured in the same way."
        )
    are_whole = all(some.dtype.kind != "f" for _, some in parts)
    lengths = np.empty((count, *shapes.pop()), np.int64 if are_whole else np.float64)
    for places, some in parts:
        lengths[places] = some
    return lengths


def _measure(
    dataset: Any, measurer: Measurer, looked_at: set[int], index: int
) -> tuple[Length, Shape, Glimpse | None]:
    try:
        sample = dataset[index]
    except Exception as error:
        raise ValueError(
            f"sample {index} cannot be read: {type(error).__name__}: {error}. Run "
            "seqbatch.check_dataset(dataset) to list every such sample."
        ) from error
    glimpse = measurer.glimpse(sample) if index in looked_at else None
    return *measurer.measure(sample, f"sample {index}"), glimpse


def _read(dataset: Any, indices: Array, measurer: Measurer, workers: int) -> Array:
    looked_at = set(indices[:: 1 + len(indices) // SAMPLES_LOOKED_AT].tolist())
    measure = partial(_measure, dataset, measurer, looked_at)
    lengths = []
    shapes = set()
    with summaries(measure, indices, workers, "Measuring") as measured:
        for length, shape, glimpse in measured:
            lengths.append(length)
            shapes.add(shape)
            if glimpse is not None:
                measurer.glimpses.append(glimpse)
    if len({len(length) if isinstance(length, tuple) else 1 for length in lengths}) > 1:
        raise ValueError("key must give the same number of lengths for every sample, but does not.")
    warn_of_constant_axis(shapes, measurer.axis)
    return np.array(lengths)
