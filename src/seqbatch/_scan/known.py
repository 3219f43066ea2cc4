"""Lengths that a dataset, or its parts, can give without samples being read."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from seqbatch._arrays import Array
from seqbatch._samples.reading import wraps
from seqbatch._scan.arrow import arrow_lengths
from seqbatch._scan.inherited import warn_of_changed_items
from seqbatch._scan.measure import Measurer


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
