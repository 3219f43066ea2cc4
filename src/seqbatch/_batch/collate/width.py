"""What keeps a batch's padded fields aligned: one width, and one place for random crops."""

import reprlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch

from seqbatch._base.arguments import Array, require_int
from seqbatch._base.messages import first_few

Shapes = list[tuple[int, int]]


def read_shapes(shapes: Any, multiple_of: Any) -> Shapes | None:
    if shapes is None:
        return None
    try:
        pairs = [(count, width) for count, width in shapes]
    except (TypeError, ValueError):
        pairs = []
    if not pairs:
        raise TypeError(
            f"shapes must list (count, width) pairs, but is {reprlib.repr(shapes)}. Give the "
            "number of shapes to the sampler, and pass shapes=sampler.shapes here."
        )
    if multiple_of is not None:
        raise ValueError(
            "shapes and multiple_of both set the width. Leave out multiple_of, or give it to the "
            "rule of a field that is to have a width of its own."
        )
    return [
        (require_int("a shape's count", count), require_int("a shape's width", width, least=0))
        for count, width in pairs
    ]


class SharedWidth:
    """The narrowest width that is listed for this count of samples, and holds each field so far."""

    def __init__(self, shapes: Shapes, count: int) -> None:
        self._count = count
        self._listed = sorted(width for listed, width in shapes if listed == count)
        self._listed = self._listed or [max(width for _, width in shapes)]
        self.value = self._listed[0]
        self.uses = 0

    def fit(self, longest: int) -> int:
        if longest > self._listed[-1]:
            raise ValueError(
                f"a sample has length {longest:,}, but shapes allows a batch of {self._count:,} "
                f"only the widths {first_few(self._listed[::-1])}. Give the sampler the lengths of "
                "the longest field, with any added tokens, or give this field a width of its own "
                "with Pad(truncate=n, multiple_of=n)."
            )
        self.value = next(width for width in self._listed if width >= max(longest, self.value))
        self.uses += 1
        return self.value


class _Cut(NamedTuple):
    lengths: Array
    size: int
    is_random: bool


class Crops:
    """Where one batch's random crops begin. A field's place may move when a later one is noted."""

    def __init__(self) -> None:
        self._draws: dict[int, Array] = {}  # from 0 to 1 for each sample, by the length axis
        self._cuts: dict[int, dict[str, _Cut]] = defaultdict(dict)  # likewise, and by the field
        self._given: dict[tuple[int, str], list[int]] = {}
        self._are_alike = True  # in their lengths and sizes, so that no crop depends on another

    def note(self, name: str, axis_number: int, lengths: Array, size: int, is_random: bool) -> None:
        """Every field that is truncated is noted, so that none loses its alignment in silence."""
        cuts = self._cuts[axis_number]
        cuts[name] = own = _Cut(lengths.copy(), size, is_random)
        for other_name, other in cuts.items():
            if other is not own and is_random and other.is_random:
                self._are_alike &= other.size == size and np.array_equal(other.lengths, lengths)
            if other.is_random != is_random and _are_aligned(own, other):
                raise ValueError(
                    f"it has the same steps as {other_name}, but only one of them is cut at a "
                    'random place, so they would no longer line up. Give both keep="random".'
                )

    def starts(self, name: str, axis_number: int) -> list[int]:
        if axis_number not in self._draws:
            count = len(self._cuts[axis_number][name].lengths)
            self._draws[axis_number] = torch.rand(count, dtype=torch.float64, device="cpu").numpy()
        self._given[axis_number, name] = self._starts(name, axis_number)
        return self._given[axis_number, name]

    def moved(self) -> set[str]:
        """The fields that must be cut again."""
        given = () if self._are_alike else self._given.items()
        return {name for (axis, name), starts in given if starts != self._starts(name, axis)}

    def _starts(self, name: str, axis_number: int) -> list[int]:
        """Each field begins at the same share of the room that it has.

        Fields of which one's length is a multiple of the other's begin at the very same time. That
        is a whole step of the coarsest, and leaves room for the crops of all.
        """
        own = self._cuts[axis_number][name]
        rate: Any = 1
        room = own.lengths - own.size
        if not self._are_alike:
            cuts = [cut for cut in self._cuts[axis_number].values() if cut.is_random]
            coarsest = _coarsest(own, cuts)
            rate = np.maximum(own.lengths // coarsest, 1)
            for cut in cuts:
                shared = (cut.lengths - cut.size) // np.maximum(cut.lengths // coarsest, 1)
                room = np.where(_coarsest(cut, cuts) == coarsest, np.minimum(room, shared), room)
        steps = (self._draws[axis_number] * (np.maximum(room, 0) + 1)).astype(np.int64)
        starts: list[int] = (rate * steps).tolist()
        return starts


def _coarsest(own: _Cut, cuts: list[_Cut]) -> Array:
    """For each sample, the shortest length that is cut and divides this one."""
    coarsest = np.maximum(own.lengths, 1)
    for cut in cuts:
        divides = (cut.lengths > cut.size) & (own.lengths % np.maximum(cut.lengths, 1) == 0)
        coarsest = np.where(divides, np.minimum(coarsest, cut.lengths), coarsest)
    return coarsest


def _are_aligned(one: _Cut, other: _Cut) -> bool:
    """Whether the random one cuts a sample, and all have equal lengths, or those of two rates."""
    random = one if one.is_random else other
    are_equal = (one.lengths == other.lengths).all()
    are_in_ratio = (one.lengths * other.size == other.lengths * one.size).all()
    return bool((are_equal or are_in_ratio) and (random.lengths > random.size).any())
