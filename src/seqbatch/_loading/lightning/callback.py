"""The entry points, and the hooks that they give every Lightning `Trainer`.

Most trainers have no loader of ours, so this module imports the rest only for one that does.
"""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqbatch._frameworks.lightning import Patches, SavedLoop, running_loaders

if TYPE_CHECKING:
    from seqbatch._loading.lightning.means import ExactMeans
    from seqbatch._loading.lightning.training import Training

SAVED_AS = "seqbatch"


def for_lightning() -> Any:
    return _make("lightning.pytorch")


def for_pytorch_lightning() -> Any:
    return _make("pytorch_lightning")


def _make(package: str) -> Any:
    return _callback_class(package)(package)


@cache
def _callback_class(package: str) -> type:
    return type("SeqbatchCallback", (Hooks, import_module(package).Callback), {})


def _is_in_use() -> bool:
    """Every sampler, stream and loop of ours imports that module."""
    return "seqbatch._loading.position" in sys.modules


def _has_ours(loaders: Callable[[], list[Any]]) -> bool:
    if not _is_in_use():
        return False
    from seqbatch._loading.lightning.trackers import is_ours

    return any(map(is_ours, loaders()))


def require_callback(trainer: Any) -> None:
    """For a trainer that is setting the epoch of our sampler or loop."""
    is_there = any(isinstance(callback, Hooks) for callback in trainer.callbacks)
    if trainer.ckpt_path is not None and trainer.training and not is_there:
        raise RuntimeError(
            "Lightning is resuming from a checkpoint without seqbatch's callback, so samples would "
            "be lost and repeated. Lightning finds the callback only in an installed package: "
            "install seqbatch (pip install -e for a checkout), and do not remove the callback from "
            "trainer.callbacks."
        )


class Hooks:
    """It has no `state_dict`, as Lightning refuses two callbacks of one class that have."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._patches = Patches()
        self._loaded: tuple[SavedLoop, Any] | None = None  # until training starts
        self._training: Training | None = None
        self._means: ExactMeans | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _make, (self._package,)

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        # Lightning appends one to the user's own list, so a list that is reused has several.
        *copies, own = (one for one in trainer.callbacks if isinstance(one, Hooks))
        if copies:
            trainer.callbacks = [one for one in trainer.callbacks if one not in copies]
        if self is own and trainer.world_size > 1:
            self._patches.wrap_need_of_sharding(trainer, _needs_sharding)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._patches.undo()
        self._loaded = None
        self._means = None

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self.teardown(trainer, module, "")

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit" and (loop := SavedLoop(checkpoint)):
            self._loaded = loop, checkpoint.get(SAVED_AS)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._training is not None and (loop := SavedLoop(checkpoint)):
            checkpoint[SAVED_AS] = self._training.save(loop)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._training = None
        if _has_ours(lambda: running_loaders(trainer)):
            from seqbatch._loading.lightning.training import Training

            self._training = Training(trainer, self._patches, self._loaded)
        self._loaded = None
        self._make_means_exact(trainer, module)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, number: int) -> None:
        if self._training is not None:
            self._training.note_states()

    def _make_means_exact(self, trainer: Any, module: Any) -> None:
        if trainer.world_size > 1 and _has_ours(lambda: running_loaders(trainer)):
            from seqbatch._loading.lightning.means import ExactMeans

            self._means = self._means or ExactMeans(trainer)
            self._patches.wrap_logging(trainer, self._means.log)

    def _begin_evaluating(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._means is not None:
            self._means.begin_batch(running_loaders(trainer)[dataloader_idx], batch_idx)

    def _end_evaluating(self, *arguments: Any, **options: Any) -> None:
        if self._means is not None:
            self._means.end_batch()

    on_validation_start = on_test_start = _make_means_exact
    on_validation_batch_start = on_test_batch_start = _begin_evaluating
    on_validation_batch_end = on_test_batch_end = _end_evaluating


def _needs_sharding(by_lightning: Callable[[Any], bool], loader: Any) -> bool:
    """Our samplers shard by themselves."""
    return by_lightning(loader) and not _has_ours(lambda: [loader])
