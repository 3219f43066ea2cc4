"""Lightning's loops, under either of its package names: their counts, loaders and checkpoints."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from seqbatch._frameworks.dataloader import Call, callers, nearest, relying_on

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_LOOPS = {"validate": "validate_loop", "test": "test_loop"}

NOT_RESUMABLE = "You're resuming from a checkpoint that ended before the epoch ended"


def _nearest(calls: list[Call], class_path: str) -> Any:
    found = (nearest(calls, package, class_path) for package in _PACKAGES)
    return next((owner for owner in found if owner is not None), None)


@relying_on("lightning")
def fitting_trainer(ours: object) -> Any:
    """The trainer whose `fit` is calling a sampler or a loader, or None."""
    loop = _nearest(callers(ours), "loops._FitLoop")
    return loop and loop.trainer


@relying_on("lightning")
def is_predicting(calls: list[Call]) -> bool:
    return _nearest(calls, "overrides.distributed._IndexBatchSamplerWrapper") is not None


@relying_on("lightning")
def is_loading_for_other_use() -> bool:
    """Whether Lightning is loading a checkpoint, and not in order to go on with a `fit`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(_PACKAGES):
            if frame.f_code.co_name == "load_from_checkpoint":
                return True
            if frame.f_code.co_name == "_restore_modules_and_callbacks":
                return bool(frame.f_locals["self"].trainer.state.fn != "fit")
        frame = frame.f_back
    return False


class Patches:
    """Wraps methods of a trainer's own objects. Each wrapper gets the method as first argument."""

    def __init__(self) -> None:
        self._patched: list[tuple[Any, str]] = []

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        method = MethodType(getattr(type(owner), name), owner)
        setattr(owner, name, partial(wrapper, method))
        self._patched.append((owner, name))

    def undo(self) -> None:
        for owner, name in self._patched:
            vars(owner).pop(name, None)
        self._patched.clear()

    def wrap_need_of_sharding(self, trainer: Any, wrapper: Callable[..., bool]) -> None:
        """It takes a loader. Without it, Lightning's own error names `use_distributed_sampler`."""
        connector = getattr(trainer, "_data_connector", None)
        if hasattr(connector, "_requires_distributed_sampler"):
            self._wrap(connector, "_requires_distributed_sampler", wrapper)

    @relying_on("lightning")
    def wrap_epoch_start(
        self, trainer: Any, reset: Callable[..., None], start: Callable[..., None]
    ) -> None:
        """`reset` settles the counts, and `start` then makes the iterator unless it is resuming."""
        self._wrap(trainer.fit_loop.epoch_loop, "reset", reset)
        self._wrap(trainer.fit_loop.epoch_loop, "on_run_start", start)

    @relying_on("lightning")
    def wrap_logging(self, trainer: Any, wrapper: Callable[..., None]) -> None:
        """Of the loop that is running. It takes a key, a value and a batch size."""
        self._wrap(trainer._results, "update_metrics", wrapper)


@relying_on("lightning")
def is_summed(trainer: Any, key: str) -> bool:
    metric = trainer._results[key]
    return bool(metric.is_tensor and metric.meta.is_sum_reduction)


@relying_on("lightning")
def running_loaders(trainer: Any) -> list[Any]:
    """Of the loop that is running, in the order of `dataloader_idx`."""
    return list(trainer._active_loop._combined_loader.flattened)


class TrainingLoop:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._fit = trainer.fit_loop

    @property
    def _progress(self) -> Any:
        return self._fit.epoch_loop.batch_progress

    @property
    @relying_on("lightning")
    def epoch(self) -> int:
        """The one that Lightning gives to `set_epoch`."""
        return int(self._fit.epoch_progress.current.processed)

    @property
    @relying_on("lightning")
    def cycles(self) -> bool:
        """Whether the shorter of several loaders starts again."""
        return bool(self._fit._combined_loader._mode == "max_size_cycle")

    @relying_on("lightning")
    def batches_fetched(self) -> int:
        """In this epoch, from before a checkpoint too, with the one that is read ahead."""
        return int(self._fit._data_fetcher.fetched)

    @relying_on("lightning")
    def batches_used(self) -> int:
        """Those of them whose training step is done."""
        counts = self._progress.current
        if (fetcher := self._fit._data_fetcher) is None:  # after `fit`
            return int(counts.processed)
        waiting = len(getattr(fetcher, "batches", ())) + counts.ready - counts.processed
        return int(fetcher.fetched - waiting)

    @relying_on("lightning")
    def is_epoch_over(self) -> bool:
        counts = self._progress.current
        has_last = self._fit.epoch_loop._num_ready_batches_reached()
        return bool(has_last and counts.processed == counts.ready)

    @relying_on("lightning")
    def set_batches_used(self, batches: int) -> None:
        """Before the epoch starts. At least one more batch is then taken."""
        self._progress.reset_on_run()
        self._progress.current.increment_by(min(batches, self._trainer.num_training_batches - 1))

    @relying_on("lightning")
    def end_epoch(self, batches: int) -> None:
        """Leave only its validation to do. `batches` is its length, for a loader that has none."""
        length = self._trainer.num_training_batches
        self._progress.reset_on_run()
        self._progress.current.increment_by(batches if math.isinf(length) else length)
        self._progress.is_last_batch = True
        self._fit._data_fetcher.done = True
        self._fit._data_fetcher.batches = []

    @relying_on("lightning")
    def restart(self, stand_ins: list[Any]) -> None:
        """Make the iterator anew, over these in place of the loaders."""
        combined = self._fit._combined_loader
        loaders = combined.flattened
        combined.flattened = stand_ins
        try:
            iter(self._fit._data_fetcher)
        finally:
            combined.flattened = loaders


class SavedLoop:
    """What a checkpoint says of the training loop."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self._fit = checkpoint.get("loops", {}).get("fit_loop")

    def __bool__(self) -> bool:
        return self._fit is not None

    @property
    @relying_on("lightning")
    def loader_states(self) -> list[Any]:
        """Of the loaders that have `state_dict` and `load_state_dict`, from rank 0."""
        return self._fit["state_dict"].get("combined_loader", [])  # type: ignore[no-any-return]

    @relying_on("lightning")
    def place(self) -> tuple[int, int, bool]:
        """The epoch that last started, the batches used in it, and whether that is all."""
        epochs = self._fit["epoch_progress"]["current"]
        batches = self._fit["epoch_loop.batch_progress"]
        counts = batches["current"]
        is_over = batches["is_last_batch"] and counts["processed"] == counts["ready"]
        return epochs["started"] - 1, counts["processed"], is_over

    @relying_on("lightning")
    def reopen(self, epoch: int) -> None:
        """Lightning counts an epoch as done when `max_steps` or `max_time` has cut it short."""
        for counts in self._fit["epoch_progress"].values():
            back = counts["processed"] - epoch
            counts["processed"] -= back
            counts["completed"] = counts["processed"]
