"""A step's time as a sum of terms in its batch's shape, and its fit to noisy timings."""

import numpy as np
from scipy.optimize import nnls

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches

_TERMS_IN_COLUMN = 5
_REFITS = 12
_CLOSE = 0.02  # the threshold of the Huber loss on relative errors


def cost_terms(batches: Batches, lengths: Array) -> Array:
    """(batches, terms): what the time of a step on each batch may be in proportion to."""
    count = batches.sizes
    terms = [np.ones(len(batches)), count]
    for column in lengths.T[:, :, None]:
        padded = batches.padded_sizes(column)
        real = batches.real_sizes(column)
        width = padded / count
        # The last two are attention, and the backward pass through a PackedSequence.
        terms += [width, padded, real, width * padded, width * real]
    return np.stack(terms, axis=1)


def counts(terms: Array) -> Array:
    return terms[:, 1]


def widths(terms: Array) -> Array:
    """Each batch's longest length, summed over the columns."""
    return np.asarray(terms[:, 2::_TERMS_IN_COLUMN].sum(axis=1))


def shapes(terms: Array) -> Array:
    """Each batch's count, and its longest length in each column."""
    return np.column_stack([counts(terms), terms[:, 2::_TERMS_IN_COLUMN]])


def guess_coefficients(terms: Array) -> Array:
    """A guess before any timing: equal parts for a fixed cost, the padded size and loading."""
    coefficients = np.zeros(terms.shape[1])
    coefficients[0] = 1
    for first in (3, 4):
        sizes = terms[:, first::_TERMS_IN_COLUMN].sum(axis=1)
        coefficients[first::_TERMS_IN_COLUMN] = 1 / (sizes.mean() or 1)
    return coefficients


def fit(terms: Array, seconds: Array, *, median: bool) -> Array:
    """Each term's seconds, by non-negative least squares on the relative error.

    With `median`, the fit is reweighted to minimise the absolute error, which ignores outliers.

    >>> terms = np.array([[1.0, n] for n in range(1, 9)])
    >>> fit(terms, np.array([3, 5, 7, 90, 11, 13, 15, 17.0]), median=True).round(1).tolist()
    [1.0, 2.0]
    """
    scale = np.maximum(terms.max(axis=0), 1e-300)
    terms = terms / scale
    weights = 1 / seconds
    for _ in range(_REFITS):
        coefficients = nnls(terms * weights[:, None], seconds * weights, maxiter=1000)[0]
        expected = np.maximum(terms @ coefficients, seconds.min() / 2)
        weights = 1 / expected
        if median:
            weights /= np.sqrt(np.maximum(abs(seconds / expected - 1), _CLOSE))
    return np.asarray(coefficients / scale)
