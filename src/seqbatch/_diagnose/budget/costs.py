"""What a sample costs, in proportion to the memory that it adds to a step."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.optimize import nnls

from seqbatch._base.arguments import Array

_MANY_TOKENS = 200


@dataclass(frozen=True)
class Trial:
    """One step that was run."""

    count: int
    widths: tuple[float, ...]  # one for each column of the lengths
    peak: float  # bytes, or infinity


@dataclass(frozen=True)
class Costs:
    """A step takes about `fixed` bytes, and more in proportion to its count × its widest's cost.

    One length n costs `constant + n + quadratic * n**2` tokens. Pairs have a cap for each column,
    so a pair costs its greatest length in units of `longest`.
    """

    longest: tuple[float, ...]
    fixed: float = 0
    constant: float = 0
    quadratic: float = 0

    @property
    def is_for_pairs(self) -> bool:
        return len(self.longest) > 1

    @property
    def least_budget(self) -> float:
        """That of the longest sample alone."""
        return self.rounded(float(self.of(np.array([self.longest]))[0]) or 1, up=True)

    def rounded(self, budget: float, up: bool = False) -> float:
        """A budget in tokens is whole, unless they are so few that they must be seconds."""
        if self.is_for_pairs or budget < _MANY_TOKENS:
            return budget
        return math.ceil(budget) if up else math.floor(budget)

    def max_tokens(self, budget: float) -> float | tuple[float, ...]:
        if not self.is_for_pairs:
            return budget
        caps = [budget * longest or 1 for longest in self.longest]
        are_whole = all(longest.is_integer() for longest in self.longest)
        return tuple(map(math.floor, caps) if are_whole else caps)

    def of(self, lengths: Array) -> Array:
        """For (N, k) lengths."""
        if self.is_for_pairs:
            return np.asarray((lengths / np.maximum(self.longest, 1e-300)).max(axis=1))
        return np.asarray(self.function()(lengths[:, 0]))

    def function(self) -> Any:
        """For one length. It pickles by NumPy's names alone."""
        return partial(np.polyval, [self.quadratic, 1.0, self.constant])

    def flatter(self) -> "Costs":
        """With the short samples' costs nearer to the longest one's."""
        more = 1.5 * self.constant + 0.02 * self.longest[0]
        return replace(self, constant=_rounded(more))


def fit_costs(trials: list[Trial], longest: tuple[float, ...], memory: float) -> Costs:
    """Fit a constant, and count × (1, width, width²), none negative, by least squares.

    A trial counts less the further it is from `memory`, as only there must the fit be right.
    """
    trials = [trial for trial in trials if 0 < trial.peak < np.inf]
    if not trials or not max(longest):
        return Costs(longest, constant=0 if max(longest) else 1)
    counts = np.array([trial.count for trial in trials], float)[:, None]
    widths = np.array([trial.widths for trial in trials]) / np.maximum(longest, 1e-300)
    peaks = np.array([trial.peak for trial in trials])
    terms = np.hstack([np.ones_like(counts), counts, counts * widths, counts * widths**2])
    weights = np.minimum(peaks / memory, memory / peaks) ** 0.5 / peaks
    coefficients = nnls(terms * weights[:, None], peaks * weights, maxiter=1000)[0]
    fixed, constant, linear, *_, quadratic = coefficients.tolist()
    if len(longest) > 1 or not (constant or linear or quadratic):
        return Costs(longest, fixed)
    linear = max(linear, (constant + quadratic) / 100)  # the unit of the others
    return Costs(
        longest,
        fixed,
        _rounded(constant / linear * longest[0]),
        _rounded(quadratic / linear / longest[0]),
    )


def cost_as_text(function: Any) -> str:
    """The source of what `Costs.function` gave."""
    quadratic, _, constant = function.args[0]
    first = f"{constant:g} + " if constant else ""
    last = f" + {quadratic:g} * n**2" if quadratic else ""
    return f"lambda n: {first}n{last}"


def _rounded(value: float) -> float:
    """So that the printed line is the very same function."""
    return float(f"{value:.3g}")
