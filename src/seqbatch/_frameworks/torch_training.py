"""Refuse dropout and batch norm that run in training mode, wherever their module is hidden.

torch's functions are watched, as many models call them directly. A hook for all modules would miss
those calls, and would also turn our own fast paths off.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from seqbatch._frameworks.torch_graphs import eagerly, never_compiled
from seqbatch._frameworks.torch_stack import current_module

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ATTENTION = "multi_head_attention_forward"


@never_compiled
def call_in_evaluation(function: Callable[[Any], Any], batch: Any) -> Any:
    """`function(batch)`, or an error before a layer in training mode has changed anything."""
    watch = _Watch()
    with eagerly(), _scripts_watched(), watch:
        result = function(batch)
    # While it is watched, `nn.TransformerEncoder` leaves its fast path, which zeroes the padding.
    return function(batch) if watch.saw_padded_attention else result


def _refuse(layer: str) -> NoReturn:
    raise RuntimeError(
        f"fn runs {layer} in training mode, where dropout makes the results random and batch norm "
        "learns from these samples. Call model.eval() first. If that is what you want, as for "
        "Monte Carlo dropout, pass allow_training=True."
    )


class _Watch(TorchFunctionMode):
    saw_padded_attention = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "").partition(".")[0]  # an operator has an overload
        _check_norm(current_module())
        if _is_training(function, name, args, kwargs):
            _refuse(name)
        if name == _ATTENTION and kwargs.get("key_padding_mask") is not None:
            self.saw_padded_attention = True
        return function(*args, **kwargs)


def _check_norm(module: nn.Module | None) -> None:
    """The layer itself is looked at, as `run_layers` may compute its result in another way."""
    if isinstance(module, _INSTANCE_NORMS) and module.training and module.track_running_stats:
        _refuse(type(module).__name__)
    if isinstance(module, _BATCH_NORMS) and module.running_mean is None:
        raise RuntimeError(
            f"fn runs a {type(module).__name__} without running statistics, so a sample's result "
            "depends on the others in its batch, even after model.eval(). Pass allow_training=True "
            "to accept that, or with batch_size=1 to get the result of each sample alone."
        )


def _is_training(function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    def argument(place: int, keyword: str) -> Any:
        return args[place] if place < len(args) else kwargs.get(keyword)

    if name.rstrip("_123d").endswith("dropout"):
        return bool(argument(1, "p") and (argument(2, "training") or kwargs.get("train")))
    if name in ("batch_norm", "instance_norm"):
        # Without running statistics, the function may be normalising a weight or one sample.
        is_functional = function is getattr(functional, name)
        learns = argument(1 if is_functional else 3, "running_mean") is not None
        return learns and bool(argument(5, "training") or kwargs.get("use_input_stats"))
    if name in _RECURRENT and len(args) == 9:
        is_packed = not isinstance(args[3], bool)
        layers, rate, training = args[5:8] if is_packed else args[4:7]
        return bool(layers > 1 and rate and training)
    if name == _ATTENTION:
        return bool(argument(10, "dropout_p") and argument(13, "training"))
    if name == "scaled_dot_product_attention":
        return bool(argument(4, "dropout_p"))
    return name == "batch_norm_stats"  # of `nn.SyncBatchNorm`


@contextmanager
def _scripts_watched() -> Iterator[None]:
    """A scripted module calls none of torch's Python functions, so its layers are looked at."""

    def call(script: Any, *args: Any, **kwargs: Any) -> Any:
        for layer in script.modules():
            name = getattr(layer, "original_name", "")
            is_active = getattr(layer, "p", 1) if "Dropout" in name else "BatchNorm" in name
            if is_active and getattr(layer, "training", False):  # a frozen module has no mode
                _refuse(f"a scripted {name}")
        return nn.Module.__call__(script, *args, **kwargs)

    kind: Any = getattr(torch.jit, "ScriptModule", None)
    if kind is None or "__call__" in vars(kind):  # no TorchScript, or it is watched already
        yield
        return
    kind.__call__ = call
    try:
        yield
    finally:
        del kind.__call__
