"""From a few noisy timings to each row's seconds for an epoch, with their errors.

The machine's slow spells are divided out, and stalls are left out. One model of a step's time is
fitted to all rows, and summed over each row's batches. A row's figure then moves toward its own
timings, as far as they differ from the model by more than noise.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from seqbatch._base.arguments import Array
from seqbatch._diagnose.bench import noise
from seqbatch._diagnose.bench.model import counts, fit, guess_coefficients, widths
from seqbatch._diagnose.bench.noise import Timings

_MISFIT = 0.15  # a row with a larger systematic error is estimated from its own timings
_PRIOR_NOISE = 0.1  # a prior with the weight of one timing, as a few timings can agree by luck
_REFITS = 4
# A machine whose speed drifts does not slow all work alike: page faults and arithmetic have their
# own slow spells, longer than a run. So the time that padding takes is unsure by this many times
# the drift, up to a limit. benchmarks/fidelity.py checks the result.
_UNEVEN_DRIFT = 4.0
_MOST_UNEVEN = 0.065
_INSTANT = 1e-9  # seconds


@dataclass(frozen=True)
class Estimate:
    """Errors are relative standard errors."""

    seconds: Array  # for each row, of a mean batch
    covariance: Array  # of the rows' errors
    from_own_timings: Array
    noise: float  # of one timing
    common_error: float = 0  # in all rows alike, so in no speed-up
    stalled: float = 0  # the share of the time that was lost to stalls

    def error_between(self, one: int, other: int) -> float:
        """In the ratio of two rows."""
        both = self.covariance[np.ix_([one, other], [one, other])]
        return float(np.sqrt(max(both.trace() - 2 * both[0, 1], 0)))


def estimate(row_terms: list[Array], timings: Timings) -> Estimate:
    """`row_terms` has each row's `cost_terms`. Every row needs at least one timing."""
    terms = _at(timings, row_terms)
    seconds = np.maximum(timings.seconds, _INSTANT)
    expected = np.maximum(terms @ fit(terms, seconds, median=True), _INSTANT)
    excess = np.log(seconds / expected)
    slowdown = np.exp(noise.slowdown(excess, timings))
    stalls = noise.stalls(excess - np.log(slowdown), timings, widths(terms))
    evened = replace(timings, seconds=seconds / slowdown * slowdown.mean())
    found, costs = _rows(row_terms, evened[~stalls])
    drift = noise.drift(np.log(seconds / _at(timings, costs))[~stalls], found.noise)
    stalled = float(np.sum(seconds - expected * slowdown, where=stalls) / seconds.sum())
    # Stalls may or may not recur in training. Two standard errors cover either case.
    common = drift + stalled / 2 + found.noise**2 / 4
    per_sample = found.seconds / [counts(own).mean() for own in row_terms]
    uneven = min(_UNEVEN_DRIFT * drift, _MOST_UNEVEN) * (1 - per_sample.min() / per_sample)
    covariance = found.covariance + np.outer(uneven, uneven)
    return replace(found, covariance=covariance, common_error=common, stalled=stalled)


def _at(timings: Timings, by_row: list[Array]) -> Array:
    """From a value for each of each row's batches, one for each timing."""
    values = np.empty((len(timings.row), *by_row[0].shape[1:]))
    for own, places in zip(by_row, timings.by_row(), strict=True):
        values[places] = own[timings.batch[places]]
    return values


def _rows(row_terms: list[Array], timings: Timings) -> tuple[Estimate, list[Array]]:
    """Each row's estimate: its own timings, shrunk toward the shared model (empirical Bayes).

    Also gives the cost of each of each row's batches.
    """
    terms = _at(timings, row_terms)
    coefficients = fit(terms, timings.seconds, median=False)
    costs = [np.maximum(own @ coefficients, _INSTANT) for own in row_terms]
    expected = _at(timings, costs)
    modelled = np.array([own.mean() for own in costs])
    excess = np.log(timings.seconds / expected)
    scatter = noise.scatter(excess, timings)
    degrees_of_freedom = max(len(excess) - int((coefficients > 0).sum()), 0)
    variance = (scatter**2 * degrees_of_freedom + _PRIOR_NOISE**2) / (degrees_of_freedom + 1)
    misfits = np.array(
        [
            _misfits(excess[places], _shares(own, timings.batch[places]), variance)
            for own, places in zip(costs, timings.by_row(), strict=True)
        ]
    )
    if misfits.any():
        costs = _with_cliffs(row_terms, terms, timings.seconds)
    measured, variances = _own(costs, timings, variance)
    off = measured / modelled - 1
    model_error = max(float(np.mean(off**2 - 2 * variances)), 0.0)  # twice, as rows are few
    trust = np.where(misfits, 1, model_error / (model_error + variances))

    # The model's figure is a weighted sum of the timings, and the weights give its error.
    scale = np.maximum(terms.max(axis=0), 1e-300)
    means = np.array([own.mean(axis=0) for own in row_terms]) / scale / modelled[:, None]
    weights = (1 - trust[:, None]) * means @ np.linalg.pinv(terms / scale / expected[:, None], 1e-6)
    covariance = variance * weights @ weights.T + np.diag(trust * variances)
    return Estimate(modelled * (1 + trust * off), covariance, misfits, scatter), costs


def _with_cliffs(row_terms: list[Array], terms: Array, seconds: Array) -> list[Array]:
    """Costs with a free factor for each width, for a step whose time jumps at some width."""
    order = np.argsort(widths(terms), kind="stable")
    terms = terms[order]
    seconds = seconds[order]
    coefficients = guess_coefficients(terms)
    for refit in reversed(range(_REFITS)):
        ratios = seconds / np.maximum(terms @ coefficients, _INSTANT)
        factors = ndimage.median_filter(ratios, 5, mode="nearest")
        if refit:
            coefficients = fit(terms, seconds / factors, median=False)
    return [
        np.maximum(own @ coefficients, _INSTANT) * np.interp(widths(own), widths(terms), factors)
        for own in row_terms
    ]


def _own(costs: list[Array], timings: Timings, variance: float) -> tuple[Array, Array]:
    """Each row's mean batch by its own timings, and the variance. `costs` fills in between."""
    means = []
    variances = []
    for own, places in zip(costs, timings.by_row(), strict=True):
        timed = timings.batch[places]
        ratios = timings.seconds[places] / own[timed]
        shares = _shares(own, timed)
        jumps = np.diff(np.log(ratios)) * (shares[1:] + shares[:-1]) / 2
        means.append(own.mean() * (shares @ ratios))
        variances.append(max(jumps @ jumps / 2, variance * (shares @ shares)))
    return np.array(means), np.array(variances)


def _shares(costs: Array, timed: Array) -> Array:
    """The part of a row's cost that each timing stands for: that of the batches nearest to it."""
    distinct, which, repeats = np.unique(timed, return_inverse=True, return_counts=True)
    starts = np.concatenate([[0], (distinct[1:] + distinct[:-1]) // 2 + 1])
    return np.asarray((np.add.reduceat(costs, starts) / repeats)[which] / costs.sum())


def _misfits(excess: Array, shares: Array, variance: float) -> bool:
    """Whether the residuals are autocorrelated in order of width, which noise would not cause."""
    together = float(shares[1:] @ (excess[1:] * excess[:-1]))
    return together > _MISFIT**2 + 3 * variance * float(np.linalg.norm(shares))
