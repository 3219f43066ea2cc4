"""Whether the lengths that were found decide a batch's size, and which ones would."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from seqbatch._base.messages import warn
from seqbatch._samples.scan.glimpse import Glimpse, spell
from seqbatch._samples.scan.measure import ChosenFields, Measurer
from seqbatch._samples.values import Shape

_log = logging.getLogger("seqbatch")

_FAR_LARGER = 10  # times the measured field's values
_ENOUGH = 8  # samples, with fewer of which one length may be chance


class Survey:
    """What the glimpses of some samples show of their fields."""

    def __init__(self, glimpses: Sequence[Glimpse], measurer: Measurer) -> None:
        self._glimpses = glimpses
        self._measurer = measurer
        self._measured = glimpses[0].measured if glimpses else ""
        shapes: dict[Any, set[Shape]] = defaultdict(set)
        self._values: dict[Any, int] = defaultdict(int)  # in all the glimpses
        for glimpse in glimpses:
            for name, shape in glimpse.shapes.items():
                shapes[name].add(shape)
                self._values[name] += math.prod(shape)
        # The axes that vary, of each field that has any, the largest field first.
        by_size = sorted(shapes, key=self._values.__getitem__, reverse=True)
        self._varying = {name: axes for name in by_size if (axes := _varying_axes(shapes[name]))}

    def choose(self, is_constant: bool, is_capped: bool, is_whole: bool) -> ChosenFields | None:
        """What to measure instead, of what the user has left open. None if nothing is better.

        `is_constant` is about all the lengths, and `is_capped` says that `max_tokens` uses them.
        `is_whole` says that any field that is ever the longer one is so in some glimpse.
        """
        measurer = self._measurer
        default = self._measured, measurer.axis
        name, axis = self._main_field(is_constant, is_capped) or default
        names = [name]
        if measurer.key is None and is_capped:
            is_whole = is_whole and (name, axis) == default
            for other, axes in self._varying.items():
                gaps = [one.size(other, axis) - one.size(name, axis) for one in self._glimpses]
                if axis in axes and (max(gaps) > 0 or (any(gaps) and not is_whole)):
                    names.append(other)
        if names == [self._measured] and axis == measurer.axis:
            return None
        return ChosenFields(names, axis, measurer.key)

    def _main_field(self, is_constant: bool, is_capped: bool) -> tuple[Any, int] | None:
        """The field and axis whose padding costs most."""
        given = self._measurer.axis
        # From the end, the axis is more likely to suit all the fields of a pair.
        is_pair = len(self._measurer.paths) > 1
        axes = {name: given or found[-1 if is_pair else 0] for name, found in self._varying.items()}
        axes = {name: axis for name, axis in axes.items() if axis in self._varying[name]}
        own = self._measured, axes.get(self._measured, given) if is_constant else given
        if self._measurer.key is not None:
            return own
        for other in axes.items():
            gaps = [one.size(*other) - one.size(*own) for one in self._glimpses]
            if is_constant and self._measured not in axes:
                is_better = max(gaps) > 0 or not is_capped  # or else the cap holds as it is
            else:
                is_larger = self._values[other[0]] >= _FAR_LARGER * self._values[self._measured]
                is_better = is_larger and any(gaps)
            if is_better:
                return other
        return own

    def warn_of_one_length(self) -> None:
        """For lengths that are all the same, even so."""
        measurer = self._measurer
        label = f"field {self._measured!r}" if self._measured != "" else "the measured value"
        said = f"The lengths are those of {label}, and are all the same, so nothing is bucketed."
        if self._measured in self._varying:
            axis = self._varying[self._measured][0]
            advice = f"Its axis {axis} varies. If that is the length, pass axis={axis}."
        elif self._varying and (len(self._glimpses) >= _ENOUGH or measurer.key is None):
            name, (axis, *_) = next(iter(self._varying.items()))
            advice = f"Field {name!r} varies: pass {as_arguments([name], axis, measurer)}."
        elif (key := self._key_to_real_lengths()) is not None:
            advice = f"If they are padded already, leave the padding out, or pass key={key}."
        else:
            return
        warn(f"{said} {advice}{measurer.how_to_pass_key}")

    def _key_to_real_lengths(self) -> str | None:
        """A `key` that gives varying lengths within the padded width, in half of the samples."""
        sizes = (size for one in self._glimpses for shape in one.shapes.values() for size in shape)
        room = max(sizes, default=0)
        found = defaultdict(list)
        for glimpse in self._glimpses:
            for key, length in glimpse.real_lengths.items():
                found[key].append(length)
        for key, lengths in found.items():
            if 2 * len(lengths) >= len(self._glimpses) and 0 < min(lengths) < max(lengths) <= room:
                return key
        return None


def log_choice(chosen: ChosenFields, measurer: Measurer) -> None:
    _log.info(
        "The lengths are measured with %s, as that decides the size of a batch. To measure "
        "something else, pass key.",
        as_arguments(chosen.names, chosen.axis, measurer),
    )


def as_arguments(names: list[Any], axis: int, measurer: Measurer) -> str:
    """How the user would ask for those fields."""
    key = spell(names[0]) if len(names) == 1 else f"({', '.join(map(spell, names))})"
    arguments = [] if names == [""] else [f"key={key}"]
    return ", ".join(arguments + ([] if axis == measurer.axis else [f"axis={axis}"]))


def _varying_axes(shapes: set[Shape]) -> list[int]:
    """Counted from the start, and then again from the end. `[]` fits any rank."""
    shapes = shapes - {(0,)} if any(len(shape) > 1 for shape in shapes) else shapes
    rank, *other_ranks = {len(shape) for shape in shapes}
    if other_ranks:
        return [0]
    axes = [at for at, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1]
    return axes + [at - rank for at in axes]
