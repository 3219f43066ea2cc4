"""Epochs of plainly shuffled optimizer steps, each sorted and cut into micro-batches."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, warn
from seqbatch._plan.batches import Batches, even_edges
from seqbatch._plan.deal import Epoch
from seqbatch._plan.planner import Planner
from seqbatch._plan.schedule import LatestEpoch, warn_of_repeats
from seqbatch._plan.step_cuts import cut_steps, group_costs

_AT_ONCE = 1 << 17  # samples


class StepSchedule:
    """The planner's `batch_size` is the step's size."""

    def __init__(self, planner: Planner, world_size: int, micro_batches: int) -> None:
        self.planner = replace(planner, world_size=world_size)
        self._latest = LatestEpoch(planner.options.shuffle)
        self._micro_batches = micro_batches
        self._size = planner.options.batch_size or 1
        samples = len(planner.lengths)
        least = world_size * micro_batches
        if self._size < least or (samples < least and not planner.options.drop_last):
            what = f"step_size={self._size}" if self._size < least else counted(samples, "sample")
            raise ValueError(
                f"{what} cannot fill micro_batches={micro_batches} on "
                f"{counted(world_size, 'rank')}, which takes {least}. Use more samples in a step, "
                "or fewer micro-batches."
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

    def epoch(self, number: int, done: Array | None = None) -> Epoch:
        return self._latest.get(number, done, self._plan)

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
            warn_of_repeats(self.planner, world_size, total, "in the rest of this epoch")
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
        cuts = cut_steps(costs, groups, world_size)
        # Batches of like cost go together, to the ranks in turn and back.
        table = np.argsort(-group_costs(costs, cuts), axis=1).reshape(count, -1, world_size)
        table[:, 1::2] = table[:, 1::2, ::-1]
        return cuts, (table + groups * np.arange(count)[:, None, None]).reshape(-1, world_size)
