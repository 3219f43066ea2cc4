"""Call the model once, on the padded tensor."""

from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch import is_compiled_module, may_have_hooks
from seqbatch._frameworks.torch_graphs import require_telling_example
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.padded.count import AS_VALUE, Count
from seqbatch._nn.layers.padded.edges import Edges
from seqbatch._nn.layers.padded.steps import Axes, Inexact, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError, wrong_rows
from seqbatch._nn.layers.padded.tracker import Tracker
from seqbatch._nn.layers.padded.width import AS_NUMBER, Width
from seqbatch._nn.layers.state import leaving_no_trace
from seqbatch._nn.layers.visible import made_visible, runs_as_a_whole
from seqbatch._samples.structure import kind_in_batch, map_fields, map_tensors


def run_padded(call: Call, needs_gradients: bool) -> Any:
    """Raises a `RefusalError` at anything that it cannot vouch for."""
    tracker = _tracker_for(call, needs_gradients)
    result = _run_visibly(call, tracker)
    _check_strangers(call, tracker, needs_gradients)
    return result


def rehearse(call: Call, needs_gradients: bool) -> None:
    """Raise what `run_padded` would, but leave no trace, and take part in no collective."""
    _check_strangers(call, _rehearsed(call, needs_gradients), needs_gradients)


def run_for_onnx(call: Call) -> Any:
    """A row that a rule refuses makes the exported model fail, by an index that is out of range."""
    require_telling_example(call.padded.data)
    found: list[Tensor] = []
    wrong_rows.set(found)
    result = run_padded(call, needs_gradients=False)
    if not found:
        return result
    count = torch.cat(found).sum()[None]

    def checked(tensor: Tensor) -> Tensor:
        return tensor[None].index_select(0, count)[0]

    return map_tensors(result, checked)


def run_in_graph(call: Call) -> Any:
    """For a model without hooks, or layers that run as a whole, as torch.compile traces it."""
    tracker = Tracker(call, needs_gradients=torch.is_grad_enabled(), has_hooks=False)
    return _run_tracked(call, tracker)


def _tracker_for(call: Call, needs_gradients: bool) -> Tracker:
    modules = list(call.module.modules())
    if any(map(is_compiled_module, modules)):
        raise RefusalError(
            "The padded route cannot see into a scripted or compiled module. Give it the plain "
            "module, and compile the code that calls run_layers."
        )
    has_hooks = any(map(may_have_hooks, modules))
    return Tracker(call, needs_gradients=needs_gradients, has_hooks=has_hooks)


def _rehearsed(call: Call, needs_gradients: bool) -> Tracker:
    tracker = _tracker_for(call, needs_gradients)
    tracker.is_rehearsal = True
    with leaving_no_trace(call.module):
        _run_visibly(call, tracker)
    return tracker


def _check_strangers(call: Call, tracker: Tracker, needs_gradients: bool) -> None:
    constants: Any = tracker.constants
    if constants is None or not constants.strangers:
        return
    if not constants.trust_if_in(_rehearsed(call, needs_gradients).constants):
        raise RefusalError(
            f"{type(call.module).__name__} uses a tensor that may have come from the batch in a "
            "way that run_layers cannot follow, such as a scripted function, vmap or "
            "torch.Tensor(x)."
        )


def _run_visibly(call: Call, tracker: Tracker) -> Any:
    try:
        with made_visible(call.module, runs_as_a_whole):
            return _run_tracked(call, tracker)
    except Exception as error:
        # torch may have put an error of its own in the place of ours.
        cause = tracker.refused or (tracker.doubt if isinstance(error, TypeError) else None)
        for kind, words in (Count, AS_VALUE), (Width, AS_NUMBER):
            if cause is None and isinstance(error, TypeError) and kind.__name__ in str(error):
                cause = tracker.refusal("The code", words)  # where only a true number will do
        if cause is None or cause is error:
            raise
        raise cause from error
    finally:
        tracker.close()


def _run_tracked(call: Call, tracker: Tracker) -> Any:
    edges: list[Edges] = []

    def given(value: Padded | Tensor) -> Tensor:
        if isinstance(value, Padded):
            edges.append(Edges(value, len(edges)))
            return tracker.track(edges[-1].given())
        timeline = edges[0].timeline.without_time()
        return tracker.track(Steps(value.clone(), timeline, Axes(-value.ndim, ())))

    def finish(value: Any) -> Any:
        found = tracker.find(value)
        if isinstance(found, Inexact):
            raise found.error
        if isinstance(found, Steps) and not found.axes.times:
            return value
        if isinstance(found, Steps) and found.axes.batch == -value.ndim:
            return edges[found.timeline.source].result(found)
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise RefusalError(
            f"{type(call.module).__name__} must return a tensor that torch's functions have "
            "computed from its input, with the samples on axis 0."
        )

    tracked = call.changed(given)
    tracker.timeline = edges[0].timeline
    with tracker:
        output = tracked.run()
    if error := tracker.refused or tracker.doubt:
        raise error
    return (
        finish(output) if isinstance(output, Tensor) else map_fields(output, finish, kind_in_batch)
    )
