"""Epochs of plainly shuffled optimizer steps, each sorted and cut into micro-batches.

Steps are cut so that the slowest ranks take least time. A group is one micro-batch. A turn is the
groups that the ranks run at the same time, and lasts as long as its costliest. Several heuristics
are tried on all steps at once, and each step keeps its best result.

`costs` is (steps, samples), falling in each row. `cuts` is (steps, groups + 1), from 0 to samples.
"""

from itertools import pairwise

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, warn
from seqbatch._plan.arithmetic import Arithmetic
from seqbatch._plan.batches import Batches, even_edges
from seqbatch._plan.planner import Planner
from seqbatch._plan.schedule import Epoch, Schedule

_AT_ONCE = 1 << 17  # samples
_POWERS = (3, 1, 1)  # of all groups' costs; 1 pads least
_POWERS_IN_TURNS = (4, 8, 24)  # high ones even out the groups that run together
_NEARBY = np.arange(-3, 4)
_MOST_ROUNDS = 4


class StepSchedule(Schedule):
    """The planner's `batch_size` is the step's size."""

    def __init__(self, planner: Planner, world_size: int) -> None:
        super().__init__(planner, world_size)
        micro_batches = planner.options.micro_batches or 1
        self._micro_batches = micro_batches
        self._size = planner.options.batch_size or 1
        samples = len(planner.lengths)
        least = world_size * micro_batches
        if self._size < least or (samples < least and not planner.options.drop_last):
            what = f"step_size={self._size}" if self._size < least else counted(samples, "sample")
            raise ValueError(
                f"{what} cannot fill micro_batches={micro_batches} on "
                f"{counted(world_size, 'rank')}, which takes {least} samples. Use more samples in "
                "a step, or fewer micro-batches."
            )
        self._kept = samples
        if planner.options.drop_last:
            self._kept -= samples % self._size
        if not self._kept:
            warn("drop_last=True leaves no step, as there are fewer samples than step_size.")

    def __len__(self) -> int:
        whole, rest = divmod(self._kept, self._size)
        least = self.planner.world_size * self._micro_batches
        steps = whole + 1 if rest >= least else whole
        return steps * self._micro_batches

    def _plan(self, number: int, done: Array | None) -> Epoch:
        planner = self.planner
        world_size = self.planner.world_size
        order = np.arange(len(planner.lengths), dtype=np.int32)
        if planner.options.shuffle:
            order = planner.random.order(number).permutation(order)
        steps = Batches(order[: self._kept], even_edges(np.array([0, self._kept]), self._size))
        steps = self._join_small(steps if done is None else steps.only(~done[steps.indices]))
        indices = steps.indices
        edges = [np.zeros(1, np.int64)]
        tables = []
        runs = np.union1d([0, len(steps)], np.flatnonzero(np.diff(steps.sizes)) + 1)
        for first, stop in pairwise(runs.tolist()):
            size = int(steps.edges[first + 1] - steps.edges[first])
            count = 1 + _AT_ONCE // size
            for start in range(first, stop, count):
                starts = steps.edges[start : min(start + count, stop)]
                some = indices[starts[0] : starts[-1] + size].reshape(-1, size)
                cuts, table = self._cut(some)
                tables.append(table + sum(map(len, edges)) - 1)
                edges.append((starts[:, None] + cuts[:, 1:]).ravel())
        table = np.concatenate([np.zeros((0, world_size), np.int64), *tables])
        return Epoch(Batches(indices, np.concatenate(edges)), table)

    def _join_small(self, steps: Batches) -> Batches:
        """A step that cannot fill its micro-batches joins the one before, or else the next."""
        world_size = self.planner.world_size
        total = len(steps.indices)
        are_full = steps.sizes >= world_size * self._micro_batches
        if 0 < total < world_size:  # all that a resume on more ranks has left
            self._warn_of_repeats(world_size, total, "in the rest of this epoch")
            return Batches(np.resize(steps.indices, world_size), np.array([0, world_size]))
        starts = steps.edges[:-1][are_full][1:]
        return Batches(steps.indices, np.unique([0, *starts, total]))

    def _cut(self, steps: Array) -> tuple[Array, Array]:
        """Sorts each step in place. Gives its cuts, and a table of its batches from 0."""
        world_size = self.planner.world_size
        count, size = steps.shape
        costs = self.planner.cost.of_samples(steps.ravel()).reshape(steps.shape)
        order = np.argsort(-costs, axis=1, kind="stable")
        steps[:] = np.take_along_axis(steps, order, 1)
        costs = np.take_along_axis(costs, order, 1)
        groups = min(self._micro_batches, size // world_size) * world_size
        arithmetic = self.planner.arithmetic
        cuts = _cut_steps(costs, groups, world_size, arithmetic)
        # Batches of like cost go together, to the ranks in turn and back.
        table = arithmetic.argsort(-_group_costs(costs, cuts)).reshape(count, -1, world_size)
        table[:, 1::2] = table[:, 1::2, ::-1]
        return cuts, (table + groups * np.arange(count)[:, None, None]).reshape(-1, world_size)


def _cut_steps(costs: Array, groups: int, world_size: int, arithmetic: Arithmetic) -> Array:
    costs = np.maximum(costs / np.maximum(costs[:, :1], 1e-300), 1e-9)
    cuts = _least_maximum(costs, groups)
    best = cuts
    if groups in (world_size, costs.shape[1]):
        return best

    def better(one: Array, other: Array) -> Array:
        is_first = _slowest(costs, one, world_size) < _slowest(costs, other, world_size)
        return np.where(is_first[:, None], one, other)

    for power in _POWERS:
        cuts = _least_sum(costs, cuts, power, np.ones(cuts.shape), arithmetic)
        best = better(cuts, best)
    if world_size == 1:
        return best
    # One very long sample makes its turn long anyway, so the others in that turn can fill up.
    filled = _least_maximum(costs, groups, first_turn=world_size)
    for start in (filled, cuts):
        cuts = start
        best = better(cuts, best)
        for power in _POWERS_IN_TURNS:
            turns = _turn_costs(costs, cuts, world_size, power, arithmetic)
            factors = arithmetic.inverse_power(turns, power - 1)
            cuts = _least_sum(costs, cuts, power, factors, arithmetic)
            best = better(cuts, best)
    return _move_single_cuts(costs, best, world_size)


def _group_costs(costs: Array, cuts: Array) -> Array:
    return np.asarray(np.diff(cuts) * np.take_along_axis(costs, cuts[:, :-1], 1))


def _slowest(costs: Array, cuts: Array, world_size: int) -> Array:
    """Groups of like cost run together, and each turn lasts as long as its costliest."""
    return np.asarray(np.sort(_group_costs(costs, cuts))[:, ::-world_size].sum(axis=1))


def _turn_costs(
    costs: Array, cuts: Array, world_size: int, power: int, arithmetic: Arithmetic
) -> Array:
    """For each group, the norm of those that run with it, which is near the costliest one's."""
    own = _group_costs(costs, cuts)
    order = arithmetic.argsort(own)
    turns = np.take_along_axis(own, order, 1).reshape(len(own), -1, world_size)
    np.put_along_axis(own, order, arithmetic.norm(turns, power).repeat(world_size, 1), 1)
    return own


def _least_maximum(costs: Array, groups: int, first_turn: int = 0) -> Array:
    """The cuts that minimise the costliest group, by bisection on a limit.

    The first `first_turn` groups may cost as much as the longest sample, which is 1.
    """
    count, size = costs.shape
    rows = np.arange(len(costs))

    def cut(limit: Array) -> Array:
        cuts = np.zeros((groups + 1, count), np.int64)
        for group in range(groups):
            own = np.maximum(limit, 1) if group < first_turn else limit
            room = (own / costs[rows, cuts[group]]).astype(np.int64).clip(1)
            cuts[group + 1] = np.minimum(cuts[group] + room, size - groups + group + 1)
        return cuts.T

    low = costs[:, min(first_turn, size - 1)]
    high = np.full(count, size / groups + 1)
    for _ in range(16):
        middle = np.sqrt(low * high)
        fits = cut(middle)[:, -1] == size
        low = np.where(fits, low, middle)
        high = np.where(fits, middle, high)
    return cut(high)


def _least_sum(
    costs: Array, cuts: Array, power: int, factors: Array, arithmetic: Arithmetic
) -> Array:
    """Minimise Σ factor × cost ** power, by dynamic programming on finer grids around the cuts."""
    size = costs.shape[1]
    groups = cuts.shape[1] - 1
    weights = arithmetic.whole_power(costs, power)
    sizes = arithmetic.whole_power(np.arange(size + 1.0), power)
    sizes[0] = np.inf  # no group is empty
    strides = [1 << shift for shift in range((size // groups // 2).bit_length(), -1, -1)]
    rows = np.arange(len(costs))
    for stride in strides:
        places = (cuts[:, :, None] + stride * _NEARBY).clip(1, size - 1)
        places[:, 0] = 0
        places[:, -1] = size
        totals = np.zeros(places[:, 0].shape)
        choices = []
        for group in range(groups):
            starts = places[:, group]
            stops = places[:, group + 1]
            options = sizes.take(stops[:, :, None] - starts[:, None], mode="clip")
            options *= (np.take_along_axis(weights, starts, 1) * factors[:, group, None])[:, None]
            options += totals[:, None]
            choices.append(options.argmin(axis=2))
            totals = np.take_along_axis(options, choices[-1][..., None], 2)[..., 0]
        cuts = cuts.copy()
        chosen = np.zeros(len(costs), np.int64)
        for group in range(groups - 1, 0, -1):
            chosen = choices[group][rows, chosen]
            cuts[:, group] = places[rows, group, chosen]
    return cuts


def _move_single_cuts(costs: Array, cuts: Array, world_size: int) -> Array:
    rows = np.arange(len(costs))  # those that gained in the last round
    for _ in range(_MOST_ROUNDS):
        some = cuts[rows]
        own = costs[rows]
        first = _slowest(own, some, world_size)
        least = first
        for place in range(1, cuts.shape[1] - 1):
            for move in (-1, 1):
                moved = some.copy()
                leaves_no_empty_group = some[:, place] + move != some[:, place + move]
                moved[leaves_no_empty_group, place] += move
                time = _slowest(own, moved, world_size)
                some = np.where((time < least)[:, None], moved, some)
                least = np.minimum(time, least)
        cuts[rows] = some
        rows = rows[least < first]
    return cuts
