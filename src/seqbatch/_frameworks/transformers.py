"""What we need of transformers beyond its public interface, and how we patch its `Trainer`."""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, Literal

from torch.utils.data import IterableDataset

from seqbatch._base.weighting import weighted_by

Wrapper = Callable[..., Any]  # gets the method that it wraps, and then that method's arguments
Hooks = dict[Literal["run", "step", "batch", "predict", "clip", "log", "save"], Wrapper]

_HOOKED = {
    "run": "get_train_dataloader",  # also called for each try of auto_find_batch_size
    "step": "get_batch_samples",  # gives an optimizer step's batches, and num_items_in_batch
    "batch": "training_step",
    "predict": "prediction_step",
    "log": "log",
    "save": "_save_checkpoint",  # every rank calls it, before `trainer.state` is written
}
_OTHERS_PATCHED = (
    *("train", "compute_loss", "data_collator", "_train_batch_size"),
    *("_inner_training_loop", "set_initial_training_values"),
    *("args.gradient_accumulation_steps", "args.average_tokens_across_devices"),
    *("accelerator.backward", "accelerator.clip_grad_norm_"),
    *("accelerator.gather", "accelerator.gather_for_metrics", "accelerator.reduce"),
)
_READ = (
    *("_set_signature_columns_if_needed", "_signature_columns", "_remove_unused_columns"),
    *("_get_collator_with_removed_columns", "_get_train_sampler", "_prepare_inputs"),
    *("get_total_train_batch_size", "state.stateful_callbacks"),
)
_NEWER = ("_mixed_mesh_grad_norm", "get_resumed_dataloader", "_init_training_state", "_run_epoch")
_KEPT_AS = "_seqbatch_overrides"


def _release() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))


def needed_names() -> list[str]:
    """What a trainer of the installed release must have."""
    newer = _NEWER if _release() >= (5, 27) else ()
    return [*_HOOKED.values(), *_OTHERS_PATCHED, *_READ, *newer]


def require(trainer: Any, name: str) -> Any:
    try:
        return attrgetter(name)(trainer)
    except AttributeError:
        raise RuntimeError(
            f"seqbatch needs the trainer's {name}, which transformers "
            f"{sys.modules['transformers'].__version__} lacks. Upgrade seqbatch, or install "
            "another version of transformers."
        ) from None


def require_trainer(trainer: Any, caller: str) -> None:
    """Refuse anything but a `Trainer` that has all that we rely on."""
    try:
        import transformers
    except ImportError:
        raise ImportError(
            f"seqbatch.hf.{caller} needs transformers. Run: pip install transformers accelerate"
        ) from None
    if _release() < (4, 57):
        raise ImportError(
            f"seqbatch.hf.{caller} needs transformers 4.57 or later, but "
            f"{transformers.__version__} is installed. Run: pip install --upgrade transformers"
        )
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(
            f"trainer must be a transformers.Trainer, but is a {type(trainer).__name__}."
        )
    for name in needed_names():
        require(trainer, name)


def keep_columns(trainer: Any, columns: Iterable[str]) -> None:
    """Keep columns that Trainer would remove because the model does not take them."""
    require(trainer, "_set_signature_columns_if_needed")()
    trainer._signature_columns = [*dict.fromkeys([*trainer._signature_columns, *columns])]


def loading(
    trainer: Any, dataset: Any, collator: Any, columns: Iterable[str] = ()
) -> tuple[Any, Any]:
    """The dataset and collator as Trainer's loader has them, but keeping `columns` too."""
    trainer = copy.copy(trainer)
    keep_columns(trainer, columns)
    has_columns = hasattr(dataset, "column_names") and hasattr(dataset, "remove_columns")
    if has_columns and not isinstance(dataset, IterableDataset):
        return trainer._remove_unused_columns(dataset, description="training"), collator
    return dataset, trainer._get_collator_with_removed_columns(collator, description="training")


def prepare_inputs(trainer: Any, batch: Any) -> Any:
    return trainer._prepare_inputs(batch)


def is_overridden(trainer: Any, method: str) -> bool:
    """By a subclass, or on the instance."""
    stock = require(sys.modules["transformers"].Trainer, method)
    return method in vars(trainer) or getattr(type(trainer), method) is not stock


