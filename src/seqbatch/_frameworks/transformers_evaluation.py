"""What we need of `Trainer`'s evaluation beyond its public interface, and how we patch it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from seqbatch._frameworks import transformers as patching
from seqbatch._frameworks.transformers import Overrides, Wrapper, temporarily

_LOADER_MAKERS = ("get_eval_dataloader", "get_test_dataloader")


def wrap_evaluation(trainer: Any, overrides: Overrides, make: Wrapper, loop: Wrapper) -> None:
    """Wrap the making of each loader, and the loop over it, unless the trainer has its own.

    Ranks that share one batch, as under tensor parallelism, and TPUs also keep their own.
    """
    methods = (*_LOADER_MAKERS, "_get_dataloader", "_get_eval_sampler", "evaluation_loop")
    if any(patching.is_overridden(trainer, name) for name in methods):
        return
    args = trainer.args
    if patching.data_parallel_size(trainer) == args.world_size and args.device.type != "xla":
        for name in _LOADER_MAKERS:
            overrides.wrap(name, make)
        overrides.wrap("evaluation_loop", loop)


@contextmanager
def taking_results(trainer: Any, loader: Any, step: Wrapper) -> Iterator[None]:
    """Meanwhile `step` wraps `prediction_step`, and the loop has nothing to gather.

    Callbacks are left with `loader`, the trainer's own, which is in dataset order.
    """
    with (
        temporarily(trainer, prediction_step=partial(step, trainer.prediction_step)),
        temporarily(trainer.args, include_for_metrics=[]),
    ):
        yield
    trainer.callback_handler.eval_dataloader = loader


@contextmanager
def on_own_batch(trainer: Any, count: Any) -> Iterator[None]:
    """Meanwhile, the loss is that of this rank's batch, and `count()` its `num_items_in_batch`."""

    def compute_loss(inner: Any, /, *arguments: Any, **options: Any) -> Any:
        if options.get("num_items_in_batch") is not None:
            options["num_items_in_batch"] = count()
        return inner(*arguments, **options)

    with (
        patching.as_whole_step(trainer),
        temporarily(trainer, compute_loss=partial(compute_loss, trainer.compute_loss)),
    ):
        yield
