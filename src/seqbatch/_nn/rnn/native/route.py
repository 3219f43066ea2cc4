"""Which calls the kernel can take, and a module's layers, each as an autograd function."""

from functools import lru_cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.order import StepOrder, order_of_padded
from seqbatch._frameworks.torch import has_memory, why_operators_are_needed
from seqbatch._frameworks.torch_graphs import is_capturing, never_compiled
from seqbatch._nn.rnn.native import launch
from seqbatch._nn.rnn.native.kernels import BACKWARD, FORWARD, layer_by_torch
from seqbatch._nn.rnn.native.sizes import Sizes
from seqbatch._nn.rnn.route import Call, State, through_layers

# A stream or a decoder calls with the same few sizes again and again. These hold no tensor.
_order = lru_cache(maxsize=4)(order_of_padded)
_sizes = lru_cache(maxsize=16)(Sizes)


def why_not(call: Call) -> str | None:
    """The end of a sentence that says why the kernel cannot take a plain call, if it cannot."""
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
    return run_in_order(call, _order(tuple(call.lengths.tolist()), call.data.shape[1]))


def run_in_order(call: Call, order: StepOrder) -> tuple[Tensor, State]:
    """The data may have any layout that `order` describes, and the output has the same."""
    rnn = call.rnn
    threads = torch.get_num_threads()

    def one_layer(data: Tensor, own: slice) -> tuple[Tensor, State]:
        state: list[Tensor | None] = [None, None] if rnn.mode == "LSTM" else [None]
        if call.state is not None:
            state = [part[own] if rnn.num_layers > 1 else part for part in call.state]
        sizes = _sizes(rnn.mode, data.shape[-1], rnn.hidden_size, call.directions, order, threads)
        output, *final = _run_layer(sizes, data, state, [*chain(*call.weights_of(own))])
        return output, tuple(final)

    return through_layers(call, call.data.contiguous(), one_layer)


def _run_layer(
    sizes: Sizes, data: Tensor, state: list[Tensor | None], weights: list[Tensor]
) -> tuple[Tensor, ...]:
    """The output, and then each part of the final state. A part that is None starts at zero."""
    tensors = (data, *state, *weights)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        results: tuple[Tensor, ...] = _Layer.apply(sizes, len(state), *tensors)  # type: ignore[no-untyped-call]
        return results
    worker = FORWARD[sizes.mode].worker
    output, final, _ = launch.forward(worker, sizes, data, state, weights, training=False)
    return output, *final


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: Sizes, parts: int, data: Tensor, *rest: Any) -> Any:
        worker = FORWARD[sizes.mode].worker
        output, final, records = launch.forward(
            worker, sizes, data, rest[:parts], rest[parts:], True
        )
        ctx.sizes = sizes
        ctx.parts = parts
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(records, data, *rest)  # not the output, which may change in place
        return output, *final

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        records, *inputs = ctx.saved_tensors
        needed = ctx.needs_input_grad[2:]
        parts = ctx.parts
        if torch.is_grad_enabled() or not all(g is None or has_memory(g) for g in gradients):
            return None, None, *_differentiate_again(ctx.sizes, parts, inputs, needed, gradients)
        weights = inputs[1 + parts :]
        to_data, to_state, to_weights = launch.backward(
            BACKWARD[ctx.sizes.mode].worker,
            ctx.sizes,
            inputs[0],
            weights,
            records,
            gradients,
            needed[0],
            any(needed[1 + parts :]),
        )
        found = (to_data, *to_state, *to_weights)
        return None, None, *(g if need else None for g, need in zip(found, needed, strict=True))


def _differentiate_again(
    sizes: Sizes, parts: int, inputs: list[Any], needed: Any, gradients: Any
) -> list[Tensor | None]:
    """By torch's operators, as the kernel can neither `create_graph` nor batch gradients."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # As views, the inputs are distinct even if one is another, or was computed from it.
        inputs = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        results = layer_by_torch(sizes, inputs[0], inputs[1 : 1 + parts], inputs[1 + parts :])
    used = [pair for pair in zip(results, gradients, strict=True) if pair[1] is not None]
    if not used:
        return [None] * len(inputs)
    results, gradients = zip(*used, strict=True)
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    found = iter(
        torch.autograd.grad(
            results, wanted, gradients, create_graph=create_graph, allow_unused=True
        )
    )
    return [next(found) if need else None for need in needed]
