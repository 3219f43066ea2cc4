"""All that a pass over a stream depends on, but its epoch."""

from dataclasses import dataclass
from functools import cached_property

from seqbatch._loading.streams.batching import Batching
from seqbatch._loading.streams.source import Source
from seqbatch._loading.streams.state import Identity
from seqbatch._plan.options import PlanOptions
from seqbatch._plan.planning import CostFunction
from seqbatch._samples.scan.measure import Measurer


@dataclass(frozen=True)
class StreamConfig:
    source: Source
    batching: Batching
    options: PlanOptions
    measurer: Measurer
    buffer_size: int
    cost: CostFunction
    splits: bool  # a sample over the cap, in place of `options.oversize`

    @property
    def oversize(self) -> str:
        return "split" if self.splits else self.options.oversize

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
        return Identity(self.batching.name, settings)
