"""Draw batches, bring them to `len`, and deal them to the ranks."""

from functools import cached_property

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._base.messages import warn
from seqbatch._plan.batches import Batches
from seqbatch._plan.drawn.apart import separate
from seqbatch._plan.drawn.draw import Attempt, BatchCount, count_batches, draw
from seqbatch._plan.drawn.fit import fit_epoch, fit_rest
from seqbatch._plan.drawn.resize import even_out, split_to
from seqbatch._plan.planner import Planner
from seqbatch._plan.schedule import Epoch, Schedule


class DrawnSchedule(Schedule):
    def __init__(self, planner: Planner, world_size: int) -> None:
        super().__init__(planner, world_size)
        self._first_epoch: Batches | None = None  # as counting has drawn it already
        self._has_warned_of_sets = False

    def __len__(self) -> int:
        return self._target.count // self.planner.world_size

    def _plan(self, number: int, done: Array | None) -> Epoch:
        planner = self.planner
        target = self._target
        if done is None:
            first = None if number else self._first_epoch
            self._first_epoch = None
            return self._finish(number, fit_epoch(planner, target, number, first), target.count)
        left = planner.selection.left(number, done)
        batches = fit_rest(planner, target, number, left)
        count = planner.whole_steps(len(batches))
        given = max(count, len(batches.indices))
        self._warn_of_repeats(given, planner.selection.total(left), "in the rest of this epoch")
        return self._finish(number, batches, count)

    @cached_property
    def _target(self) -> BatchCount:
        self._first_epoch = draw(self.planner, Attempt(0))
        target = count_batches(self.planner, self._first_epoch)
        if target.count == 0 and self.planner.options.drop_last:
            warn(
                "drop_last=True leaves no batch, as there are too few samples to fill one on each "
                "rank. Lower batch_size or min_batch_size, or leave drop_last out."
            )
        self._warn_of_repeats(target.count, self.planner.epoch_size, "in each epoch")
        return target

    def _finish(self, number: int, batches: Batches, count: int) -> Epoch:
        planner = self.planner
        rng = planner.random.order(number)
        batches = split_to(planner, batches, count, rng)
        if (evened := even_out(planner, batches)) is not None:
            batches = split_to(planner, evened, count, rng)
        batches, crowded = separate(
            planner, planner.minimum.top_up(batches), planner.random.apart_at_last(number)
        )
        if crowded and not self._has_warned_of_sets:
            self._has_warned_of_sets = True
            what = (
                "copies of one sample" if planner.sets is None else "draws with one keep_apart id"
            )
            warn(
                f"{crowded:,} {what} are too many to be sure of keeping them apart in an epoch of "
                f"{count:,} batches, so they are spread as evenly as can be. Use smaller batches, "
                "flatter weights or fewer boundaries."
            )
        return _deal(planner, batches, rng)


def _deal(planner: Planner, batches: Batches, rng: Generator) -> Epoch:
    """Give each rank a batch at each step, of about the same cost."""
    if not planner.options.shuffle:
        return Epoch(batches, np.arange(len(batches)).reshape(-1, planner.world_size))
    order = rng.permutation(len(batches))
    if planner.world_size == 1:
        return Epoch(batches, order.reshape(-1, 1))
    # A step lasts as long as its costliest batch, so batches of like cost go together.
    order = order[np.argsort(planner.cost.of_batches(batches)[order], kind="stable")]
    table = rng.permuted(order.reshape(-1, planner.world_size), axis=1)
    return Epoch(batches, table[rng.permutation(len(table))])
