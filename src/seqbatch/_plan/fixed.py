"""The schedule of fixed shapes: each full step has one of them on every rank."""

from bisect import bisect_right

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._base.messages import warn
from seqbatch._plan.batches import Batches
from seqbatch._plan.planner import Planner
from seqbatch._plan.schedule import Epoch, Schedule
from seqbatch._plan.widths import collated_widths, keep_one_for_each_rank, match_widths


class FixedSchedule(Schedule):
    """Samples are put in order of the narrowest shape that holds them, and that order is cut.

    So those that do not fill a step move up to the next width. What is left at the widest is the
    short step.
    """

    def __init__(self, planner: Planner, world_size: int) -> None:
        super().__init__(planner, world_size)
        shapes = planner.shapes or []
        self._counts, self._widths = np.array(shapes, np.int64).reshape(-1, 2).T
        self._step_sizes: list[int] = (self._counts * world_size).tolist()
        share_a_count = len(set(self._step_sizes)) < len(shapes)
        self._may_be_uneven = share_a_count and world_size > 1 and not planner.is_old
        lengths = planner.lengths[:, 0]
        self._sorted = np.argsort(lengths, kind="stable").astype(np.int32)
        if (eligible := planner.selection.eligible) is not None:
            self._sorted = self._sorted[eligible[self._sorted]]
        # In that order, where the samples that each shape holds end.
        ends = [bisect_right(self._sorted, width, key=lengths.item) for _, width in shapes]
        self._ends = np.array(ends, np.int64)
        steps, short = self._steps(self._ends, "in each epoch")
        self._length = sum(steps) + 1 if short else sum(steps)
        if planner.options.drop_last and not self._length:
            warn(
                "drop_last=True leaves no batch, as there are too few samples to fill one on each "
                "rank. Lower the caps, or leave drop_last out."
            )

    def __len__(self) -> int:
        return self._length

    def _steps(self, ends: Array, when: str | None) -> tuple[list[int], int]:
        """The full steps of each shape, and the samples in the short step."""
        if self.planner.options.drop_last:
            return _steps_for_any_samples(ends.tolist(), self._step_sizes), 0
        steps = []
        placed = 0
        for end, size in zip(ends.tolist(), self._step_sizes, strict=True):
            steps.append((end - placed) // size)
            placed += steps[-1] * size
        draws = int(ends.max(initial=0))
        short = draws - placed
        if when and short:
            self._warn_of_repeats(placed + self.planner.world_size, draws, when)
        return steps, short

    def _plan(self, number: int, done: Array | None) -> Epoch:
        options = self.planner.options
        rng = self.planner.random.order(number)
        swaps = self.planner.random.one_width(number)
        order = self._sorted.copy()
        ends = self._ends
        if done is not None:
            order, ends = _keep(order, ends, ~done[order])
        steps, short = self._steps(ends, None if done is None else "in the rest of this epoch")
        slots = np.cumsum(np.multiply(steps, self._step_sizes), dtype=np.int64)
        placed = int(slots.max(initial=0))
        if options.drop_last:
            is_kept = np.ones(len(order), bool)
            is_kept[rng.choice(len(order), len(order) - placed, replace=False)] = False
            if self._may_be_uneven:
                keep_one_for_each_rank(is_kept, ends, self.planner.world_size, swaps)
            order, ends = _keep(order, ends, is_kept)
        if options.shuffle:
            for of_one_width in np.split(order, ends)[:-1]:
                rng.shuffle(of_one_width)
            for shape in range(1, len(slots)):
                moved_up = ends[shape - 1] - slots[shape - 1]
                _scatter(rng, order[slots[shape - 1] : slots[shape]], moved_up)
        repeats = self.planner.world_size - short if short else 0
        if repeats > 0:
            order = np.concatenate([order, np.resize(rng.permutation(order), repeats)])
        if self._may_be_uneven:
            self._match_widths(order, slots, swaps)
        return self._cut(order, steps, len(order) - placed, rng)

    def _match_widths(self, order: Array, slots: Array, rng: Generator) -> None:
        """`slots` says where in `order` each shape's steps end."""
        edges = np.concatenate([[0], slots])
        for count in np.unique(self._counts):
            shapes = np.flatnonzero(self._counts == count)
            samples = order[edges[shapes[0]] : edges[shapes[-1] + 1]]
            if len(shapes) > 1 and len(samples):
                steps = samples.reshape(-1, self.planner.world_size, count)
                match_widths(steps, self._widths[shapes], self.planner.lengths[:, 0], rng)

    def _cut(self, order: Array, steps: list[int], short: int, rng: Generator) -> Epoch:
        world_size = self.planner.world_size
        shape_of = np.repeat(np.arange(len(steps)), np.multiply(steps, world_size).astype(np.int64))
        sizes = self._counts[shape_of]
        widths = self._widths[shape_of]
        if short:
            sizes = np.concatenate([sizes, (short + np.arange(world_size)[::-1]) // world_size])
            widths = np.concatenate([widths, np.full(world_size, self._widths[-1])])
        table = np.arange(len(sizes)).reshape(-1, world_size)
        if self.planner.options.shuffle:
            table[: sum(steps)] = table[rng.permutation(sum(steps))]
        else:
            table = table[::-1]  # the longest first
        batches = Batches(order, np.concatenate([[0], sizes.cumsum()]))
        if self._may_be_uneven:
            widths = collated_widths(self.planner.shapes or [], batches, self.planner.lengths[:, 0])
        return Epoch(batches, table, widths)


def _steps_for_any_samples(ends: list[int], step_sizes: list[int]) -> list[int]:
    """Full steps that hold all but a short step's samples, whichever those are.

    From the widest down, each shape gets enough for the samples that no narrower one holds.
    """
    total = max(ends, default=0)
    steps = [0] * len(ends)
    slots = 0
    for shape in reversed(range(len(ends))):
        unplaced = total - (ends[shape - 1] if shape else 0) - slots
        size = step_sizes[shape]
        steps[shape] = min(-(-max(unplaced, 0) // size), (total - slots) // size)
        slots += steps[shape] * size
    for shape, size in enumerate(step_sizes):  # too few for a narrow step may fill a wider one
        more = (total - slots) // size
        steps[shape] += more
        slots += more * size
    return steps


def _keep(order: Array, ends: Array, is_kept: Array) -> tuple[Array, Array]:
    return order[is_kept], ends - np.searchsorted(np.flatnonzero(~is_kept), ends)


def _scatter(rng: Generator, samples: Array, count: int) -> None:
    """Swap the first `count` to random places, so that they fill no batch by themselves."""
    count = min(count, len(samples))
    places = rng.choice(len(samples), count, replace=False)
    first = samples[:count].copy()
    vacated = np.setdiff1d(np.arange(count), places)
    samples[vacated] = samples[places[places >= count]]
    samples[places] = first
