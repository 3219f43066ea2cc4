"""`run_rnn`: what each sequence would give if it were run alone."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from seqbatch._base.arguments import require_choice
from seqbatch._batch.padded.packing import pack_rows, pad_rows
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.right_padded import right_padded, zero_padding
from seqbatch._batch.padded.transfer import move
from seqbatch._frameworks.torch import runs_only
from seqbatch._frameworks.torch_graphs import (
    is_capturing,
    is_exporting_to_onnx,
    is_tracing,
    never_compiled,
)
from seqbatch._nn.rnn import dense, onnx
from seqbatch._nn.rnn.checks import check_call, check_module
from seqbatch._nn.rnn.choose import ROUTES, choose
from seqbatch._nn.rnn.native import route as native
from seqbatch._nn.rnn.route import PLAIN_FORWARDS, Call, State, as_state, as_torch_state


def run_rnn(
    rnn: nn.RNNBase,
    padded: Padded,
    state: Tensor | tuple[Tensor, Tensor] | None = None,
    *,
    route: Literal["auto", "native", "dense", "packed"] = "auto",
) -> tuple[Padded, Any]:
    """Run an `nn.LSTM`, `GRU` or `RNN` over a batch, as if each sequence were alone.

    Args:
        rnn: the recurrent layer. Its `batch_first` makes no difference.
        padded: the batch, (B, T, features), padded on either side.
        state: the initial h, or for an LSTM (h, c), in the module's layout; by default zeros.
        route: the code that runs it. All give the same values and gradients, and "auto" takes the
            fastest of our "native" kernel, torch on the "dense" batch, and a "packed" sequence.

    Returns:
        The outputs, (B, T, directions × size) with zeros in the padding, and the final state in the
            module's layout. An empty row keeps its initial state.

    Examples:
        >>> batch = Padded.from_lengths(torch.randn(2, 5, 3), [5, 2])
        >>> output, (h, c) = run_rnn(nn.LSTM(3, 4), batch)
        >>> tuple(output.data.shape), torch.equal(h[0, 1], output.data[1, 1])
        ((2, 5, 4), True)
    """
    require_choice("route", route, ("auto", *ROUTES))
    check_module(rnn)
    return run_padded(rnn, padded, state, route, runs_only(rnn, PLAIN_FORWARDS))


@never_compiled
def run_padded(
    rnn: nn.RNNBase, padded: Padded, state: Any, route: str, plain: bool
) -> tuple[Padded, Any]:
    steps = right_padded(padded, "run_rnn")

    def run(call: Call) -> tuple[Tensor, State]:
        if is_exporting_to_onnx():
            output, final = onnx.run(call)
            return zero_padding(output, steps.mask), final
        chosen = choose(call, route)
        if chosen == "native" and call.real_steps:
            return native.run(call)
        if not (is_capturing() or call.real_steps):
            return _without_steps(call)
        if chosen == "packed":
            return _run_packed(call)
        output, final = dense.run(replace(call, data=zero_padding(call.data, steps.mask)))
        return zero_padding(output, steps.mask), final

    call = Call(rnn, steps.data, steps.lengths, as_state(state), plain)
    output, final = run_checked(run, call)
    mask = padded.mask if padded.mask.ndim == 2 else padded.mask.flatten(1)
    result = Padded(steps.put_back(output).contiguous(), padded.lengths, mask)
    return result, as_torch_state(final)


def run_checked(run: Callable[[Call], tuple[Tensor, State]], call: Call) -> tuple[Tensor, State]:
    """Check the call, and run it in the weights' dtype. The results have the data's.

    Under autocast, torch hands a batch of equal lengths to oneDNN, which fails on a CPU without
    half precision. Bucketing makes such batches common, so training would stop at a random step.
    """
    if not (call.data.is_cpu and torch.is_autocast_enabled("cpu")):
        check_call(call)
        return run(call)
    dtype = getattr(getattr(call.rnn, "weight_ih_l0", None), "dtype", torch.float32)
    given = call.data.dtype if call.data.is_floating_point() else dtype
    data = call.data.to(dtype) if call.data.is_floating_point() else call.data
    state = call.state and tuple(part.to(dtype) for part in call.state)
    with torch.autocast("cpu", enabled=False):
        output, final = run_checked(run, replace(call, data=data, state=state))
    return output.to(given), tuple(part.to(given) for part in final)


def _run_packed(call: Call) -> tuple[Tensor, State]:
    """The packed route: the module's own code, on a `PackedSequence`."""
    if not is_tracing() and call.lengths.all():
        return _run_filled(call)
    # A PackedSequence cannot hold an empty row.
    rows = call.lengths.nonzero()[:, 0]
    lengths = call.lengths[rows]
    rows = move(rows, call.data.device)
    state = call.state and tuple(part[:, rows] for part in call.state)
    output, final = _run_filled(replace(call, data=call.data[rows], lengths=lengths, state=state))
    whole = output.new_zeros(call.data.shape[0], *output.shape[1:]).index_copy(0, rows, output)
    pairs = zip(call.initial_state(), final, strict=True)
    return whole, tuple(old.to(new.dtype).index_copy(1, rows, new) for old, new in pairs)


def _run_filled(call: Call) -> tuple[Tensor, State]:
    packed, final = call.run_module(pack_rows(call.data, call.lengths))
    return pad_rows(packed, call.data.shape[1])[0], final


def _without_steps(call: Call) -> tuple[Tensor, State]:
    """Zeros that depend on every weight, so that `backward` works and DDP finds all gradients."""
    inputs = call.tensors if call.plain else [call.data, *call.rnn.parameters()]
    zero = sum(part.flatten()[:0].sum() for part in inputs)
    state = call.initial_state()
    output = call.data.new_zeros(*call.data.shape[:2], state[0].shape[2] * call.directions)
    return output + zero, tuple(part + zero for part in state)
