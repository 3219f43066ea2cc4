"""Layers that are run as a whole: recurrent ones, encoders and `SyncBatchNorm`."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from seqbatch._batch.padded.padded import Padded
from seqbatch._nn.layers.encoder import ENCODERS, encode, layers_of
from seqbatch._nn.layers.padded.operation import Operation, plain
from seqbatch._nn.layers.padded.rules import attention
from seqbatch._nn.layers.padded.rules.attention import BATCH_FIRST, TIME_FIRST
from seqbatch._nn.layers.padded.rules.norms import on_joined_steps
from seqbatch._nn.layers.padded.steps import Axes, Inexact, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError
from seqbatch._nn.layers.padded.width import map_values
from seqbatch._nn.layers.visible import runs_as_a_whole
from seqbatch._nn.rnn.run import run_padded


def run_module(operation: Operation) -> Any:
    module = operation.args[0]
    run = operation.run
    if not runs_as_a_whole(module):  # a run on another thread has made it visible
        args, kwargs = map_values((operation.args, operation.kwargs), plain)
        return run.resumed(type(module).forward, *args, **kwargs)
    run.require_our_backward()
    steps = operation.argument(1, "src" if isinstance(module, ENCODERS) else "input")
    if not isinstance(steps, Steps):
        raise RefusalError("must take its input from the batch, or nothing at all.")
    if isinstance(module, nn.RNNBase):
        return _run_recurrent(operation, module, steps)
    if isinstance(module, ENCODERS):
        return _run_encoder(operation, module, steps)
    # A SyncBatchNorm must count the real steps with the other ranks.
    norm = Tensor.clone if run.is_rehearsal else partial(type(module).forward, module)
    return run.track(on_joined_steps(steps, norm))


def _run_recurrent(operation: Operation, rnn: nn.RNNBase, steps: Steps) -> tuple[Tensor, Any]:
    attention.require_order(operation, steps, BATCH_FIRST if rnn.batch_first else TIME_FIRST)
    timeline = steps.timeline
    state = map_values(operation.argument(2, "hx"), _initial_state)
    batch = Padded(attention.turned(steps.data, steps), timeline.lengths[:, 0], timeline.mask)
    output, final = run_padded(rnn, batch, state, "auto", True)
    data = attention.turned(output.data, steps).contiguous()
    operation.track_all(final, Steps(data, timeline.without_time(), Axes(-2, ())))
    return operation.run.track(steps.with_data(data, is_zero=True)), final


def _initial_state(value: Any) -> Any:
    if isinstance(value, Inexact) or (isinstance(value, Steps) and value.axes != Axes(-2, ())):
        raise RefusalError("needs an initial state with the samples on axis 1, and no steps.")
    return plain(value)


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
