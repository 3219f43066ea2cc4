"""The result of `find_budget`."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass

from seqbatch._arrays import Array
from seqbatch._bench.table import PAGE_WIDTH
from seqbatch._pickling.base import Pickled, public_in


@public_in("seqbatch.bench")
@dataclass(frozen=True, repr=False, eq=False)
class Budget(Pickled):
    """Give `lengths`, `max_tokens` and `cost` to a `BucketSampler`. It prints as that line."""

    lengths: Array
    max_tokens: float | tuple[float, ...]  # for pairs, one for each column
    cost: Callable[[Array], Array] | None  # in tokens; None for pairs
    peak_memory: int  # bytes, of the heaviest batch that was run at this budget
    notes: list[str]
    _cost_as_text: str

    def __repr__(self) -> str:
        cost = "" if self.cost is None else f", cost={self._cost_as_text}"
        return "\n".join(
            [
                *(textwrap.fill(f"Note: {note}", PAGE_WIDTH) for note in self.notes),
                f"The heaviest step takes {self.peak_memory / 2**20:,.1f} MiB, with:",
                f"    BucketSampler(budget.lengths, max_tokens={self.max_tokens}{cost})",
            ]
        )
