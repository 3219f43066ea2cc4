"""`run_layers`."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from seqbatch._base.arguments import require_bool
from seqbatch._batch.padded.padded import Padded, require_padded
from seqbatch._frameworks.torch import is_compiled_module, may_have_hooks
from seqbatch._frameworks.torch_graphs import never_compiled
from seqbatch._nn.layers.padded.edges import Edges
from seqbatch._nn.layers.padded.rules.encoder import ENCODERS
from seqbatch._nn.layers.padded.rules.modules import made_visible
from seqbatch._nn.layers.padded.steps import Inexact, Steps
from seqbatch._nn.layers.padded.tracker import Tracker
from seqbatch._samples.structure import map_tensors, tensors_in


def run_layers(module: nn.Module, padded: Padded, *, causal: bool = False) -> Padded:
    """What `module` gives for each sequence alone, with the new lengths and zeros as padding.

    It takes 1-D and 2-D convolutions and pools; batch, group and instance norm; layers that work on
    each step; recurrent layers; `nn.TransformerEncoder` and its layer; and your own blocks of
    those, with transposes and arithmetic. Any other operation is an error that names it. Batch norm
    takes its statistics from the real steps.

    Args:
        module: is called with one tensor. If it returns several, each becomes a `Padded`.
        padded: the batch, in the layout that the module takes: (B, channels, T) for a convolution,
            and (B, T, features) for an encoder, whatever its `batch_first`.
        causal: whether each step attends only to itself and earlier ones. It needs attention in the
            module, and changes no other layer.

    Examples:
        >>> frames = Padded.from_lengths(torch.randn(2, 9, 4), [9, 5])
        >>> front = nn.Sequential(nn.Conv1d(4, 8, 3, stride=2, padding=1), nn.BatchNorm1d(8))
        >>> output = run_layers(front, frames.transpose(1, 2))
        >>> output.data.shape, output.lengths.tolist()
        (torch.Size([2, 8, 5]), [5, 3])
        >>> run_layers(nn.TransformerEncoderLayer(4, 2), frames, causal=True).data.shape
        torch.Size([2, 9, 4])
    """
    _check_arguments(module, padded, causal)
    if not torch.compiler.is_compiling() or not all(map(_can_be_compiled, module.modules())):
        return _run_eagerly(module, padded, causal)
    # The compiler cannot resume in a loop. So if the model breaks the graph, it gives up on this
    # function, which then runs eagerly, and does not compile the model's parts under the tracker.
    for _ in range(1):
        result = _run_tracked(module, padded, causal, has_hooks=False)
    return result


def _check_arguments(module: Any, padded: Any, causal: Any) -> None:
    require_padded(padded, "run_layers")
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, but is a {type(module).__name__}.")
    if any(map(is_compiled_module, module.modules())):
        raise TypeError(
            "run_layers cannot see what a scripted or compiled module does with time. Give it the "
            "plain module, and compile the code that calls run_layers."
        )
    has_attention = any(isinstance(part, nn.MultiheadAttention) for part in module.modules())
    if require_bool("causal", causal) and not has_attention:
        raise ValueError(
            "causal=True masks attention, and this module has none. To make a convolution causal, "
            "pad its input on the left, as with nn.ConstantPad1d((kernel_size - 1, 0), 0)."
        )


def _can_be_compiled(module: nn.Module) -> bool:
    return not (isinstance(module, (nn.RNNBase, nn.SyncBatchNorm)) or may_have_hooks(module))


@never_compiled
def _run_eagerly(module: nn.Module, padded: Padded, causal: bool) -> Padded:
    with made_visible(module):
        return _run_tracked(module, padded, causal, any(map(may_have_hooks, module.modules())))


def _run_tracked(module: nn.Module, padded: Padded, causal: bool, has_hooks: bool) -> Padded:
    edges = Edges(padded)
    tracker = Tracker(
        module, causal=causal, follows_time=_leaves_the_order_to_us(module), has_hooks=has_hooks
    )
    data = tracker.track(edges.given())
    with tracker:
        output = module(data)

    def finish(tensor: Tensor) -> Padded | Tensor:
        found = tracker.find(tensor)
        if isinstance(found, Inexact):
            raise found.error
        if isinstance(found, Steps) and not found.axes.times:
            return tensor
        if not isinstance(found, Steps) or found.axes.batch != -tensor.ndim:
            raise ValueError(_not_a_batch(module))
        return edges.result(found)

    if isinstance(output, Tensor):
        return cast(Padded, finish(output))
    if not list(tensors_in(output)):
        raise ValueError(_not_a_batch(module))
    return cast(Padded, map_tensors(output, finish))


def _leaves_the_order_to_us(module: nn.Module) -> bool:
    """Whether only torch's own code calls its recurrent and attention layers, if it has any."""
    if type(module).forward is nn.Sequential.forward:
        return all(map(_leaves_the_order_to_us, module.children()))
    kinds = (nn.RNNBase, nn.MultiheadAttention)
    if isinstance(module, (*kinds, *ENCODERS)):
        return True
    return not any(isinstance(part, kinds) for part in module.modules())


def _not_a_batch(module: nn.Module) -> str:
    return (
        f"{type(module).__name__} must return a tensor that torch's functions have computed from "
        "its input, with the samples on axis 0. If it has transposed them, transpose them back."
    )
