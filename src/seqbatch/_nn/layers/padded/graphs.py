"""Whether a call may go into a compiled, exported or traced graph.

There, the tracker sees less of what the model does with a size or with a tensor's memory. So the
model is first tried as plain code, on a made-up batch.
"""

import copy
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._batch.padded.layout import length_axes
from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch import is_compiled_module, may_have_hooks
from seqbatch._frameworks.torch_graphs import (
    COMPILER_PASSES_MODULES,
    example_size,
    run_outside_the_graph,
    run_while_compiling,
)
from seqbatch._nn.layers.call import Call
from seqbatch._nn.layers.padded.route import rehearse
from seqbatch._nn.layers.padded.timeline import RefusalError, ShortRowError

# The short row answers a question such as `x.size(-1) == 1` in another way than the long one.
_TRIED_LENGTHS = ((8, 1), (32, 16), (1024, 512), (16384, 8192))
_OUTSIDE = (nn.RNNBase, nn.SyncBatchNorm, nn.parallel.DistributedDataParallel)

Sizes = tuple[int | None, ...]  # a sample's shape, with None for time


def can_be_compiled(call: Call) -> bool:
    if len(call.args) > 1 or call.kwargs or not COMPILER_PASSES_MODULES:
        return False
    for module in call.module.modules():
        if isinstance(module, _OUTSIDE) or may_have_hooks(module) or is_compiled_module(module):
            return False
    data = call.padded.data
    sizes = _sizes_of(call.padded, operator.index)
    return _passes_a_trial(call.module, call.causal, sizes, data.dtype, data.device)


@run_while_compiling
def _passes_a_trial(
    module: nn.Module, causal: bool, sizes: Sizes, dtype: torch.dtype, device: torch.device
) -> bool:
    def call_with(lengths: tuple[int, int]) -> Call:
        return Call(module, (_made_up(sizes, dtype, device, lengths),), {}, causal)

    try:
        _try(call_with)
    except (RefusalError, RuntimeError, AssertionError, IndexError):
        return False
    return True


def why_not_exported(call: Call) -> str | None:
    """An export has no real weights, so a copy of the model gets ones in their place."""

    def like(lengths: tuple[int, int], value: Padded | Tensor) -> Padded | Tensor:
        data = value.data if isinstance(value, Padded) else value
        return _made_up(_sizes_of(value, example_size), data.dtype, data.device, lengths)

    def call_with(lengths: tuple[int, int]) -> Call:
        return call.changed(partial(like, lengths))._replace(module=_with_ones(call.module))

    try:
        run_outside_the_graph(partial(_try, call_with))
    except RefusalError as refusal:
        return str(refusal)
    return None


def _with_ones(model: nn.Module) -> nn.Module:
    ones: dict[int, Any] = {}
    for module in model.modules():
        for value in (*module.parameters(False), *module.buffers(False), *vars(module).values()):
            if isinstance(value, Tensor):
                one = torch.ones(value.shape, dtype=value.dtype, device=value.device)
                ones[id(value)] = nn.Parameter(one, requires_grad=False)
    return copy.deepcopy(model, ones)


def _try(call_with: Callable[[tuple[int, int]], Call]) -> None:
    for lengths in _TRIED_LENGTHS:
        try:
            return rehearse(call_with(lengths), torch.is_grad_enabled())
        except ShortRowError:
            if lengths == _TRIED_LENGTHS[-1]:
                raise
    return None


def _sizes_of(value: Padded | Tensor, number: Callable[[Any], int]) -> Sizes:
    times = length_axes(*value) if isinstance(value, Padded) else ()
    shape = (value.data if isinstance(value, Padded) else value).shape
    return tuple([None if at in times else number(shape[at]) for at in range(1, len(shape))])


def _made_up(
    sizes: Sizes, dtype: torch.dtype, device: torch.device, lengths: tuple[int, int]
) -> Padded | Tensor:
    axes = tuple(at for at, size in enumerate(sizes) if size is None)
    shape = [lengths[0] if size is None else size for size in sizes]
    data = torch.ones(len(lengths), *shape, dtype=dtype, device=device)
    if not axes:
        return data
    on_each_axis = torch.tensor([lengths] * len(axes), device="cpu").T.squeeze(1)
    return Padded.from_lengths(data, on_each_axis, axis=axes)
