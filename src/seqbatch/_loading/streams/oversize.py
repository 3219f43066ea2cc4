"""Notice a sample of a stream that is over the cap, and cut it into pieces that fit."""

from bisect import bisect_right
from functools import lru_cache
from typing import Any

from seqbatch._plan.cost import apply_oversize, column_budgets, users_costs
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planning import CostFunction
from seqbatch._samples.scan.measure import Length, Measurer
from seqbatch._samples.windows.cutter import Cutter


class Oversize:
    def __init__(self, options: PlanOptions, cost: CostFunction = None) -> None:
        self._options = options
        self._cost = cost
        self._has_logged = False
        self._piece_length = 0  # the greatest that fits, once a sample has been over it
        self.excess = lru_cache(2**14)(self._excess)

    def is_over(self, length: Length, place: int) -> bool:
        """It refuses such a sample, or logs the first, as `oversize` says."""
        excess = self.excess(length)
        if excess and not self._has_logged:
            apply_oversize(f"sample {place} of the stream has {excess}", self._options)
            self._has_logged = True
        return bool(excess)

    def _excess(self, length: Length) -> str:
        """How the sample is over the cap, in words, or "" if it fits."""
        columns = length if isinstance(length, tuple) else (length,)
        noun = "length"
        if self._cost is not None:
            columns = tuple(users_costs(self._cost, as_lengths([columns]), self._options)[0])
            noun = "cost"
        for column, budget in column_budgets(self._options, len(columns)):
            if columns[column] > budget:
                return f"{noun} {columns[column]}, over max_tokens={budget}"
        return ""

    def last_piece(self, length: Length, place: int) -> int:
        """The length that is left of a sample, after its pieces of the greatest length."""
        if not isinstance(length, int):
            raise _cannot_split(place, f"its length is {length}, not a number of steps")
        if not self._piece_length:
            sizes = range(1, length)
            self._piece_length = bisect_right(sizes, False, key=lambda n: bool(self.excess(n)))
        if not self._piece_length:
            raise _cannot_split(place, "even one step is over max_tokens")
        return (length - 1) % self._piece_length + 1

    def pieces(self, sample: Any, length: int, place: int, measurer: Measurer) -> list[Any]:
        where = f"sample {place} of the stream"
        cutter = Cutter(sample, length, measurer, where, 'oversize="split"')
        starts = range(0, length, self._piece_length)
        return [cutter.cut(slice(at, min(at + self._piece_length, length))) for at in starts]


def _cannot_split(place: int, cause: str) -> ValueError:
    return ValueError(
        f'oversize="split" cannot split sample {place} of the stream, as {cause}. Let key name '
        "the array or list of its steps, and check max_tokens."
    )
