"""`speed_up_rnns`, and the classes that it gives to a model's modules.

Saved models name these classes, so they keep their names and this place.
"""

import copy
import logging
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from seqbatch._base.arguments import require_bool
from seqbatch._base.messages import first_few, warn
from seqbatch._nn.rnn.steps import layers
from seqbatch._nn.rnn.steps.launch import LINEAR

Model = TypeVar("Model", bound=nn.Module)


class _SpedUp(nn.Module):
    def __prepare_scriptable__(self) -> nn.Module:
        """`torch.jit.script` takes torch's own module instead, which shares these weights."""
        return speed_up_rnns(copy.copy(self), undo=True)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig" and value is None:  # quantization's mark for a module that it skips
            warn(
                f"torch's quantization does not know a sped-up {type(self).__name__}, and leaves "
                "it as it is. To quantize it, first call speed_up_rnns(model, undo=True)."
            )
        super().__setattr__(name, value)


class LSTM(_SpedUp, nn.LSTM):
    forward = layers.recurrent


class GRU(_SpedUp, nn.GRU):
    forward = layers.recurrent


class RNN(_SpedUp, nn.RNN):
    forward = layers.recurrent


class LSTMCell(_SpedUp, nn.LSTMCell):
    forward = layers.cell


class GRUCell(_SpedUp, nn.GRUCell):
    forward = layers.cell


class RNNCell(_SpedUp, nn.RNNCell):
    forward = layers.cell


class Linear(_SpedUp, nn.Linear):
    forward = layers.linear


_RECURRENT = (nn.RNNBase, nn.RNNCellBase)
_OUR_CLASSES: dict[type, type] = {
    ours.__bases__[1]: ours for ours in (LSTM, GRU, RNN, LSTMCell, GRUCell, RNNCell, Linear)
}
_TORCH_CLASSES = {ours: torch_class for torch_class, ours in _OUR_CLASSES.items()}


def speed_up_rnns(model: Model, *, undo: bool = False) -> Model:
    """Make the recurrent layers and cells in `model` faster on the CPU, in place.

    Each `nn.LSTM`, `GRU` and `RNN` then runs by `run_rnn`'s routes. It takes a tensor, a
    `PackedSequence` or a `Padded`, and returns the same kind. A decoder's loop gets faster too:
    each `nn.LSTMCell`, `GRUCell` and `RNNCell`, a recurrent layer that is called on one step, and
    each large `nn.Linear` of a model that has a cell or a layer of one direction.

    Weights and hooks stay as they are. The logger "seqbatch" lists the changed modules at INFO.
    Subclasses of recurrent layers and cells are left alone, with a warning.

    Args:
        model: a module that holds the recurrent layers, or is one. It is also returned.
        undo: give torch's own classes back.

    Examples:
        >>> import torch
        >>> from seqbatch import Padded
        >>> lstm = speed_up_rnns(nn.LSTM(3, 4))
        >>> output, _ = lstm(Padded.from_lengths(torch.randn(2, 5, 3), [5, 2]))
        >>> output.lengths.tolist(), isinstance(lstm, nn.LSTM)
        ([5, 2], True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is a {type(model).__name__}.")
    classes = _TORCH_CLASSES if require_bool("undo", undo) else _OUR_CLASSES
    changed = []
    skipped = []
    linear_layers = _linear_layers_for_loops(model)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear) and not (undo or module in linear_layers):
            continue
        kind = type(module)
        plain = parametrize.type_before_parametrizations(module)
        label = f"{name or 'the model'} ({plain.__name__})"
        if kind in classes:
            module.__class__ = classes[kind]
            changed.append(label)
        elif plain in classes:  # torch has given it a subclass of its own
            module.__class__ = type(kind.__name__, (classes[plain],), dict(vars(kind)))
            changed.append(label)
        elif isinstance(module, _RECURRENT) and not isinstance(module, _SpedUp):
            skipped.append(label)
    if changed:
        action = "restored" if undo else "sped up"
        logging.getLogger("seqbatch").info(
            "speed_up_rnns %s %s.", action, first_few(changed, most=len(changed))
        )
    if not undo:
        _warn_of_slow_modules(model, skipped)
    return model


def _linear_layers_for_loops(model: nn.Module) -> set[nn.Module]:
    """Those that could gain in a decoder's loop. An encoder is fast only with torch's classes."""
    modules = set(model.modules())
    if all(getattr(one, "bidirectional", False) for one in modules if isinstance(one, _RECURRENT)):
        return set()
    encoders = [one for one in modules if isinstance(one, nn.TransformerEncoderLayer)]
    return {
        one
        for one in modules.difference(*(encoder.modules() for encoder in encoders))
        if isinstance(one, nn.Linear)
        and layers.rows_that_gain(LINEAR, one.in_features, one.out_features)
    }


def _warn_of_slow_modules(model: nn.Module, skipped: list[str]) -> None:
    any_sped_up = any(isinstance(module, _SpedUp) for module in model.modules())
    if skipped:
        outcome = "It sped up the others." if any_sped_up else "So it changed nothing."
        warn(
            f"speed_up_rnns leaves subclasses alone, as they may have code of their own, and "
            f"skipped {first_few(skipped)}. {outcome} To speed up such a layer, make it a module "
            "that holds one of torch's own classes."
        )
    elif not any_sped_up:
        warn("speed_up_rnns changed nothing, as this model has no nn.LSTM, GRU, RNN or cell.")