def own_sampler_maker(trainer: Any) -> Callable[[Any], Any] | None:
    """From a dataset to the trainer's sampler. None if it samples as `Trainer` does."""
    return trainer._get_train_sampler if is_overridden(trainer, "_get_train_sampler") else None


def data_parallel_size(trainer: Any) -> int:
    args = trainer.args
    of_one_rank = tried_batch_size(trainer) * args.gradient_accumulation_steps
    return int(trainer.get_total_train_batch_size(args) // of_one_rank)


def tried_batch_size(trainer: Any) -> int:
    """The number that `auto_find_batch_size` lowers, and that a checkpoint keeps."""
    return int(trainer._train_batch_size)


def ends_a_short_step() -> bool:
    """Whether Trainer takes an optimizer step where a stream ends in mid-accumulation.

    Release 5.20 would add those gradients to the next step's.
    """
    return _release() >= (5, 27)


def trl_metrics(trainer: Any) -> list[list[float]] | None:
    """The lists to which TRL adds a value for each batch, and whose plain means it logs."""
    is_of_trl = any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)
    if not is_of_trl or "train" not in (by_mode := getattr(trainer, "_metrics", {})):
        return None
    return [values for of_mode in by_mode.values() for values in of_mode.values() if values]


class Overrides:
    """One call's changes to a trainer. They undo an earlier call's, so none is applied twice."""

    def __init__(self, trainer: Any) -> None:
        if (earlier := vars(trainer).get(_KEPT_AS)) is not None:
            earlier._remove()
        setattr(trainer, _KEPT_AS, self)
        self._trainer = trainer
        self._ours: dict[str, Any] = {}
        self._replaced: dict[str, Any] = {}  # what the instance itself had

    def install(self, collator: Any, make_loader: Callable[[], Any], parts: list[Hooks]) -> None:
        """`collator` becomes the trainer's own. A later part's hooks wrap an earlier part's."""
        self.set("data_collator", collator)
        self.set("get_train_dataloader", make_loader)
        self.wrap("train", self._train_in_ddp)
        for hooks in parts:
            for when, wrapper in hooks.items():
                if when == "clip":
                    self._wrap_clipping(wrapper)
                else:
                    self.wrap(_HOOKED[when], wrapper)

    def start_batch_size_at(self, size: int) -> None:
        self.set("_train_batch_size", size)

    def set(self, name: str, value: Any) -> None:
        own = vars(self._trainer)
        if name in own and name not in self._ours:
            self._replaced[name] = own[name]
        own[name] = value
        self._ours[name] = value

    def wrap(self, name: str, wrapper: Wrapper) -> None:
        """`wrapper` gets the method as it is now, which may be the user's, and its arguments."""
        self.set(name, partial(self._call, wrapper, getattr(self._trainer, name)))

    def _train_in_ddp(self, train: Any, *arguments: Any, **options: Any) -> Any:
        """After an evaluation, accelerate takes the model for prepared, and never wraps it."""
        trainer = self._trainer
        is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
        if (
            trainer.args.world_size > 1
            and not is_sharded
            and trainer.model_wrapped is trainer.model
        ):
            vars(trainer.model).pop("_is_accelerate_prepared", None)
        return train(*arguments, **options)

    def _wrap_clipping(self, wrapper: Wrapper) -> None:
        self.wrap("train", partial(self._train_with_clipping, wrapper))
        # Newer releases clip without accelerate where gradients are on several device meshes.
        if hasattr(self._trainer, "_mixed_mesh_grad_norm"):
            self.wrap("_mixed_mesh_grad_norm", wrapper)

    def _train_with_clipping(self, clip: Any, train: Any, *arguments: Any, **options: Any) -> Any:
        accelerator = self._trainer.accelerator
        with temporarily(accelerator, clip_grad_norm_=partial(clip, accelerator.clip_grad_norm_)):
            return train(*arguments, **options)

    def _call(self, wrapper: Any, inner: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._ours:
            return wrapper(inner, *arguments, **options)
        return inner(*arguments, **options)  # removed, but still inside a wrapper of the user's

    def _remove(self) -> None:
        own = vars(self._trainer)
        for name, ours in self._ours.items():
            if own.get(name) is not ours:
                continue
            del own[name]
            if name in self._replaced:
                own[name] = self._replaced[name]
        self._ours.clear()


@contextmanager
def temporarily(owner: Any, **attributes: Any) -> Iterator[None]:
    """Set attributes on the instance, and afterwards put back what it had."""
    own = vars(owner)
    with ExitStack() as undo:
        for name, value in attributes.items():
            if name in own:
                undo.callback(own.__setitem__, name, own[name])
            else:
                undo.callback(own.pop, name, None)
            own[name] = value
        yield


@contextmanager
def wrapping_loss(trainer: Any, compute: Wrapper, backward: Wrapper, keep: Any) -> Iterator[None]:
    """These wrap the loss of one `training_step`, and the backward pass that follows it.

    From its call of `compute_loss` on, the trainer takes its batch for a whole step. With `keep`,
    that also holds from a call of the model that comes first, whose output `keep` then gets.
    """
    require(trainer, "current_gradient_accumulation_steps")  # only the training loop sets it
    accelerator = trainer.accelerator
    own_compute = trainer.compute_loss
    own_backward = partial(_undivided, trainer, accelerator.backward)

    def begin() -> None:
        stack.enter_context(as_whole_step(trainer))
        stack.enter_context(temporarily(accelerator, backward=partial(backward, own_backward)))

    def compute_loss(*arguments: Any, **options: Any) -> Any:
        watching.close()
        begin()
        return compute(own_compute, *arguments, **options)

    def watch(_: Any, __: Any, output: Any) -> None:
        begin()
        keep(output)

    with temporarily(trainer, compute_loss=compute_loss), ExitStack() as stack:
        watching = stack.enter_context(ExitStack())
        if keep is not None:
            watching.enter_context(trainer.model_wrapped.register_forward_hook(watch))
        yield


def _undivided(trainer: Any, backward: Any, loss: Any, **options: Any) -> Any:
    """accelerate's `backward` divides by a number of its own, which `Trainer` usually sets to 1."""
    divisor = 1 if trainer.is_deepspeed_enabled else trainer.accelerator.gradient_accumulation_steps
    return backward(loss * divisor, **options)


@contextmanager
def as_whole_step(trainer: Any) -> Iterator[None]:
    """Meanwhile, the trainer takes its batch for a whole optimizer step on one rank."""
    alone = {"gradient_accumulation_steps": 1, "average_tokens_across_devices": False}
    with (
        temporarily(trainer, current_gradient_accumulation_steps=1),
        temporarily(trainer.args, **alone),
        weighted_by("Trainer"),
    ):
        yield


@contextmanager
def on_trial(trainer: Any) -> Iterator[None]:
    """Meanwhile, it neither communicates nor logs, and its model has the pad id of training."""
    pad_token_id = getattr(trainer.processing_class, "pad_token_id", None)
    config = getattr(trainer.model, "config", None)
    with (
        temporarily(trainer.accelerator, gather=_first, gather_for_metrics=_first, reduce=_first),
        temporarily(trainer, log=_first),
        ExitStack() as stack,
    ):
        if pad_token_id is not None and hasattr(config, "__dict__"):  # as `train` will set it
            stack.enter_context(temporarily(config, pad_token_id=pad_token_id))
        if "flash" in str(getattr(config, "_attn_implementation", "")):  # it takes no float32
            stack.enter_context(trainer.accelerator.autocast())
        yield


def _first(value: Any, *_: Any, **__: Any) -> Any:
    return value


@contextmanager
def wrapping_sdpa(attend: Wrapper, make_mask: Wrapper) -> Iterator[None]:
    """Meanwhile, these wrap the attention and the mask of every model that uses `sdpa`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    with ExitStack() as undo:
        for interface, wrapper in (AttentionInterface, attend), (AttentionMaskInterface, make_mask):
            own = interface()["sdpa"]
            undo.callback(interface.register, "sdpa", own)
            interface.register("sdpa", partial(wrapper, own))
        yield


@contextmanager
def sparing_short_clips(model: Any) -> Iterator[None]:
    """SpecAugment leaves a clip that is shorter than one span as it is in a batch, but fails on it
    alone. Meanwhile, it leaves such a clip in either case.
    """

    def mask(own: Any, span: int, states: Any, *arguments: Any, **options: Any) -> Any:
        return states if states.shape[1] < span else own(states, *arguments, **options)

    with ExitStack() as stack:
        for module in model.modules():
            if own := getattr(type(module), "_mask_hidden_states", None):
                spared = partial(mask, partial(own, module), module.config.mask_time_length)
                stack.enter_context(temporarily(module, _mask_hidden_states=spared))
        yield
