"""Put the share of padding, and the true number of samples, into a trainer's log."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._frameworks.transformers import Hooks, data_parallel_size
from seqbatch._hf.counts import Repeat, count_rows, count_slots
from seqbatch._loading.ranks import Ranks, has_host_group


class TrainingLog:
    def __init__(self, trainer: Any, rows_per_sample: int) -> None:
        self._trainer = trainer
        self._rows_per_sample = rows_per_sample
        self._begin()

    def hooks(self) -> Hooks:
        return {"run": self._run, "step": self._step, "log": self._log}

    def _begin(self) -> None:
        self._rows = 0.0  # in this run, on the mean rank
        self._real = 0.0  # steps of the inputs since the last log
        self._slots = 0.0  # the same, with the padding
        self._unanswered: Callable[[], Array] | None = None  # the ranks' counts of the last step

    def _run(self, inner: Any) -> Any:
        if self._trainer.is_in_train:
            self._begin()
        return inner()

    def _step(self, inner: Any, *arguments: Any, **options: Any) -> Any:
        batches, items = inner(*arguments, **options)
        if batches:
            self._settle()
            counts = np.zeros(3)
            for batch in (one for one in batches if not isinstance(one, Repeat)):
                with suppress(Exception):  # a batch that we cannot count is left out of the log
                    counts += [float(n) for n in (count_rows(batch), *count_slots(batch))]
            # The ranks exchange counts here and not in `log`, which a user may call on one rank.
            # A log line is no reason to connect them, so without weights this rank stands for all.
            is_connected = has_host_group()
            self._unanswered = Ranks(None).post([*counts]) if is_connected else lambda: counts[None]
        return batches, items

    def _settle(self) -> None:
        if self._unanswered is not None:
            rows, real, slots = self._unanswered().mean(axis=0).tolist()
            self._unanswered = None
            self._rows += rows
            self._real += real
            self._slots += slots

    def _log(self, inner: Any, logs: dict[str, float], *arguments: Any, **options: Any) -> Any:
        with suppress(Exception):  # no log line is worth a run
            self._add_to(logs)
        return inner(logs, *arguments, **options)

    def _add_to(self, logs: dict[str, float]) -> None:
        self._settle()
        if self._slots and logs.keys() & {"learning_rate", "train_runtime"}:
            logs["padding"] = 1 - self._real / self._slots
            self._real = 0.0
            self._slots = 0.0
        if "train_samples_per_second" in logs and logs.get("train_runtime"):
            samples = self._rows * data_parallel_size(self._trainer) / self._rows_per_sample
            logs["train_samples_per_second"] = round(samples / logs["train_runtime"], 3)
