"""Make the means that Lightning logs over several ranks exact.

Lightning rounds the ranks' mean count of samples down unless the count is a float, and the ranks'
batches differ in size. It also cannot know that a batch only fills a step on a rank that has none.
"""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from torchmetrics import Metric

from seqbatch._base.arguments import Array
from seqbatch._frameworks.lightning import is_summed
from seqbatch._loading.loops.even_steps import EvenSteps
from seqbatch._loading.parts import own_part
from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.samplers.run import Run


class ExactMeans:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._is_repeat = False
        self._metrics: list[tuple[Metric, dict[str, Any]]] = []  # as they were before a repeat
        self._shares: tuple[Run, Array] | None = None

    def log(self, update: Callable[..., None], key: str, value: Any, batch_size: float) -> None:
        if not self._is_repeat:
            update(key, value, float(batch_size))
        else:  # it is still logged, as that may be a collective
            update(key, value * 0 if is_summed(self._trainer, key) else value, 0.0)

    def begin_batch(self, loader: Any, number: int) -> None:
        self._is_repeat = self._repeats(loader, number)
        modules = self._trainer.lightning_module.modules() if self._is_repeat else ()
        metrics = (module for module in modules if isinstance(module, Metric))
        self._metrics = [(metric, copy.deepcopy(metric.metric_state)) for metric in metrics]

    def end_batch(self) -> None:
        self._is_repeat = False
        for metric, state in self._metrics:
            for name, value in state.items():
                setattr(metric, name, value)

    def _repeats(self, loader: Any, number: int) -> bool:
        if isinstance(loader, EvenSteps):
            return number >= loader._new_batches
        sampler = own_part(loader)
        if not isinstance(sampler, EpochSampler) or sampler._planner.is_weighted:
            return False
        if (current := sampler._cursor.current) is None:
            return False
        if self._shares is None or self._shares[0] is not current.run:
            self._shares = current.run, _repeated_shares(current.run, sampler._place()[0].rank)
        # Slicing, as Lightning goes on counting where it restarts in the middle of a validation.
        return bool(self._shares[1][number : number + 1].any())


def _repeated_shares(run: Run, rank: int) -> Array:
    """For each of that rank's batches, 1 if its samples are there only to fill a step, else 0."""
    batches = run.epoch.batches
    is_repeat = np.ones(len(batches.indices))
    is_repeat[np.unique(batches.indices, return_index=True)[1]] = 0
    shares: Array = np.add.reduceat(is_repeat, batches.edges[:-1]) / batches.sizes
    if (shares % 1).any():
        raise ValueError(
            "This sampler repeats samples to reach min_batch_size on every rank, so the logged "
            "means would count them twice. Leave min_batch_size out for validation and tests."
        )
    return shares[run.epoch.table[run.start :, rank]]
