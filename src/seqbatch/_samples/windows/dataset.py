"""`Windows`: a dataset of the windows of another dataset's samples."""

import operator
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.messages import ignoring, progress
from seqbatch._base.pickling import Pickled, Values
from seqbatch._base.random_state import seeded
from seqbatch._samples.arrow import as_rows
from seqbatch._samples.reading import unwrapped
from seqbatch._samples.scan.glimpse import Glimpse
from seqbatch._samples.scan.measure import ChosenFields, Key, Measurer
from seqbatch._samples.scan.scan import find_lengths
from seqbatch._samples.windows.cutter import Cutter, main_field
from seqbatch._samples.windows.joining import Grid, join


class _Held(NamedTuple):
    """The sample that was read last."""

    process: int
    source: int
    cutter: Cutter
    given: set[int]  # the windows that have been cut from it


class Windows(Pickled, Dataset[Any]):
    """A dataset whose samples are windows of at most `size` steps, cut from longer samples.

    A window starts every `size - overlap` steps, until one reaches the sample's end, so a short
    sample is one window. Every array or list that is as long as the measured field is cut with it,
    and each window has the other fields whole.

    Args:
        dataset: the long samples. Each must have the same length whenever it is read.
        size: the most steps in a window.
        overlap: the steps that a window shares with the next one.
        key: the field to measure and cut, as in `scan_lengths`.
        axis: the length axis of that field.

    Attributes:
        lengths: each window's number of steps, for a sampler.
        sources: for each window, the index of its sample.

    Examples:
        >>> windows = Windows([[1, 2, 3, 4, 5], [6]], 3, overlap=1)
        >>> list(windows), windows.sources.tolist()
        ([[1, 2, 3], [3, 4, 5], [6]], [0, 0, 1])
        >>> windows.join([[10, 20, 30], [30, 40, 50], [60]])
        [[10, 20, 30, 40, 50], [60]]
    """

    _ENCODED = ("_dataset", "_measurer", "_totals", "_grid", "_held", "lengths", "sources")

    def __init__(
        self, dataset: Any, size: int, *, overlap: int = 0, key: Key = None, axis: int = 0
    ) -> None:
        size = require_int("size", size)
        overlap = require_int("overlap", overlap, least=0)
        if overlap >= size:
            raise ValueError(
                f"overlap={overlap} must be less than size={size}, as a window starts every "
                "size - overlap steps. Lower overlap, or raise size."
            )
        dataset = as_rows(dataset)
        measurer = Measurer(key, axis)
        with ignoring():  # samples of one length are as good as any
            totals = find_lengths(dataset, measurer, None, None, 0, is_capped=True)
        totals = totals[:, 0] if measurer.chosen and totals.ndim > 1 else totals
        if totals.ndim > 1 or (totals % 1).any():
            raise ValueError(
                f"Windows needs one number of steps for each sample, but the lengths begin with "
                f"{totals[:3].tolist()}. Let key name the one array or list of its steps."
            )
        self._lay_out(dataset, measurer, totals.astype(np.int64), size, overlap)
        long = np.flatnonzero(totals > size).tolist()
        for source in progress("Preparing windows", len(long), iterable=long, unit=" samples"):
            self._unread(source)  # what that has to find out, no worker then finds out again

    def _lay_out(
        self, dataset: Any, measurer: Measurer, totals: Array, size: int, overlap: int
    ) -> None:
        hop = size - overlap
        counts = 1 + np.maximum(-((size - totals) // hop), 0)
        bounds = np.concatenate([[0], counts.cumsum()])
        self.sources: Array = np.repeat(np.arange(len(totals)), counts)
        self.lengths: Array = np.full(bounds[-1], size, np.int64)
        self.lengths[bounds[1:] - 1] = totals - (counts - 1) * hop
        self._dataset = dataset
        self._measurer = measurer
        self._totals = totals
        self._grid = Grid(size, hop, self.lengths, bounds)
        self._held: _Held | None = None

    def _encode(self) -> Values:
        measurer = self._measurer
        return {
            "dataset": self._dataset,
            "totals": self._totals,
            "size": self._grid.size,
            "overlap": self._grid.size - self._grid.hop,
            "key": measurer.key,
            "axis": measurer.axis,
            "chosen": measurer.chosen and (measurer.chosen.names, measurer.chosen.axis),
            "shapes": [(one.measured, one.shapes) for one in measurer.glimpses],
        }

    def _decode(self, values: Values) -> None:
        measurer = Measurer(values["key"], values["axis"])
        measurer.glimpses = [Glimpse(name, shapes, {}) for name, shapes in values["shapes"]]
        if values["chosen"]:
            names, axis = values["chosen"]
            measurer.chosen = ChosenFields(names, axis, measurer.key)
        size = values["size"]
        self._lay_out(values["dataset"], measurer, values["totals"], size, values["overlap"])

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> Any:
        source = int(self.sources[operator.index(index)])
        if self._totals[source] <= self._grid.size:
            return self._checked(self._dataset[source], source)
        number = int(index % len(self) - self._grid.bounds[source])
        held = self._held
        # A window that is asked for again belongs to a new epoch, with new random augmentation.
        if not held or held[:2] != (os.getpid(), source) or number in held.given:
            held = self._held = _Held(os.getpid(), source, self._cutter(source), set())
        held.given.add(number)
        start = number * self._grid.hop
        return held.cutter.cut(slice(start, start + int(self.lengths[index])))

    def _cutter(self, source: int) -> Cutter:
        measurer = self._measurer
        sample = self._checked(self._read(source), source)
        outline = None if measurer.glimpses else measurer.outline(sample)
        if outline and len(outline.shapes) > 1:
            # No sample was measured. Two of different lengths show which fields have a fixed size.
            with seeded(0):
                shortest = np.unique(self._totals, return_index=True)[1][:2].tolist()
                found = (sample if at == source else self._read(at) for at in shortest)
                measurer.glimpses = [*filter(None, map(measurer.outline, found))]
        return Cutter(sample, int(self._totals[source]), measurer, f"sample {source}", "Windows")

    def _read(self, source: int) -> Any:
        unread = self._unread(source)
        return self._dataset[source] if unread is None else unread

    def _unread(self, source: int) -> Any:
        """The sample with `Unread` fields, if its dataset can read a part of it. Otherwise None."""
        dataset, index = unwrapped(self._dataset, source)
        is_first_field = self._measurer.key in (None, 0) and not self._measurer.chosen
        if is_first_field and hasattr(type(dataset), "_unread_sample"):
            return dataset._unread_sample(index, self._measurer.axis)
        return None

    def _checked(self, sample: Any, source: int) -> Any:
        length = main_field(self._measurer)(sample, f"sample {source}")
        if length != self._totals[source]:
            raise ValueError(
                f"sample {source} has {length} steps, but its windows were laid out for "
                f"{self._totals[source]}. If the dataset crops or stretches at random, do that to "
                "the windows instead, in collate_fn. If its .lengths are not the steps of its "
                "first field on axis 0, pass key and axis to Windows."
            )
        return sample

    def join(
        self, results: Iterable[Any], *, axis: int = 0, stride: float | None = None
    ) -> list[Any]:
        """From one result for each window, make one result for each sample.

        Each step comes from the window in which it is farthest from an edge. So a model that looks
        at most `overlap / 2` steps to either side gives exactly its result on the whole sample.

        Args:
            results: in the order of the windows and without padding, as `map_batches` gives them.
                Each is a tensor, an array, a list, or a structure of them.
            axis: the length axis of one result.
            stride: the input steps for each step of a result, such as 2 after a strided
                convolution, or 0.5 after a transposed one. By default it is found from the results.
        """
        return join(self._grid, results, axis, stride)
