"""The operations whose results NumPy lets depend on the CPU, in a form that does not.

Every rank makes the whole plan, so ranks that round or break a tie differently lose samples. Sums,
products, quotients and square roots are the same everywhere. NumPy's default sort, its powers and
its logarithms are not, so a planner calls those through its `Arithmetic`.
"""

import math
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array

_LOG_2 = 0.6931471805599453
_TERMS = 16  # of each series, which reach the precision of float64


class Arithmetic:
    """Gives the same bits on every machine."""

    def argsort(self, values: Array) -> Array:
        return np.argsort(values, kind="stable")

    def whole_power(self, values: Array, exponent: int) -> Array:
        """For an exponent of at least 1."""
        if exponent == 1:
            return values.copy()
        square = np.square(self.whole_power(values, exponent // 2))
        return np.asarray(square * values if exponent % 2 else square)

    def power(self, base: Any, exponent: Any) -> Array:
        """For positive bases."""
        return _exp(_log(base) * exponent)

    def norm(self, values: Array, order: int) -> Array:
        """Of positive values, along the last axis."""
        return self.power(self.whole_power(values, order).sum(axis=-1), 1 / order)

    def inverse_power(self, values: Array, exponent: int) -> Array:
        return 1 / self.whole_power(values, exponent)

    def geomspace(self, first: float, last: float, count: int) -> Array:
        points = first * self.power(last / first, np.linspace(0, 1, count))
        points[-1] = last
        return points

    def least_of(self, draws: Array, quantiles: Array) -> Array:
        """(quantiles, draws): the quantiles of the least of so many uniform numbers."""
        distinct, places = np.unique(draws, return_inverse=True)
        return (1 - self.power(1 - quantiles[:, None], 1 / distinct)).take(places, axis=1)


class NativeArithmetic(Arithmetic):
    """What releases up to 0.3.0 planned with. Their states count steps of those plans."""

    def argsort(self, values: Array) -> Array:
        return np.argsort(values)

    def whole_power(self, values: Array, exponent: int) -> Array:
        return values**exponent

    def power(self, base: Any, exponent: Any) -> Array:
        return np.asarray(base**exponent)

    def norm(self, values: Array, order: int) -> Array:
        return np.asarray(np.linalg.norm(values, order, -1))

    def inverse_power(self, values: Array, exponent: int) -> Array:
        return values**-exponent

    def geomspace(self, first: float, last: float, count: int) -> Array:
        return np.geomspace(first, last, count)

    def least_of(self, draws: Array, quantiles: Array) -> Array:
        return np.asarray(-np.expm1(np.log1p(-quantiles)[:, None] / draws))


PORTABLE = Arithmetic()
NATIVE = NativeArithmetic()


def _log(values: Any) -> Array:
    """By the series of the inverse hyperbolic tangent, on a mantissa from 1 to 2."""
    mantissa, exponent = np.frexp(values)
    ratio = (2 * mantissa - 1) / (2 * mantissa + 1)
    terms = [2 / (2 * degree + 1) for degree in reversed(range(_TERMS))]
    return np.asarray(ratio * np.polyval(terms, ratio * ratio) + (exponent - 1) * _LOG_2)


def _exp(values: Array) -> Array:
    """By Taylor's series, on what a power of two leaves."""
    values = np.maximum(values, -800.0)  # which gives 0
    exponent = np.rint(values / _LOG_2)
    terms = [1 / math.factorial(degree) for degree in reversed(range(_TERMS))]
    mantissa = np.polyval(terms, values - exponent * _LOG_2)
    return np.asarray(np.ldexp(mantissa, exponent.astype(np.int32)))
