"""Under `torch.onnx.export`, each layer becomes ONNX's own LSTM, GRU or RNN operator."""

from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.transfer import move
from seqbatch._frameworks.torch_graphs import require_telling_example
from seqbatch._nn.rnn.route import Call, State, through_layers

# For each of ONNX's gates, its place among torch's.
_GATE_ORDERS = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN_TANH": (0,), "RNN_RELU": (0,)}


def run(call: Call) -> tuple[Tensor, State]:
    """The caller zeroes the padding of the output."""
    _check(call)
    lengths = move(call.lengths, call.data.device)
    state = call.initial_state()
    # ONNX does not say what an empty row gives, so that row gets a step whose result is unused.
    steps = lengths.clamp(min=1).int()

    def one_layer(data: Tensor, own: slice) -> tuple[Tensor, State]:
        return _operate(call, call.weights_of(own), data, steps, [part[own] for part in state])

    output, final = through_layers(call, call.data.transpose(0, 1), one_layer)
    filled = (lengths > 0)[:, None]
    final = tuple(new.where(filled, old) for new, old in zip(final, state, strict=True))
    return output.transpose(0, 1), final


def _check(call: Call) -> None:
    require_telling_example(call.data)
    if not call.plain:
        problem = "has hooks or a forward of its own. Export a plain nn.LSTM, GRU or RNN"
    elif call.rnn.proj_size:
        problem = "has a proj_size, which ONNX's LSTM lacks. Train it without a projection"
    else:
        return
    name = f"{type(call.rnn).__name__}({call.rnn.extra_repr()})"
    raise ValueError(f"{name} cannot be exported to ONNX, as it {problem}.")


def _operate(
    call: Call, weights: list[list[Tensor]], data: Tensor, lengths: Tensor, state: list[Tensor]
) -> tuple[Tensor, State]:
    """`data` and the output have time first."""
    mode = call.rnn.mode
    stacked = [torch.stack(directions) for directions in zip(*weights, strict=True)]
    of_input, of_state, *biases = (_reordered(one, _GATE_ORDERS[mode]) for one in stacked)
    bias = torch.cat(biases, dim=1) if biases else None
    shape = (data.shape[0], *state[0].shape)
    output, *final = torch.onnx.ops.symbolic_multi_out(
        mode.partition("_")[0],
        [data, of_input, of_state, bias, lengths, *state],
        _attributes(call),
        dtypes=[data.dtype] * (1 + len(state)),
        shapes=[shape, *(part.shape for part in state)],
    )
    return output.transpose(1, 2).flatten(2), tuple(final)


def _reordered(weight: Tensor, order: tuple[int, ...]) -> Tensor:
    size = weight.shape[1] // len(order)
    return torch.cat([weight.narrow(1, place * size, size) for place in order], dim=1)


def _attributes(call: Call) -> dict[str, Any]:
    rnn = call.rnn
    direction = "bidirectional" if rnn.bidirectional else "forward"
    attributes: dict[str, Any] = {"hidden_size": rnn.hidden_size, "direction": direction}
    if rnn.mode == "GRU":
        attributes["linear_before_reset"] = 1
    if rnn.mode == "RNN_RELU":
        attributes["activations"] = ["Relu"] * call.directions
    return attributes
