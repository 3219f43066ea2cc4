"""The rate at which a model gives steps, from the lengths of its inputs and results.

Convolutions, pooling and transposed convolutions turn n steps into `up * ((n + a) // down) + b`.
Their padding and rounding decide a and b, which do not matter here: an input that starts `down`
steps later gives the same result, `up` steps later.
"""

from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import numpy as np

from seqbatch._base.arguments import Array

_EDGES = 0.05  # the share of a result that a model's unpadded layers plainly may cut off
_UNUSABLE = 0.02  # counts against a rate that join would refuse, as 320 fits about as well as 321


class Rate(NamedTuple):
    down: int
    up: int

    def shift(self, hop: int) -> int | None:
        """The steps of a result that stand for `hop` input steps, if that is a whole number."""
        return None if hop % self.down else hop // self.down * self.up


def find_rate(
    lengths: Array, counts: Array, hop: int, stride: float | None, is_proven: Callable[[int], bool]
) -> Rate | None:
    """Windows of these rising `lengths` gave `counts` steps. None if the rate is in doubt.

    Windows of about one length fit several rates. Then the values in the overlaps decide. Failing
    that, a whole stride is taken if it gives the results' length to within rounding and edges, or
    if an unpadded model would use up exactly the overlap.
    """
    size = int(lengths[-1])
    full = int(counts[-1])

    def fits(rate: Rate) -> bool:
        blocks, rest = np.divmod(counts - full, rate.up)
        return not rest.any() and np.ptp(lengths - blocks * rate.down) < rate.down

    def miss(rate: Rate) -> float:
        """The steps that the model must have cut off or added."""
        return abs(size * rate.up / rate.down - full)

    def is_plain(rate: Rate) -> bool:
        return not _is_odd(rate) and (miss(rate) < 1 or miss(rate) <= _EDGES * full)

    def is_usable(rate: Rate) -> bool:
        return 0 < (rate.shift(hop) or 0) <= full

    def doubt(rate: Rate) -> tuple[bool, float]:
        return not is_plain(rate), miss(rate) + _UNUSABLE * full * (not is_usable(rate))

    rates = sorted(filter(fits, _candidates(lengths, counts, hop, stride)), key=doubt)
    whole = [rate for rate in rates if not _is_odd(rate)]
    ratios = {Fraction(*rate) for rate in whole or rates}
    if stride or full == size or (len(ratios) == 1 and counts[0] != full):
        return next(iter(whole or rates), None)
    proven = (rate for rate in rates if is_usable(rate) and is_proven(rate.shift(hop) or 0))
    abutting = (rate for rate in whole if rate.shift(hop) == full)
    return next(chain(proven, filter(is_plain, whole), abutting), None)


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
