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
from seqbatch._nn.rnn.inputs import forward

Model = TypeVar("Model", bound=nn.Module)


class _SpedUp(nn.RNNBase):
    forward = forward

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
    pass


class GRU(_SpedUp, nn.GRU):
    pass


class RNN(_SpedUp, nn.RNN):
    pass


_OUR_CLASSES: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}
_TORCH_CLASSES = {ours: torch_class for torch_class, ours in _OUR_CLASSES.items()}


def speed_up_rnns(model: Model, *, undo: bool = False) -> Model:
    """Make each plain `nn.LSTM`, `GRU` and `RNN` in `model` run by `run_rnn`'s routes, in place.

    Each then takes a tensor, a `PackedSequence` or a `Padded`, and returns the same kind. Its
    weights and hooks stay as they are. The logger "seqbatch" lists the changed modules at INFO.
    Subclasses are left alone, with a warning.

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
    for name, module in model.named_modules():
        kind = type(module)
        plain = parametrize.type_before_parametrizations(module)
        label = f"{name or 'the model'} ({plain.__name__})"
        if kind in classes:
            module.__class__ = classes[kind]
            changed.append(label)
        elif plain in classes:  # torch has given it a subclass of its own
            module.__class__ = type(kind.__name__, (classes[plain],), dict(vars(kind)))
            changed.append(label)
        elif isinstance(module, nn.RNNBase) and not isinstance(module, _SpedUp):
            skipped.append(label)
    if changed:
        action = "restored" if undo else "sped up"
        logging.getLogger("seqbatch").info(
            "speed_up_rnns %s %s.", action, first_few(changed, most=len(changed))
        )
    if not undo:
        _warn_of_slow_modules(model, skipped)
    return model


def _warn_of_slow_modules(model: nn.Module, skipped: list[str]) -> None:
    any_sped_up = any(isinstance(module, _SpedUp) for module in model.modules())
    if skipped:
        outcome = "It sped up the others." if any_sped_up else "So it changed nothing."
        warn(
            f"speed_up_rnns leaves subclasses alone, as they may have code of their own, and "
            f"skipped {first_few(skipped)}. {outcome} To speed up such a layer, make it a module "
            "that holds a plain nn.LSTM, GRU or RNN."
        )
    elif not any_sped_up:
        warn(
            "speed_up_rnns changed nothing, as this model has no nn.LSTM, GRU or RNN. It leaves "
            "cells, such as nn.LSTMCell, alone."
        )
