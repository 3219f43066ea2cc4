"""The `forward` of sped-up cells and linear layers, and a recurrent layer's call on one step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from seqbatch._frameworks.torch import has_memory, why_operators_are_needed
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._frameworks.torch_stack import is_checkpointed
from seqbatch._nn.rnn import inputs
from seqbatch._nn.rnn.route import GATES, PLAIN_FORWARDS, State, as_state, as_torch_state
from seqbatch._nn.rnn.steps import gradients
from seqbatch._nn.rnn.steps.job import SMALLEST
from seqbatch._nn.rnn.steps.launch import KERNELS, LINEAR, Step, by_torch

# Beyond these, torch is as fast. `python -m benchmarks.decoders sizes` checks them.
_MOST_ROWS = 64
_FEWEST_WEIGHTS = 2**16
_FEWEST_PRODUCTS = 2**20

_WEIGHTS = Step._fields[1:5]


def is_large(mode: str, features: int, units: int) -> bool:
    """Whether a layer of these sizes can gain."""
    weights = units * (features if mode == LINEAR else GATES[mode] * (features + units))
    return min(features, units) >= SMALLEST and weights >= _FEWEST_WEIGHTS


def _suits(mode: str, x: Any, features: int, units: int) -> bool:
    """It goes by this call alone, so the same call always gives the same bits."""
    if is_in_graph() or not (is_large(mode, features, units) and type(x) is Tensor and x.is_cpu):
        return False
    if not 0 < x.numel() <= _MOST_ROWS * features or x.is_nested or x.shape[-1] != features:
        return False
    if mode == LINEAR and x.numel() * units < _FEWEST_PRODUCTS:
        return False
    if has_torch_function((x,)) or torch.is_autocast_enabled("cpu") or why_operators_are_needed():
        return False
    # The two passes of a checkpoint must save the same tensors, though only one may have a mode.
    return x.dtype == torch.float32 and not is_checkpointed()


def _run(mode: str, step: Step) -> State:
    """Where a tensor does not fit, torch converts it or raises its own error."""
    rows, features = step.x.shape
    columns = step.weight_ih.shape[0]
    units = columns // GATES.get(mode, 1)
    state = (rows, units)
    shapes = (rows, features), (columns, features), (columns,), (columns, units), (columns,)
    fits = all(
        t is None or (has_memory(t) and t.is_cpu and t.dtype == torch.float32 and t.shape == shape)
        for t, shape in zip(step, (*shapes, state, state), strict=True)
    )
    in_order = all(w is None or w.is_contiguous() for w in (step.weight_ih, step.weight_hh))
    if fits and in_order and units >= SMALLEST and not KERNELS[mode].why_not():
        return gradients.run(mode, step)
    return by_torch(mode, step)


def linear(self: nn.Linear, input: Tensor) -> Tensor:
    """The arguments and results of torch's own."""
    if not _suits(LINEAR, input, self.in_features, self.out_features):
        return functional.linear(input, self.weight, self.bias)
    if input.ndim == 2:
        return _run(LINEAR, Step(input, self.weight, self.bias))[0]
    [result] = _run(LINEAR, Step(input.reshape(-1, self.in_features), self.weight, self.bias))
    return result.view(*input.shape[:-1], -1)


def _state_for(mode: str, hx: Any, *shape: int) -> State | None:
    """None if the given state is not of this shape."""
    parts = 2 if mode == "LSTM" else 1
    state = as_state(hx) or (torch.zeros(shape, dtype=torch.float32),) * parts
    return state if [getattr(part, "shape", None) for part in state] == [shape] * parts else None


def cell(self: Any, input: Tensor, hx: Any = None) -> Any:
    """The arguments and results of torch's own."""
    kind: Any = nn.LSTMCell
    mode = "LSTM"
    if isinstance(self, nn.GRUCell):
        kind, mode = nn.GRUCell, "GRU"
    elif isinstance(self, nn.RNNCell):
        kind, mode = nn.RNNCell, f"RNN_{self.nonlinearity.upper()}"
    is_step = mode in GATES and _suits(mode, input, self.input_size, self.hidden_size)
    state = is_step and input.ndim == 2 and _state_for(mode, hx, len(input), self.hidden_size)
    if not state:
        return kind.forward(self, input, hx)
    weights = (getattr(self, name) for name in _WEIGHTS)
    return as_torch_state(_run(mode, Step(input, *weights, *state)))


def recurrent(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """As `inputs.forward`, but for one step, where each layer is a cell."""
    time = int(self.batch_first)
    mode = self.mode
    is_step = _suits(mode, input, self.input_size, self.hidden_size) and input.ndim == 3
    if not is_step or input.shape[time] != 1 or self.bidirectional or self.proj_size:
        return inputs.forward(self, input, hx)
    x = input.squeeze(time)
    state = _state_for(mode, hx, self.num_layers, len(x), self.hidden_size)
    if state is None:
        return inputs.forward(self, input, hx)
    finals = []
    for layer, parts in enumerate(zip(*(part.unbind() for part in state), strict=True)):
        if layer:
            x = functional.dropout(x, self.dropout, self.training)
        weights = (getattr(self, f"{name}_l{layer}", None) for name in _WEIGHTS)
        finals.append(_run(mode, Step(x, *weights, *parts)))
        x = finals[-1][0]
    return x.unsqueeze(time), as_torch_state(tuple(map(torch.stack, zip(*finals, strict=True))))


PLAIN_FORWARDS.add(recurrent)
