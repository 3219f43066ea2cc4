"""The dense route: a packed sequence's exact result, from the operators that padded tensors get.

Real steps come first in each row, so the padding cannot reach their outputs, and the final h is
the output at the last of them. The backward direction runs forward, on each row mirrored within
its length. No branch depends on a value, so this route can be traced and exported.

Two modules need more. Their input gains a column that is 1 in the padding, with fixed weights that
shut the gates there: an LSTM's c then passes through unchanged, and a ReLU cannot overflow.
"""

import torch
from torch import Tensor
from torch.nn import functional

from seqbatch._batch.padded.axes import length_mask
from seqbatch._batch.padded.right_padded import reorder
from seqbatch._batch.padded.transfer import move
from seqbatch._frameworks.torch_graphs import is_capturing
from seqbatch._nn.rnn.route import OPERATORS, Call, State, as_torch_state, through_layers

_CLOSING_SIGNS = {"LSTM": (-1, 1, 0, -1), "RNN_RELU": (-1,)}  # the sign that shuts each gate


def run(call: Call) -> tuple[Tensor, State]:
    """The caller zeroes the padding of the input, and of the output."""
    data = call.data
    width = call.data.shape[1]
    capturing = is_capturing()
    if not capturing:
        data = data[:, : int(call.lengths.max())]
    lengths = move(call.lengths, data.device)
    state = call.initial_state()
    if capturing or not call.lengths.all():
        filled = (lengths > 0)[:, None]
        output, final = _layers(call, data, lengths, tuple(s.where(filled, 0) for s in state))
        final = tuple(new.where(filled, old) for new, old in zip(final, state, strict=True))
    else:
        output, final = _layers(call, data, lengths, state)
    if not capturing and output.shape[1] < width:
        output = functional.pad(output, (0, 0, 0, width - output.shape[1]))
    return output, final


def _layers(call: Call, data: Tensor, lengths: Tensor, state: State) -> tuple[Tensor, State]:
    rnn = call.rnn
    count = call.directions
    mask = length_mask(lengths, data.shape[1])
    last = (lengths - 1).clamp(min=0)

    def one_layer(data: Tensor, own: slice) -> tuple[Tensor, State]:
        weights = call.weights_of(own)
        start = tuple(part[own] for part in state)
        if rnn.mode in _CLOSING_SIGNS:
            data = torch.cat([data, (~mask)[..., None].to(data.dtype)], dim=-1)
            weights = [[_with_padding_column(first, rnn.mode), *rest] for first, *rest in weights]
        # Behind shut gates a state of zeros stays zeros, so the backward direction needs no mirror.
        if count == 1 or (rnn.mode in _CLOSING_SIGNS and call.state is None):
            data, final = _operate(call, weights, data, start)
        else:
            data, final = _mirrored(call, weights, data, start, mask, last)
        return data, (_last_outputs(data, last, count), *final[1:])

    return through_layers(call, data, one_layer)


def _with_padding_column(weight: Tensor, mode: str) -> Tensor:
    under_autocast = weight.is_cuda and torch.is_autocast_enabled("cuda")
    most = torch.finfo(torch.float16 if under_autocast else weight.dtype).max
    # A ReLU's state has no bound. An LSTM's has, and a smaller weight keeps its gradients finite.
    size = most / 4 if mode == "RNN_RELU" else min(most / 4, 1e20)
    gates = zip(weight[:, :1].chunk(len(_CLOSING_SIGNS[mode])), _CLOSING_SIGNS[mode], strict=True)
    column = torch.cat([torch.full_like(gate, sign * size) for gate, sign in gates])
    return torch.cat([weight, column], dim=1)


def _operate(
    call: Call, weights: list[list[Tensor]], data: Tensor, state: State
) -> tuple[Tensor, State]:
    rnn = call.rnn
    flat = [weight for direction in weights for weight in direction]
    # cuDNN keeps what the backward pass needs only in training mode. There is no dropout here.
    training = rnn.training or torch.is_grad_enabled() or is_capturing()
    output, *final = OPERATORS[rnn.mode](
        data, as_torch_state(state), flat, rnn.bias, 1, 0.0, training, len(weights) == 2, True
    )
    return output, tuple(final)


def _mirrored(
    call: Call, weights: list[list[Tensor]], data: Tensor, state: State, mask: Tensor, last: Tensor
) -> tuple[Tensor, State]:
    places = torch.arange(data.shape[1], device=data.device)
    mirror = torch.where(mask, last[:, None] - places, places)
    ahead, one = _operate(call, weights[:1], data, tuple(part[:1] for part in state))
    back, other = _operate(call, weights[1:], reorder(data, mirror), tuple(s[1:] for s in state))
    final = tuple(torch.cat(pair) for pair in zip(one, other, strict=True))
    return torch.cat([ahead, reorder(back, mirror)], dim=-1), final


def _last_outputs(output: Tensor, last: Tensor, directions: int) -> Tensor:
    """The forward h from each row's last real step, and the backward h from its first."""
    ends = output[torch.arange(output.shape[0], device=output.device), last]
    if directions == 1:
        return ends[None]
    return torch.stack([ends.chunk(2, dim=1)[0], output[:, 0].chunk(2, dim=1)[1]])
