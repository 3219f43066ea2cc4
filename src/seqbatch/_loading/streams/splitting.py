"""Cut a sample that is over the cap into pieces that fit."""

from bisect import bisect_right
from typing import Any

from seqbatch._loading.streams.oversize import Oversize
from seqbatch._samples import structure
from seqbatch._samples.scan.measure import Length, Measurer
from seqbatch._samples.values import has_parts, shape_of


class Splitter:
    def __init__(self, oversize: Oversize, measurer: Measurer) -> None:
        self._oversize = oversize
        self._measurer = measurer
        self._piece_length = 0  # the greatest that fits, once a sample has been over it

    def last_piece(self, length: Length, place: int) -> int:
        """The length that is left of a sample, after its pieces of the greatest length."""
        if not isinstance(length, int):
            raise _cannot_split(place, f"its length is {length}, not a number of steps")
        if not self._piece_length:
            sizes = range(1, length)
            self._piece_length = bisect_right(
                sizes, False, key=lambda n: bool(self._oversize.excess(n))
            )
        if not self._piece_length:
            raise _cannot_split(place, "even one step is over max_tokens")
        return (length - 1) % self._piece_length + 1

    def pieces(self, sample: Any, length: int, place: int) -> list[Any]:
        measurer = self._measurer
        where = f"a piece of sample {place} of the stream"
        measured = measurer.fields(sample, where)[0]
        pieces = []
        for start in range(0, length, self._piece_length):
            steps = slice(start, min(start + self._piece_length, length))
            pieces.append(_Cut(steps, length, measurer.axis, measured).of(sample, top=True))
            if measurer(pieces[-1], where) != steps.stop - steps.start:
                raise _cannot_split(place, "its length is not that of a field that can be cut")
        return pieces


class _Cut:
    """Takes some steps of every field that has `length` of them, and keeps the other fields."""

    def __init__(self, steps: slice, length: int, axis: int, measured: Any) -> None:
        self._steps = steps
        self._length = length
        self._axis = axis
        self._measured = measured

    def of(self, value: Any, top: bool = False) -> Any:
        kind = structure.kind_of(value, top)
        if structure.holds_lists(value) and any(item is self._measured for item in value):
            kind = structure.Kind.TUPLE
        if kind in structure.CONTAINERS and value is not self._measured:
            fields = structure.children(value, kind).items()
            return structure.rebuild(value, kind, {name: self.of(part) for name, part in fields})
        # A name or an id may be as long by chance.
        is_measured_text = isinstance(value, str | bytes) and (top or value is self._measured)
        if not (has_parts(value) or is_measured_text):
            return value
        shape = shape_of(value) or ()
        axis = self._axis % len(shape) if -len(shape) <= self._axis < len(shape) else len(shape) - 1
        return self._along(value, axis) if shape[axis] == self._length else value

    def _along(self, value: Any, axis: int) -> Any:
        if not axis:
            return value[self._steps]
        if isinstance(value, list | tuple):
            return [self._along(part, axis - 1) for part in value]
        return value[(*[slice(None)] * axis, self._steps)]


def _cannot_split(place: int, cause: str) -> ValueError:
    return ValueError(
        f'oversize="split" cannot split sample {place} of the stream, as {cause}. Let key name '
        "the array or list of its steps, and check max_tokens."
    )
