"""Choose a route."""

import torch
from torch import Tensor, nn

from seqbatch._collate.capture import is_capturing
from seqbatch._nn.rnn import dense, packed
from seqbatch._nn.rnn.route import FORWARDS, Call, Route

ROUTES: dict[str, Route] = {"dense": dense, "packed": packed}

# Nanoseconds on the CPU, as (dense, packed), by kernel and by whether there is a backward pass.
# Fitted by non-negative least squares to 700 random modules and batches; benchmarks/recurrent.py
# checks the choices on a grid. Each is for one: call, pass (layer × direction), step of a pass,
# hidden value, multiplication, weight at a step, weight, and hidden value at a step. That last term
# is the packed backward pass, which copies the whole gradient at every step.
_COSTS = {
    ("fused", True): (
        (47e4, 80e4, 19e3, 36, 0.047, 0, 3.4, 0),
        (83e4, 36e4, 190e3, 65, 0.058, 0.44, 1.1, 1.0),
    ),
    ("fused", False): (
        (24e4, 34e4, 2.7e3, 15, 0.015, 0.017, 0.84, 0),
        (45e4, 7.2e4, 24e3, 29, 0.020, 0.11, 0.72, 0),
    ),
    ("gated", True): (
        (36e4, 23e4, 210e3, 42, 0.038, 0.53, 1.5, 0),
        (76e4, 11e4, 240e3, 37, 0.053, 0.30, 2.0, 1.1),
    ),
    ("gated", False): (
        (35e4, 11e4, 27e3, 16, 0.017, 0.18, 0.63, 0),
        (47e4, 3.2e4, 28e3, 15, 0.025, 0.096, 0.094, 0),
    ),
    ("simple", True): (
        (2e4, 62e4, 66e3, 29, 0.022, 0.81, 0.65, 0),
        (58e4, 14e4, 89e3, 36, 0.039, 0.62, 0.95, 0.28),
    ),
    ("simple", False): (
        (12e4, 32e4, 10e3, 9.9, 0.0089, 0.25, 1.2, 0),
        (42e4, 6.6e4, 10e3, 9.1, 0.017, 0.11, 1.0, 0),
    ),
}


def is_plain(rnn: nn.RNNBase) -> bool:
    """Whether calling the module does nothing but what torch's own `forward` does."""
    forward = getattr(rnn.forward, "__func__", None)
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    hooked = any(
        getattr(rnn, f"_{kind}", None) or getattr(nn.modules.module, f"_global_{kind}", None)
        for kind in kinds
    )
    return forward in FORWARDS.values() and not hooked


def choose(call: Call, route: str) -> str:
    """The name of the route to take, or an error if a forced one cannot be."""
    if route == "auto":
        route = "dense" if call.plain and (is_capturing() or _prefers_dense(call)) else "packed"
    if reason := ROUTES[route].why_not(call):
        raise ValueError(f'route="{route}" {reason}. Use route="auto", on a module without hooks.')
    return route


def _prefers_dense(call: Call) -> bool:
    rnn, data, lengths = call.rnn, call.data, call.lengths
    if not data.is_cpu:
        return False  # cuDNN skips padding by itself
    parameters = [weight for some in call.weights for weight in some]
    backward = torch.is_grad_enabled() and any(t.requires_grad for t in (data, *parameters))
    backward = backward or (rnn.training and rnn.dropout > 0)
    weights, passes = sum(p.numel() for p in parameters), rnn.num_layers * (1 + rnn.bidirectional)
    steps = data.shape[1]

    def cost(prices: tuple[float, ...], frames: int) -> float:
        values = frames * passes * rnn.hidden_size
        amounts = (1, passes, steps * passes, values, frames * weights, steps * weights, weights)
        return sum(p * n for p, n in zip(prices, (*amounts, steps * values), strict=True))

    dense, packed = _COSTS[_kernel(rnn, data), backward]
    return cost(dense, len(data) * steps) < cost(packed, int(lengths.sum()))


def _kernel(rnn: nn.RNNBase, data: Tensor) -> str:
    one_dnn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    if rnn.mode == "LSTM" and one_dnn and data.dtype == torch.float32 and not rnn.proj_size:
        return "fused"
    return "gated" if rnn.mode in ("LSTM", "GRU") else "simple"
