"""Where `Trainer`'s loop begins after a checkpoint, which it works out from its count of steps."""

import math
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from seqbatch._frameworks.transformers import Overrides, require, temporarily


class Start(NamedTuple):
    epoch: int
    left: int | None = None  # the batches that the loader will give of it; None for all


def skipping_by(trainer: Any, resume: Any) -> AbstractContextManager[None]:
    """Meanwhile, Trainer calls `resume(loader, batches)` where it would skip that many batches."""
    if hasattr(trainer, "get_resumed_dataloader"):
        return temporarily(trainer, get_resumed_dataloader=resume)
    # The last release for Python 3.10 has no such method, and calls a function of its module.
    module = sys.modules["transformers.trainer"]
    require(module, "skip_first_batches")
    return temporarily(module, skip_first_batches=resume)


def choose_start(trainer: Any, overrides: Overrides, find: Callable[..., Start | None]) -> None:
    """In each run, `find(state, batches)` says where the loop begins, or None leaves it to Trainer.

    It gets the checkpoint's `TrainerState` or None, and the number of batches in a whole epoch.
    """

    def loop(inner: Any, *arguments: Any, **options: Any) -> Any:
        state = _saved_state(options.get("resume_from_checkpoint"))
        own = trainer.set_initial_training_values

        def count_steps(args: Any, loader: Any, *others: Any) -> Any:
            values = own(args, loader, *others)
            if (start := find(state, len(loader))) is None:
                return values
            stack.enter_context(skipping_by(trainer, lambda loader, _: loader))
            return _move_start(trainer, stack, start, state.global_step, len(loader), values)

        with temporarily(trainer, set_initial_training_values=count_steps), ExitStack() as stack:
            return inner(*arguments, **options)

    overrides.wrap("_inner_training_loop", loop)


def _saved_state(checkpoint: Any) -> Any:
    from transformers import TrainerState

    if checkpoint is None or not (path := Path(checkpoint, "trainer_state.json")).is_file():
        return None
    return TrainerState.load_from_json(str(path))


def _move_start(
    trainer: Any, stack: ExitStack, start: Start, steps_done: int, batches: int, values: Any
) -> Any:
    """`values` are those of `set_initial_training_values`, which this gives back corrected."""
    epochs, per_epoch, *others, max_steps = values
    accumulate = trainer.args.gradient_accumulation_steps
    left = batches if start.left is None else start.left
    steps_left = math.ceil(left / accumulate)
    # Trainer numbers an epoch's batches. It is told that those before ours were whole steps.
    skipped = 0 if start.left is None else max(per_epoch - steps_left, 1)
    if steps_done == start.epoch * per_epoch + skipped and skipped * accumulate + left == batches:
        return values

    if not hasattr(trainer, "_init_training_state"):
        raise RuntimeError(
            "The checkpoint's epochs had another number of steps, as under another cap or on other "
            "ranks, and this release of transformers cannot go on from there. Upgrade it, or "
            "resume as the checkpoint was saved."
        )
    own_state = trainer._init_training_state
    own_epoch = require(trainer, "_run_epoch")

    def load_state(*arguments: Any, **options: Any) -> tuple[int, int]:
        own_state(*arguments, **options)
        return start.epoch, skipped * accumulate

    def run_epoch(**options: Any) -> Any:
        if options["epoch"] == start.epoch:
            options["steps_in_epoch"] = skipped * accumulate + left
            options["num_update_steps_per_epoch"] = skipped + steps_left
        return own_epoch(**options)

    stack.enter_context(temporarily(trainer, _init_training_state=load_state, _run_epoch=run_epoch))
    at_end_of_epoch = steps_done + steps_left
    if trainer.args.max_steps > 0:
        epochs = start.epoch + 1 + math.ceil(max(max_steps - at_end_of_epoch, 0) / per_epoch)
    else:
        max_steps += at_end_of_epoch - (start.epoch + 1) * per_epoch
    return epochs, per_epoch, *others, max_steps
