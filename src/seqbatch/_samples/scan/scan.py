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
from seqbatch._samples.scan.glimpse import Glimpse, size_on
from seqbatch._samples.scan.known import KnownLengths
from seqbatch._samples.scan.measure import ChosenFields, Key, Length, Measurer
from seqbatch._samples.scan.worth import Survey, log_choice
from seqbatch._samples.values import Shape

_LOOKED_AT = 200  # samples whose other fields are looked at


def scan_lengths(
    dataset: Any,
    *,
    key: Key = None,
    axis: int = 0,
    cache: str | os.PathLike[str] | None = None,
    cache_key: str | None = None,
    num_workers: int = 0,
) -> Array:
    """Measure each sample, for a sampler. The result is (N,), or (N, k) for a `key` of k fields.

    Random augmentation is seeded by the sample's index while it is measured, so every rank finds
    the same lengths. That covers the global generators of Python, NumPy and torch, but not a
    generator that the dataset holds. Your own random state is left as it was.

    Args:
        dataset: anything with `__len__` and `__getitem__`, a pyarrow table or column, or a Parquet
            file or its path. Without `key` and `axis`, its own `.lengths` is used, also inside
            `Subset` and `ConcatDataset`, unless 16 trial samples show that a subclass or wrapper
            changes the lengths. A `datasets.Dataset` is measured far more quickly before it is
            shuffled, sorted or filtered, or after `flatten_indices()`.
        key: a field's name, position or dotted path; a tuple of them; or a function of the sample.
            A number is itself the length. By default the first sequence is measured, unless it
            never varies or another field has ten times its values. Choosing another field takes a
            second pass, and is logged at level INFO. A list of lists, such as `[words, tags]`, is
            one sequence unless `key` names a position in it.
        axis: the field's length axis. If axis 0 never varies, the first that does is measured. A
            ragged list's length is its largest size on that axis.
        cache: a file that keeps the result. It is rebuilt, and the reason logged at level INFO,
            after a change to `key`, `axis`, the dataset's `__getitem__` or attributes, the files
            and folders that it names, or up to eight samples that are measured again. A file that
            is not a cache is never overwritten.
        cache_key: a name for this version of the data. The cache then checks this name in place of
            the dataset's attributes and files, which also spares a search through large folders.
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
    """`is_capped` says that `max_tokens` will rely on them. It may make them (N, k)."""
    workers = require_int("num_workers", num_workers, least=0)
    if cache_key is not None and (cache is None or not isinstance(cache_key, str)):
        raise TypeError("cache_key must be a string, and has no effect without cache. Pass both.")
    dataset = as_rows(dataset)
    count_samples(dataset)
    scan = _Scan(dataset, measurer, measurer, workers, is_capped)
    if cache is None or not len(scan.unknown):
        lengths = scan.best_lengths()
    else:
        path = user_path(cache)
        lengths = cached_lengths(path, dataset, measurer, cache_key, is_capped, scan.best_lengths)
    if measurer.chosen is not None:
        log_choice(measurer.chosen, measurer)
    elif measurer.glimpses and _is_constant(lengths):
        Survey(measurer.glimpses, measurer).warn_of_one_length()
    return lengths


def _is_constant(lengths: Array) -> bool:
    """Of the first field that was measured."""
    first = lengths if lengths.ndim == 1 else lengths[:, 0]
    return bool(first.min() == first.max())


class _Scan:
    """Only the samples whose lengths no part of the dataset knows are read.

    `asked` is what the user asked for, and `measurer` is that, or what was chosen in its place.
    """

    def __init__(
        self, dataset: Any, asked: Measurer, measurer: Measurer, workers: int, is_capped: bool
    ) -> None:
        self._dataset = dataset
        self._asked = asked
        self._measurer = measurer
        self._workers = workers
        self._caps_all_fields = is_capped and measurer.key is None
        self._is_capped = is_capped
        self._shapes: list[Shape] = []  # of the measured field, in the samples that were read
        known = KnownLengths(measurer, takes_own=asked.key is None and asked.axis == 0)
        self._whole = known.of(dataset)
        everything = np.arange(len(dataset) if self._whole is None else 0)
        self._parts = list(known.parts(dataset, everything, everything)) if len(everything) else []
        places = np.concatenate([everything[:0], *(at for at, _ in self._parts)])
        self.unknown = np.delete(everything, places)

    def best_lengths(self) -> Array:
        """It leaves in `asked.chosen` what it has measured in place of the default."""
        asked = self._asked
        lengths = self.lengths()
        if not (asked.glimpses or self._shapes):
            return lengths
        is_constant = _is_constant(lengths[self.unknown] if self._shapes else lengths)
        ends = {min(self._shapes), max(self._shapes)} if is_constant and self._shapes else ()
        name = asked.glimpses[0].measured if asked.glimpses else ""
        if len(ends) > 1:  # which may have escaped the glimpses
            asked.glimpses += [Glimpse(name, {name: shape}, {}) for shape in ends]
        is_whole = len(self.unknown) == len(lengths)
        chosen = Survey(asked.glimpses, asked).choose(is_constant, self._is_capped, is_whole)
        if chosen is None:
            return lengths
        asked.chosen = chosen
        if is_whole and chosen.names == [name] and lengths.ndim == 1:
            return np.array([size_on(shape, chosen.axis) for shape in self._shapes])
        table = _Scan(self._dataset, asked, chosen, self._workers, False).lengths()
        if len(chosen.names) > 1:  # of which some may never be the longer
            kept = [0, *np.flatnonzero((table > table[:, :1]).any(axis=0)).tolist()]
            names = [chosen.names[at] for at in kept]
            is_default = names == [name] and chosen.axis == asked.axis
            asked.chosen = None if is_default else ChosenFields(names, chosen.axis, asked.key)
            table = table[:, kept]
        return table[:, 0].copy() if table.shape[1] == 1 else table

    def lengths(self) -> Array:
        whole = self._whole
        if whole is not None and self._measurer is self._asked:
            return whole.astype(np.float64 if whole.dtype.kind == "f" else np.int64, copy=False)
        parts: list[tuple[Any, Array]] = self._parts if whole is None else [(..., whole)]
        if len(self.unknown):
            parts = [*parts, (self.unknown, self._read())]
        if self._measurer is not self._asked:  # a part's own lengths stand for all those fields
            parts = [(places, some.reshape(len(some), -1)) for places, some in parts]
        elif len({some.shape[1:] for _, some in parts}) > 1:
            raise ValueError(
                "The parts of this ConcatDataset have different numbers of lengths for a sample. "
                "Pass key, so that all are measured in the same way."
            )
        are_whole = all(some.dtype.kind != "f" for _, some in parts)
        shape = (len(self._dataset), *max(some.shape[1:] for _, some in parts))
        lengths = np.empty(shape, np.int64 if are_whole else np.float64)
        for places, some in parts:
            lengths[places] = some
        return lengths

    def _read(self) -> Array:
        measurer = self._measurer
        indices = self.unknown
        looked_at = set(indices[:: 1 + len(indices) // _LOOKED_AT].tolist())
        measure = partial(_measure, self._dataset, measurer, looked_at, self._caps_all_fields)
        lengths = []
        distinct: dict[Shape, Shape] = {}  # so that equal shapes take memory once
        seen_longer: set[Any] = set()
        with summaries(measure, indices, self._workers, "Measuring") as measured:
            for index, length, shape, glimpse in measured:
                lengths.append(length)
                self._shapes.append(distinct.setdefault(shape, shape))
                if glimpse is not None:
                    longer = glimpse.longer(measurer.axis)
                    if index in looked_at or not longer <= seen_longer:
                        measurer.glimpses.append(glimpse)
                        seen_longer |= longer
        if len({len(length) if isinstance(length, tuple) else 1 for length in lengths}) > 1:
            raise ValueError(
                "key must give the same number of lengths for every sample, but does not."
            )
        return np.array(lengths)


def _measure(
    dataset: Any, measurer: Measurer, looked_at: set[int], looks_at_all: bool, index: int
) -> tuple[int, Length, Shape, Glimpse | None]:
    try:
        sample = dataset[index]
    except Exception as error:
        raise ValueError(
            f"sample {index} cannot be read: {type(error).__name__}: {error}. Run "
            "seqbatch.check_dataset(dataset) to list every such sample."
        ) from error
    if index in looked_at:
        glimpse = measurer.glimpse(sample)
    else:
        glimpse = measurer.outline(sample) if looks_at_all else None
    if glimpse is not None and (length := glimpse.length(measurer.axis)):
        return index, length, glimpse.shapes[glimpse.measured], glimpse
    return index, *measurer.measure(sample, f"sample {index}"), glimpse
