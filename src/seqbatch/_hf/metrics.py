"""Make the metrics that a trainer takes of each batch right for batches of different sizes."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch

from seqbatch._frameworks.transformers import Hooks, temporarily, trl_metrics
from seqbatch._hf.counts import Repeat, count_rows
from seqbatch._hf.weights import LossWeights
from seqbatch._loading.ranks import Ranks


class BatchMetrics:
    def __init__(self, trainer: Any, weights: LossWeights) -> None:
        self._trainer = trainer
        self._weights = weights
        self._totals: dict[int, float] = {}  # the terms behind a list's one value, by its id
        self._lists: list[list[float]] = []

    def hooks(self) -> Hooks:
        return {"batch": self._step, "predict": self._step}

    def _step(self, inner: Any, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        accelerator = self._trainer.accelerator
        batch = inputs.copy() if isinstance(inputs, dict) else inputs  # a step may pop its labels
        gather = accelerator.gather
        if accelerator.num_processes > 1:
            gather = partial(_gather_any_sizes, gather, isinstance(inputs, Repeat))
        with temporarily(accelerator, gather=gather):
            result = inner(model, inputs, *arguments, **options)
        if (lists := trl_metrics(self._trainer)) is not None:
            terms = 0.0
            with suppress(Exception):  # as in predicting without labels
                count = self._weights.shape.terms or count_rows
                terms = 0.0 if isinstance(inputs, Repeat) else float(count(batch))
            self._merge(lists, float(Ranks(None).numbers([terms]).sum()))
        return result

    def _merge(self, lists: list[list[float]], terms: float) -> None:
        """Each list is left with one value, its weighted mean since the last log."""
        totals = {}
        for values in lists:
            earlier = self._totals.get(id(values))
            if earlier is None:
                totals[id(values)] = terms
                continue
            added = terms * (len(values) - 1)
            if added:
                values[0] = (values[0] * earlier + sum(values[1:]) * terms) / (earlier + added)
            del values[1:]
            totals[id(values)] = earlier + added
        self._totals = totals
        self._lists = lists  # so that no new list gets the id of one of these


def _gather_any_sizes(gather: Any, is_repeat: bool, value: Any) -> Any:
    """TRL gathers a reward for each sample, and the ranks have different numbers of those."""
    if not isinstance(value, torch.Tensor):
        return gather(value)
    if not value.ndim:
        return gather(torch.zeros_like(value) if is_repeat else value)
    value = value[:0] if is_repeat else value
    sizes = gather(torch.tensor([len(value)], device=value.device)).tolist()
    filler = value.new_zeros(max(sizes) - len(value), *value.shape[1:])
    parts = gather(torch.cat([value, filler])).unflatten(0, (len(sizes), -1))
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
