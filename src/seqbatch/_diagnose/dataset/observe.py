"""What is kept of each sample: the kind, shape and dtype of its fields."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.info import ValueInfo, describe
from seqbatch._samples.structure import FieldPath, walk

Trait = TypeVar("Trait", bound=Hashable)
_NUMBERS = 8  # as in a small batch


def observe(
    dataset: Any, index: int
) -> tuple[str, str] | list[tuple[FieldPath, ValueInfo, float | None]]:
    """The sample's fields, or the name and text of the exception that it raises."""
    try:
        fields = walk(dataset[index])
        return [(path, describe(kind, value), _lone_float(value)) for path, kind, value in fields]
    except Exception as error:
        return type(error).__name__, str(error)[:300]


def _lone_float(value: Any) -> float | None:
    """A field's one float64, which is compared with other samples' for lost precision."""
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    is_one = isinstance(value, np.ndarray) and value.size == 1 and value.dtype == np.float64
    return float(np.ravel(np.asarray(value))[0]) if is_one or isinstance(value, float) else None


class Field:
    """The indices of the samples that have each kind, shape and dtype of one field."""

    def __init__(
        self, infos: Iterable[tuple[ValueInfo, Any]] = (), numbers: Iterable[float] = ()
    ) -> None:
        self.infos: dict[ValueInfo, Any] = dict(infos)
        self.numbers = [*numbers]  # of the first samples, where each is one float64

    def add(self, info: ValueInfo, index: int, number: float | None) -> None:
        if number is not None and len(self.numbers) < _NUMBERS:
            self.numbers.append(number)
        if info not in self.infos:
            self.infos[info] = array("i")
        self.infos[info].append(index)

    def where(self, test: Callable[[ValueInfo], object]) -> "Field":
        return Field((pair for pair in self.infos.items() if test(pair[0])), self.numbers)

    def having(self, trait: str, value: Any) -> "Field":
        return self.where(lambda info: getattr(info, trait) == value)

    def with_infos(self, change: Callable[[ValueInfo], ValueInfo]) -> "Field":
        changed: dict[ValueInfo, list[int]] = defaultdict(list)
        for info, indices in self.infos.items():
            changed[change(info)].extend(indices)
        return Field(changed.items(), self.numbers)

    def __len__(self) -> int:
        return sum(map(len, self.infos.values()))

    def within(self, allowed: Array) -> "Field":
        """The part among the samples of a mask."""
        parts = ((info, np.asarray(found)[allowed[found]]) for info, found in self.infos.items())
        return Field(((info, found) for info, found in parts if len(found)), self.numbers)

    def tally(self, trait: Callable[[ValueInfo], Trait]) -> dict[Trait, int]:
        """How many samples have each value of a trait, commonest first."""
        counts: dict[Trait, int] = defaultdict(int)
        for info, indices in self.infos.items():
            counts[trait(info)] += len(indices)
        return dict(sorted(counts.items(), key=lambda item: -item[1]))

    def usual(self, trait: Callable[[ValueInfo], Trait]) -> Trait:
        return next(iter(self.tally(trait)))

    def indices(self) -> Array:
        return np.sort(np.concatenate([np.zeros(0, np.int64), *self.infos.values()]))


Finding = tuple[Field, str]  # some samples, and what is said of them
