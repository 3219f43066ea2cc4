"""How a stream batches its buffer: it lets about half of it go, and at the stream's end all."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._loading.streams.source import Source
from seqbatch._loading.streams.state import Identity
from seqbatch._plan.arithmetic import NATIVE
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planner import make_planner
from seqbatch._plan.planning import CostFunction

_BUCKETS = 64  # the buffer's contents change all the time, which keeps batch-mates fresh
_OLDEST = 8  # buffers' worth of samples; one that was read longer ago waits for no better bin


@dataclass(frozen=True)
class Batching:
    """All that a pass over a stream depends on, but its epoch."""

    source: Source
    options: PlanOptions
    oversize: str  # that of `options`, or "split"
    buffer_size: int
    cost: CostFunction
    fills_bins: bool

    @cached_property
    def identity(self) -> Identity:
        options = self.options
        budgets = options.max_tokens and [cap and float(cap) for cap in options.max_tokens]
        settings = (
            f"batch_size={options.batch_size}, max_tokens={budgets}, oversize={self.oversize}, "
            f"buffer_size={self.buffer_size}, seed={options.seed}"
        )
        if self.cost is not None:
            settings += ", and a cost"
        # The planner's name must change whenever its batches do.
        return Identity("bins-1" if self.fills_bins else f"buckets-{_BUCKETS}", settings)

    def release(
        self, lengths: list[Any], ages: Array, rng: Generator, is_last: bool
    ) -> list[list[int]]:
        """Batches of places in the buffer. An age is the samples read since, in buffers."""
        if self.fills_bins:
            return self._bins(as_lengths(lengths), ages, rng, is_last)
        return self._buckets(as_lengths(lengths), rng, is_last)

    def _buckets(self, lengths: Array, rng: Generator, is_last: bool) -> list[list[int]]:
        options = replace(self.options, num_buckets=_BUCKETS)
        # No other process has to agree with these batches, and stored states were made so.
        planner = make_planner(lengths, options, cost=self.cost, arithmetic=NATIVE)
        drawn = planner.batcher.draw(rng, rng.random())
        count = len(drawn)
        if not is_last and count > 1 and drawn.sizes[-1] != self.options.batch_size:
            count -= 1  # the last may not be full yet
        chosen = rng.permutation(count)[: count if is_last else -(-count // 2)]
        return list(drawn.as_lists(chosen))

    def _bins(self, lengths: Array, ages: Array, rng: Generator, is_last: bool) -> list[list[int]]:
        if lengths.shape[1] > 1:
            raise ValueError(
                "BinPackStream takes one length for each sample, but key gives "
                f"{lengths.shape[1]}. Pass a function that gives their sum."
            )
        planner = make_planner(lengths, self.options, packed=True, cost=self.cost)
        drawn = planner.batcher.draw(rng, rng.random())
        chosen = rng.permutation(len(drawn))
        if not is_last:
            emptiest = planner.cost.of_batches(drawn).argmin()
            chosen = np.append(chosen[chosen != emptiest], emptiest)
            is_in_first_half = 2 * np.arange(len(chosen)) < len(chosen)
            is_old = np.maximum.reduceat(ages[drawn.indices], drawn.edges[:-1]) > _OLDEST
            chosen = chosen[is_in_first_half | is_old[chosen]]
        return list(drawn.as_lists(chosen))
