"""`run_layers`."""

from typing import Any, Literal

import torch
from torch import nn

from seqbatch._base.arguments import require_bool, require_choice
from seqbatch._batch.padded.padded import Padded, require_padded
from seqbatch._frameworks.torch_graphs import is_exporting_to_onnx, never_compiled
from seqbatch._frameworks.torch_modules import call_inside
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.choice import run_by
from seqbatch._nn.layers.padded.graphs import can_be_compiled
from seqbatch._nn.layers.padded.route import run_in_graph
from seqbatch._nn.layers.rows.samples import Samples
from seqbatch._nn.modes import modes_as_found


def run_layers(
    module: nn.Module,
    padded: Padded,
    *args: Any,
    causal: bool = False,
    route: Literal["auto", "padded", "rows"] = "auto",
    **kwargs: Any,
) -> Any:
    """Run any model on a batch, so that each sample gets what it would get alone.

    The model is written for plain tensors, and needs no change. Batch norm in training takes its
    statistics from the real steps of all the samples. An empty row stays empty.

    The rows route calls the module once for each sample, and so differs from one call:

    - Your hooks run once for each sample.
    - Each call has its own copy of the modules' attributes, with their lists and dicts. Afterwards
      the model has the first sample's. Other objects and global variables are shared.
    - Buffers advance once for each batch. If the samples write different values into a saved
      buffer, it gets their mean.
    - Batch norm in training cannot be inside `checkpoint`. Put `checkpoint` around `run_layers`.
    - Sharded parameters are refused. The model's own code must call no collective, and from torch
      2.13 one is refused too.
    - The first call also tries a sample of other lengths, without gradients, to learn which axes of
      the result are time.

    Args:
        module: the model or layer. Under `DistributedDataParallel`, pass the wrapper itself.
        padded: the batch, in the layout that the module takes: (B, channels, T) for a convolution,
            and (B, T, features) for a recurrent layer or an encoder, whatever its `batch_first`.
        *args: the module's further arguments. A `Padded` gives each sample its own steps, so pass
            a mask as `padded.with_data(padded.mask)`. Any other tensor must have one row for each
            sample, as `padded.lengths` has. Other values are passed as they are.
        causal: whether each step attends only to itself and earlier ones, in the self-attention of
            every `nn.MultiheadAttention`. It changes no other layer.
        route: "padded" calls the module once, with a rule for each operation, and raises an error
            at an operation that has none. "rows" calls it once for each sample, and takes any
            operation. "auto" tries "padded" and falls back on "rows". It remembers that for the
            model and its mode, and logs the reason to "seqbatch" at INFO. With `SyncBatchNorm`,
            "auto" rehearses each batch first, so "padded" saves time.
        **kwargs: the module's keyword arguments, which are treated as `args` are.

    Returns:
        The module's result, with its structure. A tensor whose size depends on the length becomes a
            `Padded`, with zeros as padding, and any other becomes a plain tensor for the batch. A
            scalar becomes one value for each sample. If a size depends on the values, as for a
            decoder that stops at its end token, let the module name its time axis by returning
            `Padded.from_lengths(steps, [steps.shape[1]])`.

    Examples:
        >>> frames = Padded.from_lengths(torch.randn(2, 9, 4), [9, 5])
        >>> front = nn.Sequential(nn.Conv1d(4, 8, 3, stride=2, padding=1), nn.BatchNorm1d(8))
        >>> output = run_layers(front, frames.transpose(1, 2))
        >>> output.data.shape, output.lengths.tolist()
        (torch.Size([2, 8, 5]), [5, 3])
        >>> words = Padded.from_lengths(torch.randn(2, 3, 4), [2, 3])
        >>> decoder = nn.TransformerDecoderLayer(4, 2, batch_first=True)
        >>> run_layers(decoder, words, memory=frames).lengths.tolist()
        [2, 3]
    """
    _check_arguments(module, padded, causal, route)
    call = Call(module, (padded, *args), kwargs, causal)
    # Where we have refused an export to ONNX, torch tries it again with the compiler.
    is_compiling = torch.compiler.is_dynamo_compiling() and not is_exporting_to_onnx()
    if route == "rows" or not is_compiling or not can_be_compiled(call):
        return _run_eagerly(call, route)
    # The compiler cannot resume in a loop. So if the model breaks the graph, it gives up on this
    # function, which then runs eagerly, and does not compile the model's parts under the tracker.
    for _ in range(1):
        result = run_in_graph(call)
    return result


def _check_arguments(module: Any, padded: Any, causal: Any, route: Any) -> None:
    require_padded(padded, "run_layers")
    require_choice("route", route, ("auto", "padded", "rows"))
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, but is a {type(module).__name__}.")
    if require_bool("causal", causal) and not any(
        isinstance(part, nn.MultiheadAttention) for part in module.modules()
    ):
        raise ValueError(
            "causal=True masks an nn.MultiheadAttention, and this module has none. To make a "
            "convolution causal, pad its input on the left, as with "
            "nn.ConstantPad1d((kernel_size - 1, 0), 0)."
        )


@never_compiled
def _run_eagerly(call: Call, route: str) -> Any:
    if isinstance(wrapper := call.module, nn.parallel.DistributedDataParallel):

        def inside(*args: Any, **kwargs: Any) -> Any:
            return _run_eagerly(Call(wrapper.module, args, kwargs, call.causal), route)

        return call_inside(wrapper, inside, *call.args, **call.kwargs)
    call.check()
    _initialise_lazy_layers(call)
    return run_by(route, call)


def _initialise_lazy_layers(call: Call) -> None:
    """They change their own class and hooks at their first call, which no route could undo."""
    lazy = nn.modules.lazy.LazyModuleMixin
    modules = list(call.module.modules())
    if any(isinstance(part, lazy) and part.has_uninitialized_params() for part in modules):
        samples = Samples(call)
        with modes_as_found(call.module), torch.no_grad():
            call.module.eval()
            samples.call(samples.lengths.index(max(samples.lengths))).run()
