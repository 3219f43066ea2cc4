"""Warn where the lengths that were found are probably not the ones that decide a batch's size."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from seqbatch._base.messages import warn
from seqbatch._samples.scan.glimpse import Glimpse, spell
from seqbatch._samples.scan.measure import Measurer
from seqbatch._samples.values import Shape

_FAR_LARGER = 10  # times the measured field's values
_ENOUGH = 8  # samples, with fewer of which one length may be chance


def warn_of_constant_axis(shapes: set[Shape], axis: int) -> None:
    """`shapes` are those of the measured field."""
    shapes = shapes - {(0,)}
    varying = _varying_axes(shapes)
    if varying and axis % len(example := min(shapes)) not in varying:
        warn(
            f"Every sample has size {example[axis]} on axis {axis}, while axis {varying[0]} varies "
            f"(as in {example} and {max(shapes)}). If that is the length, pass axis={varying[0]}."
        )


def warn_of_poor_lengths(
    glimpses: Sequence[Glimpse], measurer: Measurer, is_constant: bool, is_capped: bool
) -> None:
    """`is_constant` is about all the lengths, and `is_capped` says that `max_tokens` uses them."""
    if not glimpses:
        return
    fields = _Fields(glimpses, measurer.axis)
    if is_constant:
        advice = fields.on_constant(is_chosen=measurer.key is not None)
    else:
        advice = None if measurer.key is not None else fields.on_small_part()
    if advice is None and is_capped and measurer.key is None:
        advice = fields.on_longer()
    if advice is not None:
        warn(advice + measurer.how_to_pass_key)


def _varying_axes(shapes: set[Shape]) -> list[int]:
    if len({len(shape) for shape in shapes}) != 1:
        return []
    return [at for at, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]


class _Fields:
    """Each method gives a warning's text, or None."""

    def __init__(self, glimpses: Sequence[Glimpse], axis: int) -> None:
        self._glimpses = glimpses
        self._axis = axis
        self._measured = glimpses[0].measured
        self._label = f"field {self._measured!r}" if self._measured != "" else "the whole sample"
        shapes: dict[Any, set[Shape]] = defaultdict(set)
        self._values: dict[Any, int] = defaultdict(int)  # in all the glimpses
        for glimpse in glimpses:
            for name, shape in glimpse.shapes.items():
                shapes[name].add(shape)
                self._values[name] += math.prod(shape)
        axes = {name: _varying_axes(found - {(0,)} or found) for name, found in shapes.items()}
        # The first axis that varies, of each field that has several shapes.
        self._varying = {name: [*axes[name], 0][0] for name in shapes if len(shapes[name]) > 1}

    def on_constant(self, is_chosen: bool) -> str | None:
        if self._measured in self._varying:
            return None  # on another axis, which has a warning of its own
        has_enough = len(self._glimpses) >= _ENOUGH
        said = (
            f"The lengths are those of {self._label}, which has one shape in every sample, so "
            "nothing is bucketed."
        )
        if self._varying and (has_enough or not is_chosen):
            name = max(self._varying, key=self._values.__getitem__)
            return f"{said} Field {name!r} varies: pass {self._key_for(name)}."
        if (key := self._key_to_real_lengths()) is not None:
            return f"{said} If they are padded already, leave the padding out, or pass key={key}."
        return None

    def on_small_part(self) -> str | None:
        for name in sorted(self._varying, key=self._values.__getitem__, reverse=True):
            ratio = self._values[name] / max(self._values[self._measured], 1)
            if ratio >= _FAR_LARGER and not self._is_as_long(name):
                return (
                    f"The lengths are those of {self._label}, but field {name!r} has {ratio:,.0f} "
                    f"times as many values, and its padding costs more. To bucket by that, pass "
                    f"{self._key_for(name)}; to keep it so, key={spell(self._measured)}."
                )
        return None

    def on_longer(self) -> str | None:
        for glimpse in self._glimpses:
            for name, shape in glimpse.shapes.items():
                if not -len(shape) <= self._axis < len(shape):
                    continue
                is_length = self._varying.get(name) == self._axis % len(shape)
                if is_length and shape[self._axis] > glimpse.length:
                    own = spell(self._measured)
                    return (
                        f"max_tokens caps {self._label} alone, but field {name!r} can be longer "
                        f"({shape[self._axis]:,} against {glimpse.length:,}). To cap both, pass "
                        f"key=({own}, {spell(name)}); to keep it so, key={own}."
                    )
        return None

    def _key_for(self, name: Any) -> str:
        axis = self._varying[name]
        return f"key={spell(name)}" + ("" if axis == self._axis else f", axis={axis}")

    def _is_as_long(self, name: Any) -> bool:
        """Whether this field is as long as the measured one, so that either may be measured."""
        axis = self._varying[name]
        return all(
            one.shapes.get(name, ())[axis : axis + 1] == (one.length,) for one in self._glimpses
        )

    def _key_to_real_lengths(self) -> str | None:
        """A `key` that gives varying lengths within the padded width, in half of the samples."""
        room = max(max(shape) for one in self._glimpses for shape in one.shapes.values())
        found = defaultdict(list)
        for glimpse in self._glimpses:
            for key, length in glimpse.real_lengths.items():
                found[key].append(length)
        for key, lengths in found.items():
            if 2 * len(lengths) >= len(self._glimpses) and 0 < min(lengths) < max(lengths) <= room:
                return key
        return None
