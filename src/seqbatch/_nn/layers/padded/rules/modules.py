"""Layers that are run as a whole: recurrent ones, encoders and `SyncBatchNorm`.

A mode sees functions, and not modules. So for the time of a run, each such layer's `forward` is a
function that a mode can see. Without a tracker, as on another thread, that runs the class's own.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from seqbatch._batch.padded.padded import Padded
from seqbatch._nn.layers.padded.operation import Operation, map_values, plain
from seqbatch._nn.layers.padded.rules import attention
from seqbatch._nn.layers.padded.rules.attention import BATCH_FIRST, TIME_FIRST
from seqbatch._nn.layers.padded.rules.encoder import ENCODERS, encode, is_torchs_own, layers_of
from seqbatch._nn.layers.padded.rules.norms import on_joined_steps
from seqbatch._nn.layers.padded.steps import Axes, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError
from seqbatch._nn.rnn.route import PLAIN_FORWARDS
from seqbatch._nn.rnn.run import run_padded

_lock = threading.Lock()
_runs: Counter[int] = Counter()  # how many are using each module, by its id


def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if has_torch_function(tensors):
        return handle_torch_function(call_module, tensors, module, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """By this name, the stack shows that it is no hook."""
    return call_module(module, *args, **kwargs)


def _has_own_forward(module: nn.Module) -> bool:
    """Set on the object, and not by a run on another thread."""
    own = vars(module).get("forward")
    return own is not None and getattr(own, "func", None) is not forward


def _runs_as_a_whole(module: nn.Module) -> bool:
    if isinstance(module, ENCODERS):
        return all(is_torchs_own(part) and not _has_own_forward(part) for part in module.modules())
    is_known = type(module).forward in (*PLAIN_FORWARDS, nn.SyncBatchNorm.forward)
    return is_known and not _has_own_forward(module)


@contextmanager
def made_visible(model: nn.Module) -> Iterator[None]:
    with _lock:
        modules = [module for module in model.modules() if _runs_as_a_whole(module)]
        for module in modules:
            _runs[id(module)] += 1
            vars(module)["forward"] = partial(forward, module)
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _runs[id(module)] -= 1
                if not _runs[id(module)]:
                    del _runs[id(module)], vars(module)["forward"]


def run_module(operation: Operation) -> Any:
    module = operation.args[0]
    steps = operation.argument(1, "src" if isinstance(module, ENCODERS) else "input")
    if not isinstance(steps, Steps):
        raise RefusalError("must take its input from the batch, or nothing at all.")
    if isinstance(module, nn.RNNBase):
        return _run_recurrent(operation, module, steps)
    if isinstance(module, ENCODERS):
        return _run_encoder(operation, module, steps)
    # A SyncBatchNorm must count the real steps with the other ranks.
    return operation.run.track(on_joined_steps(steps, partial(type(module).forward, module)))


def _run_recurrent(operation: Operation, rnn: nn.RNNBase, steps: Steps) -> tuple[Tensor, Any]:
    attention.require_order(operation, steps, BATCH_FIRST if rnn.batch_first else TIME_FIRST)
    timeline = steps.timeline
    state = map_values(operation.argument(2, "hx"), plain)
    batch = Padded(attention.turned(steps.data, steps), timeline.lengths[:, 0], timeline.mask)
    output, final = run_padded(rnn, batch, state, "auto", True)
    data = attention.turned(output.data, steps)
    operation.track_all(final, Steps(data, timeline.without_time(), Axes(-2, ())))
    return operation.run.track(steps.with_data(data, is_zero=True)), final


def _run_encoder(operation: Operation, encoder: nn.Module, steps: Steps) -> Any:
    """With any other argument, or off the CPU, its own code runs under the tracker."""
    run = operation.run
    others = map_values(operation.args[2:], plain)
    options = {name: plain(value) for name, value in operation.kwargs.items() if name != "src"}
    are_defaults = all(value is None or value is False for value in (*others, *options.values()))
    if not (are_defaults and attention.can_join(steps)):
        return run.resumed(type(encoder).forward, encoder, steps.data, *others, **options)
    for layer in layers_of(encoder):
        wanted = BATCH_FIRST if layer.self_attn.batch_first else TIME_FIRST
        attention.require_order(operation, steps, wanted)
    encoded = attention.by_groups(steps, partial(encode, encoder, causal=run.causal))
    return run.track(steps.with_data(encoded, is_zero=True))
