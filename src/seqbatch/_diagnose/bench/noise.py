"""Timings, and how to tell the machine's noise in them from the step's own cost.

`excess` is the logarithm of each timing over what the model expects. A stall is one slow timing,
which is noise. A cliff is a width from which the step is really slower.
"""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from seqbatch._base.arguments import Array

_STALL = 4.0  # a stall is slower than similar batches by this many standard deviations,
_LEAST_STALL = 0.25  # and by this much
_BY_CHANCE = 0.01  # how often, in a whole run, stalls may line up and pass for a cliff
_PACE_WINDOW = 15  # timings, at least
_PARTS = 8  # of the run, which show how the machine's speed drifts


@dataclass(frozen=True)
class Timings:
    """One entry for each timed step, in the order in which they ran."""

    row: Array
    batch: Array  # its place among the row's batches, which are in order of width
    seconds: Array

    def __getitem__(self, which: Array) -> "Timings":
        return Timings(self.row[which], self.batch[which], self.seconds[which])

    def by_row(self) -> list[Array]:
        """For each row, the places of its timings in order of width."""
        order = np.lexsort((self.batch, self.row))
        return np.split(order, np.flatnonzero(np.diff(self.row[order])) + 1)


def _differences(excess: Array, timings: Timings) -> Array:
    """Between neighbours in width, which leaves out the model's own error."""
    steps = np.concatenate([np.diff(excess[places]) for places in timings.by_row()])
    return abs(steps) / 2**0.5 if len(steps) else np.zeros(1)


def _typical(deviations: Array) -> float:
    """A robust standard deviation, from the median absolute deviation."""
    return float(np.median(abs(deviations)) / 0.6745)


def scatter(excess: Array, timings: Timings) -> float:
    """The standard deviation of one timing. A cliff counts for no more than a small stall."""
    differences = _differences(excess, timings)
    limit = max(_STALL * _typical(differences), _LEAST_STALL)
    return float(np.sqrt(np.mean(np.minimum(differences, limit) ** 2)))


def slowdown(excess: Array, timings: Timings) -> Array:
    """How slow the machine was at each timing, if knowing that explains any of the noise."""
    rounds = max(np.bincount(timings.row).max() // 2, 1)
    window = max(_PACE_WINDOW, len(excess) // min(rounds, 40)) | 1  # odd, to have a centre
    slowness: Array = ndimage.median_filter(excess, window, mode="mirror")
    helps = scatter(excess - slowness, timings) < scatter(excess, timings)
    return slowness if helps and len(excess) > 2 * window else np.zeros_like(excess)


def drift(excess: Array, noise: float) -> float:
    """How far the speed moved between parts of the run, beyond what single timings explain."""
    parts = np.array_split(excess, min(_PARTS, len(excess)))
    by_chance = np.pi / 2 * noise**2 / len(parts[0])  # the variance of a median
    return float(np.sqrt(max(np.var([np.median(part) for part in parts]) - by_chance, 0)))


def stalls(excess: Array, timings: Timings, widths: Array) -> Array:
    """Slow timings are stalls, unless so many neighbours in width are slow that it is a cliff."""
    noise = min(_typical(excess), _typical(_differences(excess, timings)))
    limit = max(_STALL * noise, _LEAST_STALL)
    slow = float(np.clip(np.mean(excess > limit), 1e-9, 0.5))
    in_a_line = max(int(np.ceil(np.log(_BY_CHANCE / len(excess)) / np.log(slow))), 2)
    floor = np.zeros_like(excess)
    for order in [np.argsort(widths, kind="stable"), *timings.by_row()]:
        # What is left when every peak that is narrower than `in_a_line` is cut off.
        level = ndimage.grey_opening(np.pad(excess[order], in_a_line), in_a_line)
        floor[order] = np.maximum(floor[order], level[in_a_line:-in_a_line])
    stalled: Array = excess > floor + limit
    for places in timings.by_row():
        stalled[places[excess[places].argmin()]] = False  # a row keeps its best timing
    return stalled
