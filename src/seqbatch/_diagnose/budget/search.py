"""Find the largest budget whose extreme batches fit, by running a few of them."""

import math
from bisect import bisect_left
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._diagnose.budget.costs import Costs, Trial, fit_costs

_AIM = 0.965  # of the memory, which leaves room for the batches that are not run
_GOOD = (0.945, 0.985)  # the share of the memory that the heaviest batch should take
_LEVEL = 0.8  # the least that the lightest extreme batch should take, over the heaviest
_FITS = 3
_AFTER_FAILURE = 0.7  # the factor on the budget after a batch runs out of memory
_FEW_WIDTHS = 10  # up to this many are all tried, and of more, one in each band
_BANDS = 4  # of counts, between the batch of the longest samples and the most numerous one
_FULL = 0.98  # of the most that any batch in a band spends
_SMALL_BATCHES = 4


class Samples:
    """Which batches to run, out of all that a budget allows. Each is an array of indices."""

    def __init__(self, lengths: Array, padded: Array, longest: tuple[float, ...]) -> None:
        self.lengths = lengths
        self._padded = padded  # the lengths as the collator rounds them up
        self.longest = longest  # in each column, on any rank
        self._sizes = (lengths / np.maximum(longest, 1e-300)).sum(axis=1)
        self.longest_first = np.argsort(-self._sizes, kind="stable")

    def two_short(self) -> Array:
        """The two shortest samples that are not empty, if there are any."""
        return self.longest_first[: np.count_nonzero(self._sizes) or None][-2:]

    def longest_in_each_column(self) -> Array:
        """The longest sample of each column. At least two, as batch norm cannot train on one."""
        return self._batch_of(self.longest_first, max(self.lengths.shape[1], 2))

    def small_batches(self) -> list[Array]:
        """Across the lengths, and none larger than the two longest samples."""
        falling = self._sizes[self.longest_first]
        shortest = max(falling[-min(len(falling), 4)], falling[0] / 1000)
        sizes = np.linspace(shortest**0.5, falling[0] ** 0.5, _SMALL_BATCHES, endpoint=False) ** 2
        batches = []
        for size in sizes:
            count = 4 if size < falling[0] / 4 else 2
            first = min(int((falling > size).sum()), max(len(falling) - count, 0))
            batches.append(self.longest_first[first : first + count])
        return batches

    def extremes(self, costs: Costs, budget: float) -> list[Array]:
        """For counts from the least to the most, the longest samples that a batch may then hold."""
        own = costs.of(self.lengths[self.longest_first])
        total = len(own)
        fitting = budget * (1 + 1e-12) // np.maximum(own, budget / total / 2)  # despite rounding
        caps = np.clip(fitting, 1, total)
        # For each sample, the count of the fullest batch in which it is costliest.
        order = np.argsort(-own, kind="stable")
        counts = np.minimum(caps[order], np.arange(total, 0, -1)).astype(np.int64)
        counts = counts[: counts.argmax() + 1]
        padded = costs.of(self._padded[self.longest_first[order[: len(counts)]]])
        chosen = _counts_to_try(counts, padded)
        return [self._batch_of(self.longest_first[caps >= count], count) for count in chosen]

    def _batch_of(self, allowed: Array, count: int) -> Array:
        """Of pairs, the longest in each column may be different samples."""
        tops = allowed[self.lengths[allowed].argmax(axis=0)]
        return np.array(list(dict.fromkeys([*tops, *allowed[:count]]))[:count])


def _counts_to_try(counts: Array, padded: Array) -> list[int]:
    """Of batches with rising counts and these costs for each row, those that may be heaviest."""
    widths = np.unique(padded).tolist()
    if len(widths) > _FEW_WIDTHS:
        widths = []
        spent = counts * padded
        edges = np.searchsorted(counts, np.geomspace(counts[0], counts[-1], _BANDS + 1), "right")
        for start, end in pairwise(edges):
            if start < end:
                is_full = spent[start:end] >= _FULL * spent[start:end].max()
                widths.append(padded[start + is_full.argmax()])
    return sorted({counts[0], counts[-1], *(counts[padded == width].max() for width in widths)})


class Search:
    """A budget is the most that count × cost may be."""

    def __init__(self, samples: Samples, peak_of: Callable[[Array], float], memory: float) -> None:
        """`peak_of` runs the samples with those indices."""
        self._samples = samples
        self._peak_of = peak_of
        self.memory = memory
        self._trials: dict[bytes, Trial] = {}

    def require_room_for_each_sample(self) -> None:
        together = self._samples.longest_in_each_column()
        if self._run(together).peak <= self.memory:
            return
        for index in dict.fromkeys([self._samples.longest_first[0], *together]):
            alone = self._run(np.array([index]))
            if alone.peak > self.memory:
                raise ValueError(
                    f"sample {index}, of length {_shown(alone)}, alone {self._takes(alone)}. "
                    f"{self._what_fits()}"
                )

    def estimate(self) -> tuple[Costs, float]:
        """Costs that fit the steps near the limit, and the budget that those steps suggest."""
        for batch in self._samples.small_batches():
            self._run(batch)
        latest = list(self._trials.values())
        for _ in range(_FITS):
            costs = fit_costs(list(self._trials.values()), self._samples.longest, self.memory)
            budget = self._allowed_by(latest, costs)
            latest = self.extremes(costs, budget)
            # The ends are left out, as there may be too few such samples to fill a batch.
            lightest = min(trial.peak for trial in latest[1:-1] or latest)
            heaviest = max(trial.peak for trial in latest)
            is_good = _GOOD[0] <= heaviest / self.memory <= _GOOD[1]
            if is_good and (costs.is_for_pairs or lightest > _LEVEL * heaviest):
                break
        return costs, budget if is_good else self._allowed_by(latest, costs)

    def lower(self, costs: Costs, budget: float) -> tuple[Costs, float]:
        """Lower the budget, or flatten the costs, until every extreme batch fits."""
        while True:
            budget = max(budget, costs.least_budget)
            failed = [trial for trial in self.extremes(costs, budget) if trial.peak > self.memory]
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
        aim = _AIM * self.memory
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
        return f"takes {trial.peak:,.0f} bytes, over memory={self.memory:.0f}"

    def _what_fits(self) -> str:
        """Bisect for the longest sample that fits alone."""
        rising = self._samples.longest_first[::-1]
        _, firsts = np.unique(self._samples.lengths[rising], axis=0, return_index=True)
        rising = rising[np.sort(firsts)]
        fitting = bisect_left(
            rising, True, key=lambda index: self._run(np.array([index])).peak > self.memory
        )
        if not fitting:
            return "No sample fits. Use a smaller model, or raise memory."
        return (
            f"Lengths up to {_shown(self._run(rising[[fitting - 1]]))} fit: truncate or leave out "
            "the longer samples, or raise memory."
        )


def _shown(trial: Trial) -> str:
    return " and ".join(f"{width:.10g}" for width in trial.widths)
