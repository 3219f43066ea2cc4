"""The trial as a whole: each repair in turn, and a refusal where none helps."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from seqbatch._base.messages import warn
from seqbatch._frameworks.torch_modules import is_sharded
from seqbatch._frameworks.transformers import Hooks
from seqbatch._hf.attention import call_by_groups
from seqbatch._hf.counts import count_rows
from seqbatch._hf.fields import collate_copies, is_causal, name_of
from seqbatch._hf.log import TrainingLog
from seqbatch._hf.metrics import BatchMetrics
from seqbatch._hf.rows import ByRows
from seqbatch._hf.trial import collating
from seqbatch._hf.trial.collating import Collators, makes_flat_batches
from seqbatch._hf.trial.examples import Examples
from seqbatch._hf.trial.leaks import Leaks, trying_rows
from seqbatch._hf.trial.loss import find_loss_shape, usual_shape
from seqbatch._hf.trial.packing import try_flat_rows
from seqbatch._hf.weights import LossShape, LossWeights

_log = logging.getLogger("seqbatch")


class Trial:
    """It ends with the repaired `collators`, the loss's `weights`, and the trainer's `hooks`."""

    def __init__(self, trainer: Any, collators: Collators, examples: Examples, exact: bool) -> None:
        self._trainer = trainer
        self._exact = exact
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            examples = examples.shortened()
        self._samples = examples.few
        collators = collating.with_one_start_token(trainer, collators, examples.few)
        self.collators, self._shifts = collating.with_next_token_labels(
            trainer, collators, examples.few
        )
        self.hooks: list[Hooks] = []
        find_shape = self._find_shape
        leaks = None
        if makes_flat_batches(self.collators.training, examples.few):
            self._pad_evaluation_on_the_right(examples)
            if try_flat_rows(trainer, self.collators.training, examples.rows, exact):
                find_shape = partial(call_by_groups, trainer, find_shape)
                self.hooks.append({"batch": partial(call_by_groups, trainer)})
        else:
            leaks = self._repair_by_collator(examples)
        shape = find_shape()
        if leaks is not None:
            self._repair_by_rows(leaks, shape)
        self.weights = LossWeights(trainer, shape, find_shape)
        self.hooks.append(self.weights.hooks())
        self.hooks.append(BatchMetrics(trainer, self.weights).hooks())
        # Last, so that the weights have connected the ranks.
        self.hooks.append(TrainingLog(trainer, self._rows_per_sample()).hooks())

    def _loss_of(self, find: Any) -> LossShape:
        shape: LossShape = find(self._trainer, self.collators.training, self._samples, self._shifts)
        return shape

    def _find_shape(self) -> LossShape:
        try:
            shape = self._loss_of(find_loss_shape)
        except Exception as error:
            self._allow_untried(error)
            return self._loss_of(usual_shape)
        if not shape.adds_up:
            warn(
                f"A sample's share of {name_of(self._trainer)}'s loss depends on the rest of its "
                "batch, as with a contrastive or an auxiliary loss, so every way of batching has "
                "another loss. Pass batch_size to keep the batches' size, and a larger "
                "bucket_size to mix their lengths more."
            )
        return shape

    def _allow_untried(self, error: Exception) -> None:
        """A sharded model may not run outside training. A language model's own loss is known."""
        trainer = self._trainer
        home = getattr(trainer.compute_loss, "__module__", "").partition(".")[0]
        is_stock = home in ("transformers", "trl") and trainer.compute_loss_func is None
        if self._exact and not (is_stock and is_causal(trainer.model)):
            raise ValueError(
                f"{name_of(trainer)} failed on a few training samples, with {error!r:.200}. Check "
                'that it can train on them, and that their labels are in a column named "labels". '
                "If the model can run only inside the training loop, pass exact=False. We then "
                "cannot check that batching leaves its results unchanged."
            ) from error
        _log.info("%s could not be tried (%.200r).", name_of(trainer), error)

    def _pad_evaluation_on_the_right(self, examples: Examples) -> None:
        """Beside flat training batches. A model that keeps those apart has no other leak."""
        own = self.collators.evaluation
        with suppress(Exception):  # evaluation will report its own errors
            right = Leaks(self._trainer, Collators(own, own), examples, None).likeliest
            self.collators = replace(self.collators, evaluation=right.evaluation)

    def _repair_by_collator(self, examples: Examples) -> Leaks | None:
        """It gives what is left for the rows route to repair."""
        leaks = Leaks(self._trainer, self.collators, examples, self._loss_of(usual_shape).items)
        try:
            repaired = leaks.by_collator()
        except Exception as error:
            self._allow_untried(error)
            repaired = leaks.likeliest
        self.collators = repaired or leaks.likeliest
        return leaks if repaired is None and self._exact else None

    def _repair_by_rows(self, leaks: Leaks, shape: LossShape) -> None:
        trainer = self._trainer
        name = name_of(trainer)
        try:
            _require_rows(trainer)
            self.collators = leaks.by_rows()
            rows = ByRows(trainer, shape.terms, leaks.unrelated)
            with trying_rows(trainer, rows):
                if shape.adds_up and not self._loss_of(find_loss_shape).adds_up:
                    raise ValueError("the samples' losses do not add up to the batch's")
        except Exception as error:
            raise ValueError(
                f"Padding changes what {name} or its loss gives a sample, and running each sample "
                f"alone cannot repair that here: {str(error).rstrip('.'):.300}. Pass exact=False "
                "to train on padded batches all the same, as Trainer does."
            ) from error
        _log.info(
            "Padding changes what %s gives a sample, so each sample is run without padding. That "
            "is slower on a GPU, and exact=False turns it off.",
            name,
        )
        self.hooks.append(rows.hooks())

    def _rows_per_sample(self) -> int:
        """Two, for a pair of answers."""
        with suppress(Exception):  # only the log needs it
            batch = collate_copies(self.collators.training, self._samples[:1])
            return int(count_rows({**batch, "position_ids": None})) or 1
        return 1


def _require_rows(trainer: Any) -> None:
    modules = list(trainer.model.modules())
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    has_zero_3 = trainer.is_deepspeed_enabled and getattr(plugin, "zero_stage", 3) == 3
    if trainer.is_fsdp_enabled or has_zero_3 or any(map(is_sharded, modules)):
        raise ValueError("its parameters are sharded, so all ranks must call it equally often")
    names = ("gradient_checkpointing", "activation_checkpointing")
    # A name that is being retired may warn when it is read.
    checkpoints = any(vars(owner).get(name) for owner in (trainer.args, *modules) for name in names)
    if checkpoints and any(hasattr(module, "running_mean") for module in modules):
        raise ValueError("its batch norm cannot see all the samples under gradient checkpointing")
