"""Whether torch.compile may put a call into its graph.

There, a width is a plain number, and the tracker cannot see what the model does with it. So the
model is first tried as plain code, on a made-up batch.
"""

import operator

import torch
from torch import nn

from seqbatch._batch.padded.layout import length_axes
from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch import is_compiled_module, may_have_hooks
from seqbatch._frameworks.torch_graphs import run_while_compiling
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.padded.route import rehearse
from seqbatch._nn.layers.padded.timeline import RefusalError, ShortRowError

# The short row answers a question such as `x.size(-1) == 1` in another way than the long one.
_TRIED_LENGTHS = ((8, 1), (32, 16), (1024, 512))
_OUTSIDE = (nn.RNNBase, nn.SyncBatchNorm, nn.parallel.DistributedDataParallel)


def can_be_compiled(call: Call) -> bool:
    if len(call.args) > 1 or call.kwargs:
        return False
    for module in call.module.modules():
        if isinstance(module, _OUTSIDE) or may_have_hooks(module) or is_compiled_module(module):
            return False
    if not torch.compiler.is_dynamo_compiling():  # an export has no real weights to try
        return True
    data = call.padded.data
    times = length_axes(*call.padded)
    sizes = [None if at in times else operator.index(data.shape[at]) for at in range(1, data.ndim)]
    return _passes_a_trial(call.module, call.causal, tuple(sizes), data.dtype, data.device)


@run_while_compiling
def _passes_a_trial(
    module: nn.Module,
    causal: bool,
    sizes: tuple[int | None, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """`sizes` is a sample's shape, with None for time."""
    axes = tuple(at for at, size in enumerate(sizes) if size is None)
    for lengths in _TRIED_LENGTHS:
        shape = [lengths[0] if size is None else size for size in sizes]
        data = torch.ones(len(lengths), *shape, dtype=dtype, device=device)
        on_each_axis = torch.tensor([lengths] * len(axes), device="cpu").T.squeeze(1)
        batch = Padded.from_lengths(data, on_each_axis, axis=axes)
        try:
            rehearse(Call(module, (batch,), {}, causal), torch.is_grad_enabled())
        except ShortRowError:
            continue
        except (RefusalError, RuntimeError, AssertionError, IndexError):
            return False
        return True
    return False
