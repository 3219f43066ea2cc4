"""The ways to batch a buffer. Each lets about half of it go, and at the stream's end all."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planner import make_planner
from seqbatch._plan.planning import CostFunction

_BUCKETS = 64  # the buffer's contents change all the time, which keeps batch-mates fresh
_OLDEST = 8  # buffers' worth of samples; one that was read longer ago waits for no better bin


class Batching(Protocol):
    name: str  # in a state. It must change whenever the batches do.

    def release(
        self, lengths: list[Any], ages: Array, rng: Generator, is_last: bool
    ) -> list[list[int]]:
        """Batches of places in the buffer. An age is the samples read since, in buffers."""


class Buckets:
    def __init__(self, options: PlanOptions, cost: CostFunction) -> None:
        self.name = f"buckets-{_BUCKETS}"
        self._options = replace(options, num_buckets=_BUCKETS)
        self._cost = cost

    def release(
        self, lengths: list[Any], ages: Array, rng: Generator, is_last: bool
    ) -> list[list[int]]:
        planner = make_planner(as_lengths(lengths), self._options, cost=self._cost)
        drawn = planner.batcher.draw(rng, rng.random())
        count = len(drawn)
        if not is_last and count > 1 and drawn.sizes[-1] != self._options.batch_size:
            count -= 1  # the last may not be full yet
        chosen = rng.permutation(count)[: count if is_last else -(-count // 2)]
        return list(drawn.as_lists(chosen))


class Bins:
    name = "bins-1"

    def __init__(self, options: PlanOptions, cost: CostFunction) -> None:
        self._options = options
        self._cost = cost

    def release(
        self, lengths: list[Any], ages: Array, rng: Generator, is_last: bool
    ) -> list[list[int]]:
        table = as_lengths(lengths)
        if table.shape[1] > 1:
            raise ValueError(
                f"BinPackStream takes one length for each sample, but key gives {table.shape[1]}. "
                "Pass a function that gives their sum."
            )
        planner = make_planner(table, self._options, packed=True, cost=self._cost)
        drawn = planner.batcher.draw(rng, rng.random())
        chosen = rng.permutation(len(drawn))
        if not is_last:
            emptiest = planner.cost.of_batches(drawn).argmin()
            chosen = np.append(chosen[chosen != emptiest], emptiest)
            is_in_first_half = 2 * np.arange(len(chosen)) < len(chosen)
            is_old = np.maximum.reduceat(ages[drawn.indices], drawn.edges[:-1]) > _OLDEST
            chosen = chosen[is_in_first_half | is_old[chosen]]
        return list(drawn.as_lists(chosen))
