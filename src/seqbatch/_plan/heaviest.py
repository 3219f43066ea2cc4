"""Begin each epoch with the steps that need most memory, so that a lack of it shows at once."""

from dataclasses import replace

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.deal import Epoch
from seqbatch._plan.planner import Planner
from seqbatch._plan.schedule import Schedule


class HeaviestFirst:
    """Another schedule's steps, of which up to three are moved to the front."""

    def __init__(self, plain: Schedule) -> None:
        self.plain = plain
        self.planner = plain.planner
        self._latest: tuple[Epoch, Epoch] | None = None  # as it was given, and reordered

    def __len__(self) -> int:
        return len(self.plain)

    def epoch(self, number: int, done: Array | None = None) -> Epoch:
        epoch = self.plain.epoch(number, done)
        if not len(epoch):
            return epoch
        if self._latest is None or self._latest[0] is not epoch:
            tops = (size[epoch.table].max(axis=1).argmax() for size in _sizes(self.planner, epoch))
            first = list(dict.fromkeys(tops))
            table = np.concatenate([epoch.table[first], np.delete(epoch.table, first, axis=0)])
            self._latest = epoch, replace(epoch, table=table)
        return self._latest[1]


def in_the_other_order(schedule: Schedule) -> Schedule:
    """With the heaviest steps first if it has them anywhere, and the other way round."""
    return schedule.plain if isinstance(schedule, HeaviestFirst) else HeaviestFirst(schedule)


def _sizes(planner: Planner, epoch: Epoch) -> list[Array]:
    """What each batch's memory may grow with: its steps, their pairs, and its samples."""
    batches = epoch.batches
    counts = batches.sizes
    if epoch.widths is not None:
        widths = epoch.widths.astype(np.float64)
        return [counts * widths, counts * widths**2, counts]
    measure = batches.real_sizes if planner.cost.is_sum else batches.padded_sizes
    return [measure(planner.lengths), measure(planner.lengths.astype(np.float64) ** 2), counts]
