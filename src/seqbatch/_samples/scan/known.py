"""Lengths that a dataset, or its parts, can give without samples being read."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.random_state import seeded
from seqbatch._samples.reading import wraps
from seqbatch._samples.scan.arrow import arrow_lengths
from seqbatch._samples.scan.measure import Length, Measurer

_log = logging.getLogger("seqbatch")

_PROBES = 16


class KnownLengths:
    """Asks each dataset once, however many `Subset`s share it."""

    def __init__(self, measurer: Measurer, takes_own: bool) -> None:
        """`takes_own` allows a dataset's `.lengths`."""
        self._measurer = measurer
        self._takes_own = takes_own
        self._answers: dict[tuple[Any, int], tuple[Any, Any]] = {}

    def of(self, dataset: Any) -> Array | None:
        """All its lengths, if it has them itself."""
        lengths: Array | None = self._once(self._own, dataset)
        return lengths

    def parts(self, dataset: Any, places: Array, indices: Array) -> Iterator[tuple[Array, Array]]:
        """The `places` whose samples, at `indices`, have known lengths; and those lengths."""
        if (lengths := self.of(dataset)) is not None:
            yield places, lengths[indices]
        elif wraps(dataset, "Subset"):
            yield from self.parts(dataset.dataset, places, self._once(_chosen, dataset)[indices])
        elif wraps(dataset, "ConcatDataset"):
            starts = self._once(_starts, dataset)
            numbers = np.searchsorted(starts, indices, "right") - 1
            order = np.argsort(numbers, kind="stable")
            for some in np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1):
                part = numbers[some[0]]
                yield from self.parts(
                    dataset.datasets[part], places[some], indices[some] - starts[part]
                )

    def _once(self, question: Callable[[Any], Any], dataset: Any) -> Any:
        key = question, id(dataset)
        if key not in self._answers:
            self._answers[key] = question(dataset), dataset
        return self._answers[key][0]

    def _own(self, dataset: Any) -> Array | None:
        given = getattr(dataset, "lengths", None) if self._takes_own else None
        if given is None:
            return arrow_lengths(dataset, self._measurer)
        given = given() if callable(given) else given
        lengths = np.array(given.tolist() if hasattr(given, "detach") else given)
        if lengths.shape[:1] != (len(dataset),) or lengths.dtype.kind not in "iuf":
            raise ValueError(
                f"dataset.lengths must hold a number for each of the {len(dataset):,} samples, but "
                f"has shape {lengths.shape} and dtype {lengths.dtype}. Correct it, or pass key to "
                "measure the samples instead."
            )
        return None if _changes_lengths(dataset, lengths) else lengths


def _chosen(subset: Any) -> Array:
    given = subset.indices
    indices = np.asarray(given.cpu() if hasattr(given, "cpu") else given, np.int64)
    return np.where(indices < 0, indices + len(subset.dataset), indices)


def _starts(joined: Any) -> Array:
    return np.array([0, *joined.cumulative_sizes[:-1]])


def _changes_lengths(dataset: Any, lengths: Array) -> bool:
    """A subclass or a wrapper gets `lengths`, also where it gives longer or shorter samples."""
    original = _original_getitem(dataset)
    if original is None:
        return False
    # A crop shows in the longest samples, and padding in the shortest.
    by_length = np.argsort(lengths.reshape(len(lengths), -1)[:, 0], kind="stable")
    ranks = np.unique(np.linspace(0, len(lengths) - 1, _PROBES).astype(int))
    for index in by_length[ranks].tolist():
        before = _length_of(original, index)
        if before is not None and _length_of(dataset.__getitem__, index) != before:
            _log.info(
                "%s changes the length of sample %d, so the .lengths that it inherits is wrong, "
                "and every sample is measured. To skip that, give it a .lengths of its own.",
                type(dataset).__name__,
                index,
            )
            return True
    return False


def _length_of(read: Callable[[int], Any], index: int) -> Length | None:
    with suppress(Exception), seeded(index):  # without this check, no sample would have been read
        return Measurer(None, 0)(read(index), "")
    return None


def _original_getitem(dataset: Any) -> Any:
    """That of the class or inner dataset that defines `lengths`, if another has replaced it."""
    kind = type(dataset)
    attributes = getattr(dataset, "__dict__", {})
    if (
        hasattr(kind, "__getattr__")
        and not hasattr(kind, "lengths")
        and "lengths" not in attributes
    ):
        inner = next((value for value in attributes.values() if hasattr(value, "lengths")), None)
        return getattr(inner, "__getitem__", None)
    for base in kind.__mro__:
        methods = (value for name, value in vars(base).items() if name != "__getitem__")
        codes = (getattr(method, "__code__", None) for method in methods)
        if "lengths" in vars(base) or any(code and "lengths" in code.co_names for code in codes):
            parent = getattr(base, "__getitem__", None)
            return None if parent in (None, kind.__getitem__) else partial(parent, dataset)
    return None
