"""Sigmoid and tanh, from one exponential."""

import math
from typing import Any

from seqbatch._kernels.code.jit import inlined
from seqbatch._kernels.code.vector import clamp, low_bits_as_exponent

_LIMIT = 126.0  # 2 to the power of more than this is no normal float32
_LOG2_E = math.log2(math.e)
# Adding this rounds a float32 to a whole number n, and leaves the exponent of 2ⁿ in its low bits.
_ROUNDER = 1.5 * 2**23 + 127
# The Taylor series of 2ʳ, which is within 1.2e-7 for r up to ½.
_T1, _T2, _T3, _T4, _T5, _T6 = (math.log(2) ** k / math.factorial(k) for k in range(1, 7))


@inlined
def _exp2_plus(x: Any, addend: float) -> Any:
    """2ˣ + `addend`, as 2ⁿ (2ʳ − 1) + (2ⁿ + `addend`). With −1, that stays accurate near x = 0."""
    x = clamp(x, -_LIMIT, _LIMIT)
    rounded = x + _ROUNDER
    r = x - (rounded - _ROUNDER)
    power = low_bits_as_exponent(rounded)
    series = ((((r * _T6 + _T5) * r + _T4) * r + _T3) * r + _T2) * r + _T1
    return (power * r) * series + (power + addend)


@inlined
def sigmoid(x: Any) -> Any:
    return 1 / _exp2_plus(x * -_LOG2_E, 1.0)


@inlined
def tanh(x: Any) -> Any:
    rise = _exp2_plus(x * (2 * _LOG2_E), -1.0)
    return rise / (rise + 2)
