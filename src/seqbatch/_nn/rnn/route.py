"""What the routes share. Each takes a `Call`, and gives the output and the final state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._batch.padded.axes import length_list
from seqbatch._frameworks.torch import attributes_of

State = tuple[Tensor, ...]  # (h,) or (h, c), each (layers × directions, B, size)

# By the module's `mode`.
GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
OPERATORS: dict[str, Any] = {mode: getattr(torch, mode.lower()) for mode in GATES}
FORWARDS: dict[str, Any] = {mode: getattr(nn, mode.partition("_")[0]).forward for mode in GATES}

# Those, and the `forward` of a sped-up module, which gives the same results.
PLAIN_FORWARDS = set(FORWARDS.values())


@cache
def _weight_shapes(
    mode: str, inputs: int, hidden: int, projection: int, bias: bool, layers: int, directions: int
) -> dict[str, tuple[int, ...]]:
    gates = GATES[mode] * hidden
    size = projection or hidden
    shapes: dict[str, tuple[int, ...]] = {}
    for layer, suffix in product(range(layers), ("", "_reverse")[:directions]):
        shapes[f"weight_ih_l{layer}{suffix}"] = (gates, size * directions if layer else inputs)
        shapes[f"weight_hh_l{layer}{suffix}"] = (gates, size)
        if bias:
            shapes[f"bias_ih_l{layer}{suffix}"] = (gates,)
            shapes[f"bias_hh_l{layer}{suffix}"] = (gates,)
        if projection:
            shapes[f"weight_hr_l{layer}{suffix}"] = (size, hidden)
    return shapes


@dataclass(frozen=True)
class Call:
    """A module, and what it is to run on."""

    rnn: nn.RNNBase
    data: Tensor  # (B, T, F), padded on the right
    lengths: Tensor  # (B,), on the CPU; some may be 0, but not all
    state: State | None  # None for zeros
    plain: bool  # calling the module would do nothing but what torch's own `forward` does

    @property
    def directions(self) -> int:
        return 2 if self.rnn.bidirectional else 1

    @property
    def real_steps(self) -> int:
        return sum(length_list(self.lengths))

    @property
    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """What the module's sizes call for, by name and in torch's order."""
        rnn = self.rnn
        sizes = (rnn.input_size, rnn.hidden_size, rnn.proj_size)
        return _weight_shapes(rnn.mode, *sizes, rnn.bias, rnn.num_layers, self.directions)

    @cached_property
    def weights(self) -> list[Tensor]:
        """By name: a parametrized module or a DataParallel replica has no such parameters."""
        return attributes_of(self.rnn, self.weight_shapes)

    def weights_of(self, own: slice) -> list[list[Tensor]]:
        """For each of those layers and directions, which are counted as in the state."""
        each = len(self.weights) // (self.rnn.num_layers * self.directions)
        return [self.weights[at * each : (at + 1) * each] for at in range(own.start, own.stop)]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.data, *(self.state or ()), *self.weights]

    @property
    def may_need_gradients(self) -> bool:
        # Reentrant checkpointing runs without gradients, then with, and must draw the same dropout.
        if self.rnn.training and self.rnn.dropout > 0:
            return True
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in self.tensors)

    def state_shapes(self) -> list[tuple[int, int, int]]:
        rnn = self.rnn
        output_size = getattr(rnn, "proj_size", 0) or rnn.hidden_size  # a quantized module has none
        sizes = [output_size, rnn.hidden_size] if rnn.mode == "LSTM" else [output_size]
        return [(rnn.num_layers * self.directions, self.lengths.shape[0], size) for size in sizes]

    def initial_state(self) -> State:
        return self.state or tuple(self.data.new_zeros(shape) for shape in self.state_shapes())

    def run_module(self, given: Any) -> tuple[Any, State]:
        """The module's own code, on a tensor or a `PackedSequence`."""
        rnn = self.rnn
        state = [as_torch_state(self.state)] if self.state else []
        output, final = FORWARDS[rnn.mode](rnn, given, *state) if self.plain else rnn(given, *state)
        return output, tuple(final) if rnn.mode == "LSTM" else (final,)


def through_layers(
    call: Call, data: Tensor, run_layer: Callable[[Tensor, slice], tuple[Tensor, State]]
) -> tuple[Tensor, State]:
    """Run each layer, with dropout between them. The slice picks its weights and states."""
    rnn = call.rnn
    count = call.directions
    finals = []
    for layer in range(rnn.num_layers):
        if layer:
            data = nn.functional.dropout(data, rnn.dropout, rnn.training)
        data, final = run_layer(data, slice(layer * count, (layer + 1) * count))
        finals.append(final)
    if len(finals) == 1:
        return data, finals[0]
    return data, tuple(torch.cat(parts) for parts in zip(*finals, strict=True))


def as_state(state: Any) -> State | None:
    if state is None:
        return None
    return tuple(state) if isinstance(state, tuple | list) else (state,)


def as_torch_state(state: State) -> Any:
    """(h, c) for an LSTM, and otherwise the bare h."""
    return state if len(state) == 2 else state[0]
