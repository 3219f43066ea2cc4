"""Where to cut sorted samples into buckets.

The repeat rate depends on the number of buckets and hardly on their sizes, so the cuts are free
to go where they save the most padding. Dynamic programming finds those places. The cuts
shift in each epoch, so that samples meet new neighbours. That lowers the repeat rate by a third or
more, for little padding. A cut that is costly to move, as between two clusters, stays fixed.
"""

from dataclasses import dataclass

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.arithmetic import PORTABLE, Arithmetic

_MOST_OPTIMISED = 64  # more buckets than this subdivide the optimised ones
_GRID = 256
# Strata of the distribution of a batch's longest sample, finest where an outlier would be.
_STRATA = np.array([0.0, 0.02, 0.1, 0.3, 0.6, 0.85, 0.98])
_TRIAL_SHIFTS = (-0.375, -0.125, 0.125, 0.375)
# On smooth lengths, moving one cut costs a quarter of what a bucket is worth, and shifting gains
# about half. A cut that costs more than their sum is pinned.
_PIN_ABOVE = 0.7
_STAY_IN_RUN = 0.75  # the share of the bucket below that a run must fill for a cut to stay in it


@dataclass(frozen=True)
class Cuts:
    fractions: Array  # K + 1 places from 0 to 1 in the sorted order
    shifts: Array  # for each of the K - 1 inner ones, whether it shifts

    def draw(self, values: Array, step: int, shift: float, count: int | None = None) -> Array:
        """Ranks from 0 to len(values), at multiples of `step`, for a shift from −½ to ½.

        `count` asks for another number of buckets with the same relative density.
        """
        own = len(self.fractions) - 1
        if count is None or count == own:
            places = np.arange(1, own) + shift * self.shifts
        else:
            places = (np.arange(1, count) + shift) * (own / count)
        return np.unique(np.concatenate([[0], self.ranks(values, step, places), [len(values)]]))

    def ranks(self, values: Array, step: int, places: Array) -> Array:
        knots = np.arange(len(self.fractions))
        ranks = np.interp(places, knots, self.fractions) * len(values)
        below = np.interp(places - 1, knots, self.fractions) * len(values)
        return _snap(values, step, ranks, ranks - below)


