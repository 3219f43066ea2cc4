"""Refuse a module, batch or state that does not fit, before any route sees it."""

from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._frameworks.torch import is_quantized_rnn
from seqbatch._frameworks.torch_graphs import is_tracing
from seqbatch._nn.rnn.route import Call, State


def check_module(rnn: Any) -> None:
    if not (isinstance(rnn, nn.RNNBase) or is_quantized_rnn(rnn)):
        raise TypeError(
            "rnn must be a torch.nn.LSTM, GRU or RNN, or a dynamically quantized one, but is a "
            f"{type(rnn).__module__}.{type(rnn).__qualname__}. Call run_rnn inside your model's "
            "forward, on the recurrent layer itself."
        )


def check_call(call: Call) -> None:
    if is_tracing():
        return  # sizes are tensors there, and each comparison would warn
    if call.state is not None:
        _check_state(call.state, call.state_shapes())
    if call.plain:  # any other forward may take other input
        _check_weights(call)
        _check_data(call.data, call.rnn.input_size, call.weights[0])


def _check_state(state: State, shapes: list[tuple[int, int, int]]) -> None:
    found = [tuple(getattr(part, "shape", ())) for part in state]
    if found != shapes:
        raise ValueError(
            f"state must be {'(h, c)' if len(shapes) == 2 else 'h'} of shape "
            f"{' and '.join(map(str, shapes))}, that is (layers × directions, B, size), but has "
            f"shape {' and '.join(map(str, found))}."
        )


def _check_weights(call: Call) -> None:
    for (name, shape), weight in zip(call.weight_shapes.items(), call.weights, strict=True):
        found = getattr(weight, "shape", ())
        if found != shape:
            raise ValueError(
                f"The module's {name} has shape {tuple(found)}, but its sizes call for {shape}. "
                "Build a module of the sizes that your weights have."
            )


def _check_data(data: Tensor, features: int, weight: Tensor) -> None:
    if data.ndim != 3 or data.shape[2] != features:
        fix = "Check its input_size. If the samples have time last, transpose them."
        if data.ndim == 2:
            fix = (
                "Embed tokens first, with padded.with_data(embedding(padded.data)). Give a series "
                "of single numbers an axis, with padded.with_data(padded.data[..., None])."
            )
        raise ValueError(
            f"The module needs data of shape (B, T, {features}), but got {tuple(data.shape)}. {fix}"
        )
    if data.dtype != weight.dtype and not torch.is_autocast_enabled(data.device.type):
        raise ValueError(
            f"The data is {data.dtype} and the module's weights are {weight.dtype}. Convert the "
            f"field with Pad(dtype={weight.dtype})."
        )
