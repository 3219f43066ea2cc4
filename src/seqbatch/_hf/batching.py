"""What `batch_by_length` was asked for, and how `auto_find_batch_size` lowers it."""

import math
from dataclasses import dataclass, replace
from typing import Any

from seqbatch._frameworks.transformers import Overrides, tried_batch_size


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
