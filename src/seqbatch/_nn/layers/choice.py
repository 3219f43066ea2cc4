"""Choose a route: try the padded one, and where it has doubts, undo the try and run the rows."""

import logging
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from seqbatch._base.accelerators import is_out_of_memory
from seqbatch._base.messages import add_to
from seqbatch._base.random_state import generators_as_found
from seqbatch._batch.padded.layout import length_axes
from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch import may_have_hooks
from seqbatch._frameworks.torch_graphs import is_capturing, is_exporting_to_onnx, is_in_cuda_graph
from seqbatch._frameworks.torch_stack import is_checkpointed, is_from_checkpoint
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.norm import shares_statistics
from seqbatch._nn.layers.padded.graphs import why_not_exported
from seqbatch._nn.layers.padded.route import rehearse, run_for_onnx, run_padded
from seqbatch._nn.layers.padded.timeline import RefusalError, ShortRowError, WrongAxisError
from seqbatch._nn.layers.rows.route import run_rows
from seqbatch._nn.layers.rows.turns import is_taking_turns
from seqbatch._nn.layers.state import Snapshot


@dataclass
class _Notes:
    """What is known of one module in one mode."""

    takes_rows: bool = False
    # The second pass of a checkpoint must do just what its first did. So once the padded route has
    # been tried in full view of one, it is always tried.
    always_tries: bool = False
    forms: dict[Any, Any] = field(default_factory=dict)


_notes: WeakKeyDictionary[nn.Module, dict[Any, _Notes]] = WeakKeyDictionary()


def run_by(route: str, call: Call) -> Any:
    in_checkpoint = is_checkpointed()
    needs_gradients = torch.is_grad_enabled() or in_checkpoint
    if route == "padded" and not is_capturing():
        return _insist_on_padded(call, needs_gradients)
    mode = (needs_gradients, *_mode_of(call))
    notes = _notes.setdefault(call.module, {}).setdefault(mode, _Notes())
    if is_capturing():
        _check_capture(call, route == "rows" or notes.takes_rows)
        return run_for_onnx(call) if is_exporting_to_onnx() else run_padded(call, needs_gradients)
    if route == "rows" or notes.takes_rows or is_taking_turns():
        return run_rows(call, notes.forms)
    try:
        # Neither a checkpoint nor the other ranks may see a try that is then abandoned.
        if (in_checkpoint and not notes.always_tries) or shares_statistics(call.module):
            rehearse(call, needs_gradients)
        notes.always_tries |= in_checkpoint
        return _try_padded(call, needs_gradients)
    except Exception as error:
        if isinstance(error, ShortRowError) or is_from_checkpoint(error) or is_out_of_memory(error):
            raise
        reason = str(error)
        may_be_a_mistake = isinstance(error, WrongAxisError)
    try:
        result = run_rows(call, notes.forms)
    except Exception as error:
        if may_be_a_mistake:
            add_to(error, reason)
        raise
    notes.takes_rows = not notes.always_tries
    logging.getLogger("seqbatch").info(
        "run_layers takes the rows route for %s: %s", type(call.module).__name__, reason
    )
    return result


def _insist_on_padded(call: Call, needs_gradients: bool) -> Any:
    try:
        return run_padded(call, needs_gradients)
    except RefusalError as error:
        if type(error) is RefusalError:
            add_to(error, 'Leave out route="padded", and the model is called for each sample.')
        raise


def _check_capture(call: Call, takes_rows: bool) -> None:
    """A CUDA graph needs no trial, as plain calls have warmed it up."""
    reason = None if is_in_cuda_graph() else why_not_exported(call)
    if reason or takes_rows:
        raise ValueError(
            f"{type(call.module).__name__} needs the rows route of run_layers, which cannot be "
            "exported or captured in a graph. Export the module itself, and give it one sample at "
            f"a time. {reason or ''}"
        )


def _try_padded(call: Call, needs_gradients: bool) -> Any:
    """If it fails, the model and the random state are as they were."""
    with generators_as_found(call.module) as undo:
        undo.callback(Snapshot(call.module).put_back)
        result = run_padded(call, needs_gradients)
        undo.pop_all()
    return result


def _mode_of(call: Call) -> tuple[Any, ...]:
    """The modes of the model's parts, and the kinds of its arguments."""
    modules = list(call.module.modules())
    axes = [
        (value.data.ndim, length_axes(*value)) if isinstance(value, Padded) else value.ndim
        for value in call.inputs()
    ]
    flags = [value for value in (*call.args, *call.kwargs.values()) if isinstance(value, bool)]
    training = tuple(module.training for module in modules)
    return training, any(map(may_have_hooks, modules)), call.causal, *axes, *call.kwargs, *flags
