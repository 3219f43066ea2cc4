"""Lengths that a dataset, or its parts, can give without samples being read."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import warn
from seqbatch._base.random_state import seeded
from seqbatch._samples.reading import wraps
from seqbatch._samples.scan.arrow import arrow_lengths
from seqbatch._samples.scan.measure import Measurer

_PROBES = 4


class KnownLengths:
    """Asks each dataset once, however many `Subset`s share it."""

    def __init__(self, measurer: Measurer) -> None:
        self._measurer = measurer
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
        measurer = self._measurer
        is_default = measurer.key is None and measurer.axis == 0
        given = getattr(dataset, "lengths", None) if is_default else None
        if given is None:
            return arrow_lengths(dataset, measurer)
        given = given() if callable(given) else given
        lengths = np.array(given.tolist() if hasattr(given, "detach") else given)
        if lengths.shape[:1] != (len(dataset),) or lengths.dtype.kind not in "iuf":
            raise ValueError(
                f"dataset.lengths must hold a number for each of the {len(dataset):,} samples, but "
                f"has shape {lengths.shape} and dtype {lengths.dtype}. Correct it, or pass key to "
                "measure the samples instead."
            )
        warn_of_changed_items(dataset, measurer)
        return lengths


def _chosen(subset: Any) -> Array:
    given = subset.indices
    indices = np.asarray(given.cpu() if hasattr(given, "cpu") else given, np.int64)
    return np.where(indices < 0, indices + len(subset.dataset), indices)


def _starts(joined: Any) -> Array:
    return np.array([0, *joined.cumulative_sizes[:-1]])


def warn_of_changed_items(dataset: Any, measurer: Measurer) -> None:
    """A subclass inherits `lengths`, also where its `__getitem__` gives longer or shorter items."""
    parent = _overridden_getitem(type(dataset))
    if parent is None:
        return
    for index in np.unique(np.linspace(0, len(dataset) - 1, _PROBES).astype(int)).tolist():
        own = None
        inherited = None
        with suppress(Exception):  # without this check, no sample would have been read
            with seeded(index):
                inherited = measurer(parent(dataset, index), "")
            with seeded(index):
                own = measurer(dataset[index], "")
        if own != inherited:
            warn(
                f"{type(dataset).__name__} overrides __getitem__ but inherits .lengths, which does "
                f"not follow: sample {index} has {own} steps instead of {inherited}. Set its "
                "lengths too, or pass key to measure the samples."
            )
            return


def _overridden_getitem(kind: type) -> Any:
    """The `__getitem__` of the class that defines `lengths`, if a subclass has replaced it."""
    for base in kind.__mro__:
        methods = (value for name, value in vars(base).items() if name != "__getitem__")
        codes = (getattr(method, "__code__", None) for method in methods)
        if "lengths" in vars(base) or any(code and "lengths" in code.co_names for code in codes):
            parent = getattr(base, "__getitem__", None)
            return None if parent is getattr(kind, "__getitem__", None) else parent
    return None