def _snap(values: Array, step: int, ranks: Array, room: Array) -> Array:
    """Move cuts to whole batches, and out of runs of equal lengths where that pays.

    A cut just inside a run would pad the whole bucket below (of `room` samples) for a few of them.
    """
    ranks = np.minimum(np.rint(ranks / step).astype(np.int64) * step, len(values) - 1)
    start = np.searchsorted(values, values[ranks], "left")
    stop = np.searchsorted(values, values[ranks], "right")
    nearest = np.where((ranks - start <= stop - ranks + step) | (stop == len(values)), start, stop)
    nearest = np.where((nearest == stop) & (stop // step * step == ranks), ranks, nearest)
    settled: Array = np.where(ranks - start >= _STAY_IN_RUN * room, ranks, nearest)
    settled -= settled % step
    return settled


class _ExpectedPadding:
    """The expected padding of buckets, each shuffled and cut into batches."""

    def __init__(self, values: Array, caps: Array | int, arithmetic: Arithmetic = PORTABLE) -> None:
        self._caps = caps
        self._arithmetic = arithmetic
        self._sums = np.zeros(len(values) + 2)
        weights = self._sums[1:-1]
        weights[:] = values
        weights /= max(weights.mean(), 1e-300)
        if not isinstance(caps, int):
            # Under max_tokens the number of batches counts too, and a sample fills 1/cap of one.
            shares = np.reciprocal(caps, dtype=np.float32)
            shares /= shares.mean()
            weights += shares
        np.cumsum(self._sums, out=self._sums)

    def batch_size(self, start: Array, stop: Array) -> Array:
        caps = self._caps
        typical = caps if isinstance(caps, int) else caps[(start + 3 * stop - 1) // 4]
        sizes: Array = np.minimum(typical, stop - start)
        return sizes

    def __call__(self, start: Array, stop: Array) -> Array:
        count = stop - start
        size = np.maximum(self.batch_size(start, stop), 1)
        # How far below the bucket's top a batch's longest sample lies, at each stratum's edge.
        depth = (count - size + 1) * self._arithmetic.least_of(size, _STRATA)
        place = stop - depth
        rank = place.astype(np.int64)
        below = self._sums[rank]
        sums = below + (place - rank) * (self._sums[rank + 1] - below)
        means = -np.diff(sums, axis=0) / np.maximum(np.diff(depth, axis=0), 1e-12)
        longest = (np.diff(_STRATA)[:, None] * means).sum(axis=0) / _STRATA[-1]
        padding: Array = count * longest - (self._sums[stop] - self._sums[start])
        return padding


def optimise_cuts(
    values: Array, caps: Array | int, count: int, arithmetic: Arithmetic = PORTABLE
) -> Cuts:
    """At most `count` buckets over ascending `values`.

    `caps` is the batch size, or under `max_tokens` the batch size at each rank.
    """
    step = caps if isinstance(caps, int) else 1
    if count == 1 or len(values) <= step:
        return Cuts(np.array([0.0, 1.0]), np.zeros(0, bool))
    padding = _ExpectedPadding(values, caps, arithmetic)
    grid = _grid(values, step, arithmetic)
    ranks, worth = _best_ranks(grid, padding, min(count, _MOST_OPTIMISED))
    if count > _MOST_OPTIMISED:
        worth *= (_MOST_OPTIMISED / count) ** 2
        ranks = _subdivide(ranks, padding, count)
    free = Cuts(ranks / len(values), np.ones(len(ranks) - 2, bool))

    def around(shift: float) -> Array:
        moved = free.ranks(values, step, np.arange(1, len(ranks) - 1) + shift)
        moved = np.clip(moved, ranks[:-2], ranks[2:])
        return padding(ranks[:-2], moved) + padding(moved, ranks[2:])

    rise = np.mean([around(shift) for shift in _TRIAL_SHIFTS], axis=0) - around(0.0)
    return Cuts(free.fractions, rise <= _PIN_ABOVE * worth)


def _grid(values: Array, step: int, arithmetic: Arithmetic) -> Array:
    """The ranks where a cut may go: all of them, or a few hundred likely ones."""
    total = len(values)
    if total <= _GRID * step:
        return np.append(np.arange(0, total, step), total)
    top = total - arithmetic.geomspace(1, total, _GRID // 16).astype(np.int64)
    fine = np.union1d(np.linspace(0, total - 1, 4 * _GRID).astype(np.int64), top)
    # With many buckets, the best density of cuts is the square root of the lengths' slope.
    density = np.sqrt(np.diff(values[fine].astype(np.float64)) * np.diff(fine))
    mass = np.concatenate([[0], np.cumsum(density)])
    likely = np.interp(np.linspace(0, mass[-1], _GRID * 5 // 8), mass, fine).astype(np.int64)
    even = np.linspace(0, total - 1, _GRID // 4).astype(np.int64)
    levels = np.linspace(values[0], values[-1], _GRID // 8).astype(values.dtype)
    run_starts = np.searchsorted(values, np.concatenate([values[likely], values[even], levels]))
    ranks = np.concatenate([[0], np.minimum(run_starts, total - 1), top])
    return np.append(np.unique(ranks // step * step), total)


def _best_ranks(grid: Array, padding: _ExpectedPadding, count: int) -> tuple[Array, float]:
    """The best cuts, by dynamic programming, and the padding that one more would save."""
    size = len(grid)
    costs = np.full((size, size), np.inf)  # [stop, start]
    pairs = np.array(np.tril_indices(size, -1))
    for stop, start in np.array_split(pairs, 1 + size**2 // 4096, axis=1):  # to stay in the cache
        costs[stop, start] = padding(grid[start], grid[stop])
    best = costs[:, 0]
    choices = []
    for _ in range(min(count, size - 1) - 1):
        totals = costs + best
        choices.append(totals.argmin(axis=1))
        best = totals[np.arange(size), choices[-1]]
    worth = best[-1] - (costs[-1] + best).min()
    path = [size - 1]
    for choice in reversed(choices):
        path.append(choice[path[-1]])
    return grid[[0, *reversed(path)]], max(worth, 0.0)


def _subdivide(ranks: Array, padding: _ExpectedPadding, count: int) -> Array:
    """Share `count` buckets equally among the given ones, with no bucket under one batch."""
    batches = np.diff(ranks) / padding.batch_size(ranks[:-1], ranks[1:])
    levels = np.concatenate([[0], np.sort(batches)])
    share = np.interp(count, np.minimum(levels[:, None], batches).sum(axis=1), levels)
    pieces = np.concatenate([[0], np.cumsum(np.minimum(batches, share))])
    places = np.linspace(0, pieces[-1], count + 1)
    return np.unique(np.rint(np.interp(places, pieces, ranks)).astype(np.int64))
