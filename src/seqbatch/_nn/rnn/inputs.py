"""The `forward` of a sped-up module: a tensor, a `PackedSequence` or a `Padded`, by any route."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from seqbatch._batch.padded.order import StepOrder, order_of_packed
from seqbatch._batch.padded.packing import gather_steps, read_order, scatter_steps
from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch_graphs import is_capturing, is_exporting_to_onnx, never_compiled
from seqbatch._nn.rnn import dense
from seqbatch._nn.rnn.choose import choose, native_beats_torch
from seqbatch._nn.rnn.native import route as native
from seqbatch._nn.rnn.route import FORWARDS, PLAIN_FORWARDS, Call, State, as_state, as_torch_state
from seqbatch._nn.rnn.run import run_checked, run_padded


@never_compiled
def forward(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """The arguments and results of torch's own, and a `Padded` for a `Padded`."""
    if isinstance(input, Padded):
        return run_padded(self, input, hx, "auto", True)
    data = input.data if isinstance(input, PackedSequence) else input
    if is_exporting_to_onnx() and data is input and data.ndim == 3:
        axes = (0, 0) if self.batch_first else (0, 1)
        data = data.transpose(*axes)
        batch = Padded.from_lengths(data, torch.full(data.shape[:1], data.shape[1]))
        steps, final = run_padded(self, batch, hx, "auto", True)
        return steps.data.transpose(*axes), final
    if type(data) in (Tensor, nn.Parameter) and data.is_cpu and not is_capturing():
        if isinstance(input, PackedSequence):
            return _forward_packed(self, input, as_state(hx))
        if data.ndim in (2, 3) and data.numel() and data.shape[-1] == self.input_size:
            output, final = _forward_tensor(self, data, as_state(hx))
            return output, as_torch_state(final)
    return FORWARDS[self.mode](self, input, hx)


PLAIN_FORWARDS.add(forward)


def _forward_tensor(rnn: nn.RNNBase, data: Tensor, state: State | None) -> tuple[Tensor, State]:
    if data.ndim == 2:  # one sequence, without a batch axis
        axis = 0 if rnn.batch_first else 1
        state = state and tuple(part.unsqueeze(1) for part in state)
        output, final = _forward_tensor(rnn, data.unsqueeze(axis), state)
        return output.squeeze(axis), tuple(part.squeeze(1) for part in final)
    steps, rows = data.shape[1::-1] if rnn.batch_first else data.shape[:2]
    call = Call(rnn, data, torch.full((rows,), steps, device="cpu"), state, True)
    return run_checked(partial(_run_tensor, steps, rows), call)


def _run_tensor(steps: int, rows: int, call: Call) -> tuple[Tensor, State]:
    if not native_beats_torch(call, steps, rows):
        return call.run_module(call.data)
    # Time first in memory, as torch's result is, so that the same views of it work.
    axes = (0, 1) if call.rnn.batch_first else (0, 0)
    order = order_of_packed([rows] * steps, (steps, rows))
    output, final = native.run_in_order(replace(call, data=call.data.transpose(*axes)), order)
    return output.transpose(*axes), final


def _forward_packed(
    rnn: nn.RNNBase, packed: PackedSequence, state: State | None
) -> tuple[PackedSequence, Any]:
    if packed.data.ndim != 2:
        raise ValueError(
            "A recurrent module needs a PackedSequence with data of shape (steps, features), but "
            f"got {tuple(packed.data.shape)}. Embed tokens before you pack them."
        )
    order, _ = read_order(packed)
    lengths = torch.from_numpy(order.lengths)

    def run(call: Call) -> tuple[Tensor, State]:
        longest_first = _permuted(call.state or (), packed.sorted_indices) or None
        output, final = _run_sorted(replace(call, state=longest_first), order)
        return output, _permuted(final, packed.unsorted_indices)

    output, final = run_checked(run, Call(rnn, packed.data[None], lengths, state, True))
    return PackedSequence(output, *packed[1:]), as_torch_state(final)


def _permuted(state: State, order: Tensor | None) -> State:
    return state if order is None else tuple(part.index_select(1, order) for part in state)


def _run_sorted(call: Call, order: StepOrder) -> tuple[Tensor, State]:
    """The call's data is (1, real steps, F), and its rows are longest first."""
    route = choose(call, "auto")
    data = call.data.squeeze(0)
    if route == "native":
        return native.run_in_order(replace(call, data=data), order)
    if route == "packed":
        output, final = call.run_module(PackedSequence(data, torch.from_numpy(order.batch_sizes)))
        return output.data, final
    order = order.padded(order.rows, len(order.batch_sizes))
    output, final = dense.run(replace(call, data=scatter_steps(data, order)))
    return gather_steps(output, order), final
