"""Find the largest budget whose extreme batches fit, by running a few of them."""

import math
from collections.abc import Callable

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._diagnose.budget.costs import Costs, Trial, fit_costs
from seqbatch._diagnose.budget.extremes import Samples

_AIM = 0.965  # of the memory, which leaves room for the batches that are not run
_GOOD = (0.945, 0.985)  # the share of the memory that the heaviest batch should take
_LEVEL = 0.8  # the least that the lightest extreme batch should take, over the heaviest
_FITS = 3
_AFTER_FAILURE = 0.7  # the factor on the budget after a batch runs out of memory
_BISECTIONS = 16


class Search:
    """A budget is the most that count × cost may be."""

    def __init__(self, samples: Samples, peak_of: Callable[[Array], float], memory: float) -> None:
        """`peak_of` runs the samples with those indices."""
        self._samples = samples
        self._peak_of = peak_of
        self._memory = memory
        self._trials: dict[bytes, Trial] = {}

    def require_room_for_each_sample(self) -> None:
        together = self._samples.longest_in_each_column()
        if self._run(together).peak <= self._memory:
            return
        for index in dict.fromkeys([self._samples.longest_first[0], *together]):
            alone = self._run(np.array([index]))
            if alone.peak > self._memory:
                raise ValueError(
                    f"sample {index}, of length {_shown(alone)}, alone {self._takes(alone)}. "
                    f"{self._what_fits()}"
                )

    def estimate(self, longest: tuple[float, ...]) -> tuple[Costs, float]:
        """Costs that fit the steps near the limit, and the budget that those steps suggest."""
        for batch in self._samples.small_batches():
            self._run(batch)
        latest = list(self._trials.values())
        for _ in range(_FITS):
            costs = fit_costs(list(self._trials.values()), longest, self._memory)
            budget = self._allowed_by(latest, costs)
            latest = self.extremes(costs, budget)
            # The ends are left out, as there may be too few such samples to fill a batch.
            lightest = min(trial.peak for trial in latest[1:-1] or latest)
            heaviest = max(trial.peak for trial in latest)
            is_good = _GOOD[0] <= heaviest / self._memory <= _GOOD[1]
            if is_good and (costs.is_for_pairs or lightest > _LEVEL * heaviest):
                break
        return costs, budget if is_good else self._allowed_by(latest, costs)

    def lower(self, costs: Costs, budget: float) -> tuple[Costs, float]:
        """Lower the budget, or flatten the costs, until every extreme batch fits."""
        while True:
            budget = max(budget, costs.least_budget)
            failed = [trial for trial in self.extremes(costs, budget) if trial.peak > self._memory]
            if not failed:
                return costs, budget
            if budget > costs.least_budget:
                budget = min(self._allowed_by(failed, costs), costs.rounded(0.99 * budget))
            elif costs.is_for_pairs or failed[0].count == 1:
                raise ValueError(
                    f"Any cap that admits the longest sample also admits a batch of "
                    f"{failed[0].count:,} with lengths up to {_shown(failed[0])}, which "
                    f"{self._takes(failed[0])}. Truncate the longest samples, or raise memory."
                )
            else:
                costs = costs.flatter()

    def extremes(self, costs: Costs, budget: float) -> list[Trial]:
        return [self._run(batch) for batch in self._samples.extremes(costs, budget)]

    def _allowed_by(self, trials: list[Trial], costs: Costs) -> float:
        """The budget at which the heaviest of these batches, made larger or smaller, would fit."""
        aim = _AIM * self._memory
        budget = costs.least_budget * len(self._samples.lengths)
        for trial in trials:
            spent = trial.count * float(costs.of(np.array([trial.widths]))[0])
            if not spent or not trial.peak:
                continue
            factor = _AFTER_FAILURE
            if trial.peak < math.inf:
                fixed = min(costs.fixed, 0.95 * trial.peak, 0.95 * aim)
                # If the fixed part is less than it seems, a step takes at most twice the memory.
                factor = min((aim - fixed) / (trial.peak - fixed), 2 * aim / trial.peak)
            budget = min(budget, factor * spent)
        return costs.rounded(max(budget, costs.least_budget))

    def _run(self, indices: Array) -> Trial:
        key = indices.astype(np.int64).tobytes()
        if key not in self._trials:
            widths = tuple(float(width) for width in self._samples.lengths[indices].max(axis=0))
            self._trials[key] = Trial(len(indices), widths, self._peak_of(indices))
        return self._trials[key]

    def _takes(self, trial: Trial) -> str:
        if trial.peak == math.inf:
            return "runs out of memory"
        return f"takes {trial.peak:,.0f} bytes, over memory={self._memory:.0f}"

    def _what_fits(self) -> str:
        """Bisect for the longest sample that fits alone."""
        rising = self._samples.longest_first[::-1]
        _, firsts = np.unique(self._samples.lengths[rising], axis=0, return_index=True)
        rising = rising[np.sort(firsts)]
        advice = "No sample fits. Use a smaller model, or raise memory."
        for _ in range(_BISECTIONS):
            if not len(rising):
                break
            middle = len(rising) // 2
            trial = self._run(rising[middle : middle + 1])
            if trial.peak > self._memory:
                rising = rising[:middle]
                continue
            rising = rising[middle + 1 :]
            advice = (
                f"Lengths up to {_shown(trial)} fit: truncate or leave out the longer samples, or "
                "raise memory."
            )
        return advice


def _shown(trial: Trial) -> str:
    return " and ".join(f"{width:.10g}" for width in trial.widths)
