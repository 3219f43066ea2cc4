"""The `forward` of sped-up cells and linear layers, and a recurrent layer's call on one step."""

from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import has_torch_function

from seqbatch._frameworks.torch import has_memory, why_operators_are_needed
from seqbatch._frameworks.torch_backward import PASSES_ARE_KNOWN
from seqbatch._frameworks.torch_graphs import is_in_graph, needs_plain_sizes
from seqbatch._frameworks.torch_stack import may_have_own_backward, own_backward
from seqbatch._nn.rnn import inputs
from seqbatch._nn.rnn.route import GATES, PLAIN_FORWARDS, State, as_state, as_torch_state
from seqbatch._nn.rnn.steps import gradients, launch
from seqbatch._nn.rnn.steps.launch import KERNELS, LINEAR, Step

# From this many weights on, the kernel is faster than torch for these numbers of rows, in training
# and in inference. `python -m benchmarks.decoders sizes` checks them.
_ROWS_WITH_GATES = [
    (2**20, range(1, 65), range(4, 33)),
    (2**19, range(1, 65), range(16, 33)),
    (2**18, range(16, 33), range(16, 33)),
]
_ROWS_WITHOUT_GATES = [(2**21, range(1, 65), range(4, 33)), (2**20, range(1, 65), range(8, 33))]

_WEIGHTS = Step._fields[1:5]

# The linear layers with a call that awaits its backward pass. That call's graph owns the value.
_in_use: WeakValueDictionary[nn.Module, Any] = WeakValueDictionary()


@cache
def rows_that_gain(mode: str, features: int, units: int) -> tuple[range, range] | None:
    """In training and in inference. None for a small layer."""
    gates = GATES.get(mode, 1)
    weights = gates * units * (features if mode == LINEAR else features + units)
    for least, in_training, in_inference in _ROWS_WITH_GATES if gates > 1 else _ROWS_WITHOUT_GATES:
        if weights >= least:
            return in_training, in_inference
    return None


def _suits(module: nn.Module, mode: str, x: Any, features: int, units: int) -> bool:
    """By sizes and settings, and never by a timing, so that runs repeat."""
    # A mode, such as that of `run_layers`, must not see even a look at the shape.
    if type(x) is not Tensor or needs_plain_sizes() or has_torch_function((x,)):
        return False
    if not (gaining := rows_that_gain(mode, features, units)):
        return False
    rows = x.numel() // max(features, 1)  # first, so that a call which goes to torch loses little
    if not (rows in gaining[1] or (rows in gaining[0] and _is_learning(module))):
        return False
    if not (has_memory(x) and x.is_cpu) or x.dtype != torch.float32 or x.shape[-1:] != (features,):
        return False
    if is_in_graph() or torch.is_autocast_enabled("cpu") or why_operators_are_needed():
        return False
    # A checkpoint's two passes must save the same tensors, though only one may run under a mode.
    return PASSES_ARE_KNOWN and not (may_have_own_backward() and own_backward())


def _is_learning(module: nn.Module) -> bool:
    is_training = torch.is_grad_enabled() and module.training
    return is_training and any(weight.requires_grad for weight in module.parameters())


def _run(mode: str, step: Step) -> State:
    """Where a tensor does not fit the kernel, torch converts it or raises its own error."""
    kernel = KERNELS[mode]
    in_order = step.weight_ih.is_contiguous() and (mode == LINEAR or step.weight_hh.is_contiguous())
    if not in_order or kernel.why_not():
        return launch.by_torch(mode, step)
    try:
        done = launch.forward(kernel.worker, mode, step)
    except ValueError:
        return launch.by_torch(mode, step)
    return gradients.attach(mode, step, *done)


def linear(self: nn.Linear, input: Tensor) -> Tensor:
    """The arguments and results of torch's own."""
    if not _suits(self, LINEAR, input, self.in_features, self.out_features):
        return functional.linear(input, self.weight, self.bias)
    x = input if input.ndim == 2 else input.reshape(-1, self.in_features)
    if self not in _in_use and _is_learning(self):
        result = _first_use(self, x)
    else:
        [result] = _run(LINEAR, Step(x, self.weight, self.bias))
    return result if input.ndim == 2 else result.view(input.shape[:-1] + result.shape[1:])


def _first_use(layer: nn.Linear, x: Tensor) -> Tensor:
    """It may be the only one in this batch, and then putting off the gradient gains nothing."""
    result = functional.linear(x, layer.weight, layer.bias)

    def end_use(_: Any) -> None:
        _in_use.pop(layer, None)

    if result.grad_fn is not None:
        result.grad_fn.register_prehook(end_use)
        _in_use[layer] = end_use
    return result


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
    is_step = mode in GATES and _suits(self, mode, input, self.input_size, self.hidden_size)
    state = is_step and input.ndim == 2 and _state_for(mode, hx, len(input), self.hidden_size)
    if not state:
        return kind.forward(self, input, hx)
    weights = (getattr(self, name) for name in _WEIGHTS)
    return as_torch_state(_run(mode, Step(input, *weights, *state)))


def recurrent(self: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    """As `inputs.forward`, but for one step, where each layer is a cell."""
    time = int(self.batch_first)
    mode = self.mode
    is_step = _suits(self, mode, input, self.input_size, self.hidden_size) and input.ndim == 3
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
        weights: list[Any] = [getattr(self, f"{name}_l{layer}", None) for name in _WEIGHTS]
        finals.append(_run(mode, Step(x, *weights, *parts)))
        x = finals[-1][0]
    return x.unsqueeze(time), as_torch_state(tuple(map(torch.stack, zip(*finals, strict=True))))


PLAIN_FORWARDS.add(recurrent)
