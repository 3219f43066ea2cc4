"""One field of a whole dataset, and what has been found about the fields."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._batch.collate.errors import Trait
from seqbatch._diagnose.dataset.observe import ValueInfo
from seqbatch._diagnose.dataset.report import Problem
from seqbatch._samples.structure import FieldPath, field_name

_NUMBERS = 8  # as in a small batch


@dataclass
class Field:
    """The indices of the samples that have each kind, shape and dtype of one field."""

    path: FieldPath
    infos: dict[ValueInfo, Any] = field(default_factory=dict)
    numbers: list[float] = field(default_factory=list)  # of the first samples that are one float64

    @property
    def name(self) -> Any:
        return field_name(self.path) if self.path else None

    def __len__(self) -> int:
        return sum(map(len, self.infos.values()))

    def add(self, info: ValueInfo, index: int, number: float | None) -> None:
        if number is not None and len(self.numbers) < _NUMBERS:
            self.numbers.append(number)
        if info not in self.infos:
            self.infos[info] = array("i")
        self.infos[info].append(index)

    def where(self, test: Callable[[ValueInfo], object]) -> "Field":
        return replace(self, infos={info: at for info, at in self.infos.items() if test(info)})

    def having(self, trait: str, value: Any) -> "Field":
        return self.where(lambda info: getattr(info, trait) == value)

    def within(self, allowed: Array) -> "Field":
        """The part among the samples of a mask."""
        parts = ((info, np.asarray(at)[allowed[at]]) for info, at in self.infos.items())
        return replace(self, infos={info: at for info, at in parts if len(at)})

    def with_infos(self, change: Callable[[ValueInfo], ValueInfo]) -> "Field":
        changed: dict[ValueInfo, list[int]] = defaultdict(list)
        for info, indices in self.infos.items():
            changed[change(info)].extend(indices)
        return replace(self, infos=changed)

    def tally(self, trait: Callable[[ValueInfo], Trait]) -> dict[Trait, int]:
        """How many samples have each value of a trait, commonest first."""
        counts: Counter[Trait] = Counter()
        for info, indices in self.infos.items():
            counts[trait(info)] += len(indices)
        return dict(counts.most_common())

    def usual(self, trait: Callable[[ValueInfo], Trait]) -> Trait:
        return next(iter(self.tally(trait)))

    def indices(self) -> Array:
        return np.sort(np.concatenate([np.zeros(0, np.int64), *self.infos.values()]))


class Findings(list[Problem]):
    def add(self, samples: Field, message: str) -> None:
        """Say something of those samples, if there are any."""
        if samples:
            self.append(Problem(samples.name, samples.indices().tolist(), message))
