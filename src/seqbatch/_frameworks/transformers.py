"""What transformers' `Trainer` does that its public interface does not tell."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

from torch.utils.data import IterableDataset


def require(trainer: Any, name: str) -> Any:
    if not hasattr(trainer, name):
        raise RuntimeError(
            f"seqbatch needs Trainer.{name}, which transformers "
            f"{sys.modules['transformers'].__version__} lacks. Upgrade seqbatch, or install "
            "another version of transformers."
        )
    return getattr(trainer, name)


def keep_columns(trainer: Any, columns: Iterable[str]) -> None:
    """Keep columns that Trainer would remove because the model does not take them."""
    require(trainer, "_set_signature_columns_if_needed")()
    known = require(trainer, "_signature_columns")
    trainer._signature_columns = [*dict.fromkeys([*known, *columns])]


def loading(
    trainer: Any, dataset: Any, collator: Any, columns: Iterable[str] = ()
) -> tuple[Any, Any]:
    """The dataset and collator as Trainer's loader has them, but keeping `columns` too."""
    trainer = copy.copy(trainer)
    keep_columns(trainer, columns)
    has_columns = hasattr(dataset, "column_names") and hasattr(dataset, "remove_columns")
    if has_columns and not isinstance(dataset, IterableDataset):
        return require(trainer, "_remove_unused_columns")(dataset, description="training"), collator
    wrap = require(trainer, "_get_collator_with_removed_columns")
    return dataset, wrap(collator, description="training")


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    return require(trainer, "_prepare_inputs")(batch)


def is_overridden(trainer: Any, method: str) -> bool:
    """By a subclass, or on the instance."""
    stock = getattr(sys.modules["transformers"].Trainer, method, None)
    return method in vars(trainer) or getattr(type(trainer), method, None) is not stock


def own_sampler(trainer: Any, dataset: Any) -> Any:
    return require(trainer, "_get_train_sampler")(dataset)


def will_divide_loss(trainer: Any, num_items_in_batch: Any) -> bool:
    """Whether `training_step` divides the loss by the number of batches in the step."""
    if (is_scaled := getattr(trainer, "loss_is_scaled_for_ga", None)) is not None:
        return not is_scaled
    divides_itself = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
    return not divides_itself and trainer.compute_loss_func is None


def is_sharded_later(trainer: Any) -> bool:
    return bool(trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def data_parallel_size(trainer: Any) -> int:
    args = trainer.args
    of_one_rank = tried_batch_size(trainer) * args.gradient_accumulation_steps
    return int(trainer.get_total_train_batch_size(args) // of_one_rank)


def tried_batch_size(trainer: Any) -> int:
    """The number that `auto_find_batch_size` lowers, and that a checkpoint keeps."""
    return int(require(trainer, "_train_batch_size"))


def start_batch_size_at(overrides: Any, size: int) -> None:
    overrides.set("_train_batch_size", size)


def wrap_saving(trainer: Any, overrides: Any, wrapper: Any) -> None:
    """Every rank calls this method for each checkpoint, before `trainer.state` is written."""
    require(trainer, "_save_checkpoint")
    overrides.wrap("_save_checkpoint", wrapper)


def wrap_clipping(trainer: Any, overrides: Any, wrapper: Any) -> None:
    """Newer releases clip without accelerate where gradients are on several device meshes."""
    if hasattr(trainer, "_mixed_mesh_grad_norm"):
        overrides.wrap("_mixed_mesh_grad_norm", wrapper)


def replace_skipping(trainer: Any, overrides: Any, resume: Any) -> None:
    """On resuming, call `resume(loader, batches)` where Trainer would skip that many batches."""
    if hasattr(trainer, "get_resumed_dataloader"):
        overrides.set("get_resumed_dataloader", resume)
        return
    # The last release for Python 3.10 has no such method, and calls a function of its module.
    module: Any = sys.modules["transformers.trainer"]

    def train(inner: Any, *arguments: Any, **options: Any) -> Any:
        own = require(module, "skip_first_batches")
        module.skip_first_batches = resume
        try:
            return inner(*arguments, **options)
        finally:
            module.skip_first_batches = own

    overrides.wrap("train", train)


def ends_a_short_step() -> bool:
    """Whether Trainer takes an optimizer step where a stream ends in mid-accumulation.

    Release 5.20 would add those gradients to the next step's.
    """
    release = sys.modules["transformers"].__version__.split(".")[:2]
    return tuple(map(int, release)) >= (5, 27)


def is_split_by_node(dataset: Any) -> bool:
    """Whether it is a stream of `datasets` that has been through `split_dataset_by_node`."""
    return getattr(dataset, "_distributed", None) is not None
