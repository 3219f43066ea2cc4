"""The cap of `batch_by_length`: its default, and how `auto_find_batch_size` lowers it."""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

from seqbatch._base.arguments import Array, require_int
from seqbatch._frameworks.transformers import Overrides, tried_batch_size
from seqbatch._loading.samplers.samplers import BinPackSampler, BucketSampler
from seqbatch._plan.planning import make_schedule

_ROUNDS = 4  # of planning, to find the default cap
_TOLERANCE = 1.02  # of its number of steps


@dataclass(frozen=True)
class Batching:
    max_tokens: Any
    packed: bool
    options: dict[str, Any]  # for the sampler or the stream

    @property
    def cap(self) -> float | None:
        """The cap on the inputs' tokens, or else on the labels'."""
        caps = self.max_tokens if hasattr(self.max_tokens, "__len__") else [self.max_tokens]
        return next((cap for cap in caps if cap is not None), None)

    def sampler(self, lengths: Array) -> Any:
        kind: Any = BinPackSampler if self.packed else BucketSampler
        return kind(lengths, max_tokens=self.max_tokens, **self.options)

    def with_a_cap(self, trainer: Any, lengths: Array, unit: str) -> "Batching":
        """If it has none, with one that gives about as many steps as the trainer's batch size."""
        log = logging.getLogger("seqbatch").info
        if self.max_tokens is None and self.options.get("batch_size") is None:
            size = trainer.args.per_device_train_batch_size
            cap = self._cap_like(size, lengths)
            log("batch_by_length takes max_tokens=%s, in place of a batch size of %d.", cap, size)
            return replace(self, max_tokens=cap).with_a_cap(trainer, lengths, unit)
        if self.max_tokens is not None and self.options.get("cost") is None:
            log("max_tokens=%s counts %s.", self.max_tokens, unit)
        return self

    def _cap_like(self, batch_size: int, lengths: Array) -> float:
        """It begins with what a batch of that size holds, and grows to make room for padding."""
        alike: dict[str, Any] = {"cost": self.options.get("cost")}
        costs = BucketSampler(lengths, 1, **alike)._planner.cost.table
        fewest = require_int("min_batch_size", self.options.get("min_batch_size", 1))
        least = costs.max().item() * fewest
        cap = max(math.ceil(costs.mean(axis=0).max() * batch_size), least, 1)
        wanted = math.ceil(len(costs) / batch_size)
        for _ in range(_ROUNDS):
            planner = Batching(cap, self.packed, alike).sampler(lengths)._planner
            excess = make_schedule(planner, 1).steps_of(0) / wanted
            if excess <= _TOLERANCE:
                break
            cap = math.ceil(cap * excess)
        return cap

    def let_trainer_lower(self, trainer: Any, overrides: Overrides) -> None:
        """The cap stands in for the batch size, which falls by a tenth at each lack of memory."""
        if trainer.args.auto_find_batch_size and self.cap is not None:
            overrides.start_batch_size_at(math.ceil(self.cap))

    def as_lowered(self, trainer: Any) -> "Batching":
        """With the cap that `auto_find_batch_size` has lowered it to, if it has."""
        if not trainer.args.auto_find_batch_size or self.cap is None:
            return self
        size = tried_batch_size(trainer)
        # A checkpoint of release 0.2.0 has the trainer's own batch size there.
        if size >= self.cap or size == trainer.args.train_batch_size:
            return self
        max_tokens: Any = size
        if hasattr(self.max_tokens, "__len__"):
            max_tokens = tuple(cap and cap * size / self.cap for cap in self.max_tokens)
        options = dict(self.options)
        if options.get("oversize", "error") == "error" and options.get("shapes") is None:
            options["oversize"] = "alone"  # a sample that was within the cap may no longer be
        return replace(self, max_tokens=max_tokens, options=options)
