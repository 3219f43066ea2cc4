"""The exact result of a packed sequence, from the fused operators that padded tensors get.

Each layer's input gains one column that is 1 in the padding. Its fixed weights shut the gates
there, so the state passes through the padding unchanged, or stays zero before a backward pass.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqbatch._collate.axes import length_mask
from seqbatch._collate.steps import Steps, reorder, zero_padding
from seqbatch._nn.rnn.route import Call, State

_SHUT = 1e4  # saturates a gate in every float type, and fits float16
_GATES = {"LSTM": (-_SHUT, _SHUT, 0, -_SHUT), "GRU": (0, _SHUT, 0), "RNN_TANH": (0,)}
_OPERATORS: dict[str, Any] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}

COMPUTES_PADDING = True


def why_not(call: Call) -> str | None:
    return None if call.plain else "would bypass this module's own forward or its hooks"


def run(call: Call) -> tuple[Tensor, State]:
    rnn, state, fresh = call.rnn, call.initial_state(), call.state is None
    mask = length_mask(call.lengths.to(call.data.device), call.data.shape[1])
    steps = Steps(call.data, call.lengths, mask, None)
    directions = 1 + rnn.bidirectional
    # Going backward through the padding, a GRU keeps its state but the others lose their h.
    fused = directions == 1 or rnn.mode == "GRU" or (fresh and rnn.mode != "RNN_TANH")
    padding = (~steps.mask)[..., None].to(steps.data.dtype)
    last = steps.lengths.to(steps.data.device) - 1
    data, finals = steps.data, []
    for layer in range(rnn.num_layers):
        if layer:
            data = functional.dropout(data, rnn.dropout, rnn.training)
        data = torch.cat([data, padding], dim=-1)
        start = tuple(part[layer * directions : (layer + 1) * directions] for part in state)
        if fused:
            data, final = _layer(rnn, layer, range(directions), data, start)
        else:
            data, final = _mirrored_layer(rnn, layer, data, start, steps.mask, last)
        if rnn.mode != "GRU":  # its h has come through the padding whole
            final = (_with_last_outputs(final[0], data, last), *final[1:])
        if rnn.mode in ("GRU", "RNN_TANH"):  # the others' gates have left zeros already
            data = zero_padding(data, steps.mask)
        finals.append(final)
    return data, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))


def _with_last_outputs(hidden: Tensor, output: Tensor, last: Tensor) -> Tensor:
    """The forward h from each row's last real step, and the backward h from its first."""
    size = hidden.shape[-1]
    forward = output[torch.arange(len(output), device=output.device), last, :size]
    return forward[None] if len(hidden) == 1 else torch.stack([forward, output[:, 0, size:]])


def _layer(
    rnn: nn.RNNBase, layer: int, directions: Any, data: Tensor, state: State
) -> tuple[Tensor, State]:
    weights = [weight for direction in directions for weight in _weights(rnn, layer, direction)]
    hidden = state if rnn.mode == "LSTM" else state[0]
    # cuDNN keeps what the backward pass needs only in training mode. There is no dropout here.
    training = rnn.training or torch.is_grad_enabled()
    output, *final = _OPERATORS[rnn.mode](
        data, hidden, weights, rnn.bias, 1, 0.0, training, len(directions) == 2, True
    )
    return output, tuple(final)


def _mirrored_layer(
    rnn: nn.RNNBase, layer: int, data: Tensor, state: State, mask: Tensor, last: Tensor
) -> tuple[Tensor, State]:
    """Run the backward direction forward, over each row reversed within its length."""
    places = torch.arange(data.shape[1], device=data.device)
    mirror = torch.where(mask, last[:, None] - places, places)
    ahead, one = _layer(rnn, layer, [0], data, tuple(part[:1] for part in state))
    back, other = _layer(rnn, layer, [1], reorder(data, mirror), tuple(part[1:] for part in state))
    final = tuple(torch.cat(pair) for pair in zip(one, other, strict=True))
    return torch.cat([ahead, reorder(back, mirror)], dim=-1), final


def _weights(rnn: nn.RNNBase, layer: int, direction: int) -> list[Tensor]:
    names = ["weight_ih", "weight_hh"]
    names += ["bias_ih", "bias_hh"] * bool(rnn.bias) + ["weight_hr"] * bool(rnn.proj_size)
    weights = [getattr(rnn, f"{name}_l{layer}{'_reverse' * direction}") for name in names]
    first = weights[0]
    # A ReLU's state has no bound, so only the type's own limit is sure to outweigh it.
    gates = _GATES.get(rnn.mode) or (torch.finfo(first.dtype).min / 4,)
    column = first.new_tensor(gates)[:, None].expand(-1, rnn.hidden_size).reshape(-1, 1)
    return [torch.cat([first, column], dim=1), *weights[1:]]
