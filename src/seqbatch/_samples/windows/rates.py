"""The rate at which a model gives steps, from the lengths of its inputs and results.

Convolutions, pooling and transposed convolutions turn n steps into `up * ((n + a) // down) + b`.
Their padding and rounding decide a and b, which do not matter here: an input that starts `down`
steps later gives the same result, `up` steps later.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from seqbatch._base.arguments import Array

# Windows of about one length fit several rates. The doubt of a rate is the share of a result's
# length that it leaves unexplained, with these changes.
_UNUSABLE = 0.02  # is added where join would refuse, as lengths hardly tell 320 from 321
_ABUTTING = 0.03  # is the most, where an unpadded model would use up exactly the overlap
_TOO_DOUBTFUL = 0.2  # is added for a rate like 3 / 2, which fits by chance more often


class Rate(NamedTuple):
    down: int
    up: int

    def shift(self, hop: int) -> int | None:
        """The steps of a result that stand for `hop` input steps, if that is a whole number."""
        return None if hop % self.down else hop // self.down * self.up


def find_rate(
    lengths: Array, counts: Array, hop: int, stride: float | None, is_proven: Callable[[int], bool]
) -> Rate | None:
    """None unless one stands out. Windows of these rising `lengths` gave `counts` steps."""
    size = int(lengths[-1])
    full = int(counts[-1])

    def fits(rate: Rate) -> bool:
        blocks, rest = np.divmod(counts - full, rate.up)
        return not rest.any() and np.ptp(lengths - blocks * rate.down) < rate.down

    def doubt(rate: Rate) -> float:
        share = max(abs(size * rate.up / rate.down - full) - 1, 0) / full
        shift = rate.shift(hop)
        share = min(share, _ABUTTING) if shift == full else share
        return share + _UNUSABLE * (not shift or shift > full) + _TOO_DOUBTFUL * _is_odd(rate)

    rates = sorted(filter(fits, _candidates(lengths, counts, hop, stride)), key=doubt)
    rivals = [x for x in rates if not _is_odd(x) and Fraction(*x) != Fraction(*rates[0])]
    if not rivals or full == size:
        return rates[0] if rates else None
    proven = (rate for rate in rates if (shift := rate.shift(hop)) and is_proven(shift))
    return next(proven, rates[0] if doubt(rates[0]) < _TOO_DOUBTFUL else None)


def _is_odd(rate: Rate) -> bool:
    return max(rate) % min(rate) > 0


def _candidates(lengths: Array, counts: Array, hop: int, stride: float | None) -> Iterator[Rate]:
    size = int(lengths[-1])
    full = int(counts[-1])
    # A U-Net rounds its lengths to a small block. With a large one, padding would pass for that.
    block = max(4, size // 8)
    if stride is not None:
        down, up = Fraction(stride).limit_denominator(10**5).as_integer_ratio()
        yield from (Rate(down * k, up * k) for k in range(1, max(block // down, 1) + 1))
        return
    spread = size - int(lengths[0])
    unit = int(np.gcd.reduce(counts - full))  # 0 if all results have one length
    # A layer adds few steps. Where unequal windows give one length, those steps are padding.
    growth = 1.5 if unit or not spread else 1
    for up in range(1, (unit or 1 + full // hop) + 1):
        if unit % up == 0:
            most = int(growth * size * up / max(full - 1, growth))
            downs = np.arange(1, 1 + (most if up == 1 else min(most, block if unit else 1)))
            downs = downs[abs(spread - downs * ((full - counts[0]) // up)) < downs]
            yield from (Rate(down, up) for down in downs.tolist())
