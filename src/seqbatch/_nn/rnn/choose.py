"""Choose a route, from sizes alone. benchmarks/routes.py checks these rules, and fits the last."""

import torch

from seqbatch._batch.padded.axes import length_list
from seqbatch._frameworks.torch_graphs import is_capturing, is_exporting
from seqbatch._nn.rnn.native import route as native
from seqbatch._nn.rnn.route import GATES, Call

ROUTES = ("native", "dense", "packed")
NOT_NATIVE = "dense or packed"  # as "auto" would choose without Numba

# What packing adds to each time step, in multiply-adds: where it misses oneDNN's fused LSTM; in a
# backward pass; and there for each real step and hidden unit, whose gradient it copies each time.
PACKING_COSTS = (1e6, 5e5, 20.0)


def choose(call: Call, route: str) -> str:
    """The name of the route to take, or an error if that one cannot be taken."""
    fix = 'Use route="auto".' if route in ROUTES else "Remove the module's hooks, or trace it."
    if route not in ROUTES:
        if not call.plain or is_capturing():
            route = "dense" if call.plain else "packed"
        elif not call.data.is_cpu:
            route = "packed"  # cuDNN skips the padding by itself
        elif route == "auto" and _suits_native(call) and not native.why_not(call):
            return "native"
        else:
            route = "dense" if padding_is_cheaper(call, PACKING_COSTS) else "packed"
    if reason := _why_not(call, route):
        raise ValueError(f'route="{route}" {reason}. {fix}')
    return route


def _why_not(call: Call, route: str) -> str | None:
    """The end of a sentence that says why that route cannot take the call, if it cannot."""
    if route == "packed" and is_exporting():
        return "cannot be exported, as the shape of a PackedSequence depends on its lengths"
    if route != "packed" and not call.plain:
        return "would bypass this module's own forward or its hooks"
    return native.why_not(call) if route == "native" else None


def _suits_native(call: Call) -> bool:
    """The kernel shares out rows among the threads, where torch can share out hidden units."""
    hidden = call.rnn.hidden_size
    if hidden < 256:
        return True
    threads = torch.get_num_threads()
    if _is_fused(call):  # oneDNN packs the weights in each call, which a few steps do not repay
        few_rows = threads > 1 and len(call.lengths) * call.directions < 4 * threads
        return not few_rows or call.real_steps < 32
    if call.may_need_gradients:  # our backward pass packs them too, where torch's GRU does not
        return 128 * max([1, *length_list(call.lengths)]) >= hidden
    return threads == 1 or hidden <= 512 or 8 * call.real_steps >= hidden


def native_beats_torch(call: Call, steps: int, rows: int) -> bool:
    """For a plain tensor, where torch's call is exact too, and quicker to begin."""
    rnn = call.rnn
    enough = (steps * rows >= 512 or rnn.hidden_size >= 256) if rnn.mode == "LSTM" else steps >= 8
    return enough and _suits_native(call) and not native.why_not(call)


def padding_is_cheaper(call: Call, costs: tuple[float, float, float]) -> bool:
    """Whether computing a time step's padding costs less than packing adds to that step."""
    rnn = call.rnn
    missed_fusion, backward, copying = costs
    empty_rows = len(call.lengths) - call.real_steps / max([1, *length_list(call.lengths)])
    products = GATES[rnn.mode] * rnn.hidden_size * (rnn.input_size + rnn.hidden_size)
    added = missed_fusion if _is_fused(call) else 0
    if call.may_need_gradients:
        added += backward + copying * call.real_steps * rnn.hidden_size
    return empty_rows * products < added


def _is_fused(call: Call) -> bool:
    one_dnn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    is_lstm = call.rnn.mode == "LSTM" and not call.rnn.proj_size
    return bool(one_dnn and is_lstm and call.data.dtype == torch.float32)
