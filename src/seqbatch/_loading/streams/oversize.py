"""Notice a sample of a stream that is over the cap."""

from functools import lru_cache

from seqbatch._plan.caps import apply_oversize, column_budgets
from seqbatch._plan.cost import users_costs
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planning import CostFunction
from seqbatch._samples.scan.measure import Length


class Oversize:
    def __init__(self, options: PlanOptions, cost: CostFunction = None) -> None:
        self._options = options
        self._cost = cost
        self._has_warned = False
        self.excess = lru_cache(2**14)(self._excess)

    def is_over(self, length: Length, place: int) -> bool:
        """It refuses such a sample, or warns of the first, as `oversize` says."""
        excess = self.excess(length)
        if excess and not self._has_warned:
            apply_oversize(f"sample {place} of the stream has {excess}", self._options)
            self._has_warned = True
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
