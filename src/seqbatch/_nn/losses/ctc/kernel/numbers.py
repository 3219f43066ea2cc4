"""Probabilities of any size, as pairs of vectors: a mantissa, and a whole exponent of 2.

They cannot underflow, as plain floats do, and a sum takes no exp or log, as logarithms do.
"""

import math
from typing import Any

from seqbatch._kernels.code.jit import inlined
from seqbatch._kernels.code.memory import read_float
from seqbatch._kernels.code.vector import (
    clamp,
    exponent_of,
    larger,
    load,
    low_bits_as_exponent,
    mantissa_of,
    spread,
    store,
)
from seqbatch._nn.losses.ctc.job import LOG_LIMIT

Number = tuple[Any, Any]

ZERO_EXPONENT = -1e30
_ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to a whole number, which its low bits hold
_LOG2_E = math.log2(math.e)
# ln 2 in two parts, the first so short that its product with an exponent is exact (Cody and Waite).
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_T2, _T3, _T4, _T5, _T6, _T7 = (1 / math.factorial(power) for power in range(2, 8))


@inlined
def _power_of_two(exponent: Any) -> Any:
    """Zero from −127 down, and infinite at 128."""
    return low_bits_as_exponent(larger(exponent, -127) + (_ROUNDER + 127))


@inlined
def from_log(log: Any) -> Number:
    log = clamp(log, -LOG_LIMIT, LOG_LIMIT)
    exponent = (log * _LOG2_E + _ROUNDER) - _ROUNDER
    rest = (log - exponent * _LN2_HIGH) - exponent * _LN2_LOW
    series = ((((rest * _T7 + _T6) * rest + _T5) * rest + _T4) * rest + _T3) * rest + _T2
    return (series * rest + 1) * rest + 1, exponent


@inlined
def to_float(number: Number) -> Any:
    mantissa, exponent = number
    return mantissa * _power_of_two(clamp(exponent, -127, 128))


@inlined
def add(one: Number, other: Number) -> Number:
    exponent = larger(one[1], other[1])
    first = one[0] * _power_of_two(one[1] - exponent)
    return first + other[0] * _power_of_two(other[1] - exponent), exponent


@inlined
def multiply(one: Number, other: Number) -> Number:
    return one[0] * other[0], one[1] + other[1]


@inlined
def normalised(number: Number) -> Number:
    """With a mantissa from 1 to 2."""
    mantissa, exponent = number
    return mantissa_of(mantissa), exponent + exponent_of(mantissa)


@inlined
def load_number(address: int, stride: int) -> Number:
    return load(address), load(address + stride)


@inlined
def spread_number(address: int, stride: int) -> Number:
    """The one number at `address`, in every lane."""
    return spread(read_float(address)), spread(read_float(address + stride))


@inlined
def store_number(address: int, stride: int, number: Number) -> None:
    store(address, number[0])
    store(address + stride, number[1])
