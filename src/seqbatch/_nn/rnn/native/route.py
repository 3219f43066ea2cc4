"""Which calls the kernel can take, and a module's layers one after another."""

import torch
from torch import Tensor

from seqbatch._batch.padded.capture import is_capturing
from seqbatch._batch.padded.order import StepOrder, order_of_padded
from seqbatch._frameworks.torch import has_memory, why_operators_are_needed
from seqbatch._nn.rnn.native.kernels import BACKWARD, FORWARD
from seqbatch._nn.rnn.native.layer import run_layer
from seqbatch._nn.rnn.native.sizes import Sizes
from seqbatch._nn.rnn.route import BYPASSES, Call, State, through_layers

COMPUTES_PADDING = False


def why_not(call: Call) -> str | None:
    if not call.plain:
        return BYPASSES
    if is_capturing():
        return "cannot be traced or exported"
    if reason := why_operators_are_needed():
        return reason
    if call.rnn.proj_size:
        return "does not take an LSTM with a projection"
    if not call.rnn.input_size:
        return "needs at least one input feature"
    for tensor in call.tensors:
        if not tensor.is_cpu:
            return f"runs only on the CPU, but a tensor is on {tensor.device}"
        if tensor.dtype != torch.float32:
            return f"takes only float32, but a tensor is {tensor.dtype}"
        if not has_memory(tensor):
            return f"takes only plain, dense tensors, but got a {type(tensor).__name__}"
    reason = FORWARD[call.rnn.mode].why_not()
    if reason is None and call.may_need_gradients:
        return BACKWARD[call.rnn.mode].why_not()
    return reason


def run(call: Call) -> tuple[Tensor, State]:
    return run_in_order(call, order_of_padded(call.lengths.tolist(), call.data.shape[1]))


def run_in_order(call: Call, order: StepOrder) -> tuple[Tensor, State]:
    """The data may have any layout that `order` describes, and the output has the same."""
    rnn = call.rnn

    def one_layer(data: Tensor, own: slice) -> tuple[Tensor, State]:
        state: list[Tensor | None] = [None, None] if rnn.mode == "LSTM" else [None]
        if call.state is not None:
            state = [part[own] for part in call.state]
        weights = [weight for direction in call.weights[own] for weight in direction]
        sizes = Sizes(rnn.mode, data.shape[-1], rnn.hidden_size, call.directions, order)
        output, *final = run_layer(sizes, data, state, weights)
        return output, tuple(final)

    return through_layers(call, call.data.contiguous(), one_layer)
