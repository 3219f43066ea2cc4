"""Layers that are faster when they run once for all rows. Each row gets what it would get alone.

For each kind, one function takes a row's arguments and gives its `Meeting`, or None if the row
should run the layer by itself. Another takes the shares of the rows, and gives their results, of
which any may be None too.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from seqbatch._batch.padded.padded import Padded
from seqbatch._frameworks.torch_modules import own_weights
from seqbatch._nn.attention import group_by_length
from seqbatch._nn.layers.encoder import encode, layers_of
from seqbatch._nn.layers.rows.turns import Meeting
from seqbatch._nn.rnn.route import as_state, as_torch_state
from seqbatch._nn.rnn.run import run_padded
from seqbatch._nn.rnn.steps import layers as sped_up


def _meeting(module: nn.Module, run: Callable[..., list[Any]], share: Any, *key: Any) -> Meeting:
    """A hook or a parent may have given this row a weight of its own, so that is in the key."""
    return Meeting(module, (*key, *map(id, own_weights(module))), partial(run, module), share)


def _forward(module: nn.Module, *args: Any) -> Any:
    return type(module).forward(module, *args)


def on_each_step(module: Any, input: Tensor) -> Meeting | None:
    """A linear layer, a layer norm or an embedding."""
    is_embedding = isinstance(module, nn.Embedding)
    axis = input.ndim - 1 - len(getattr(module, "normalized_shape", [] if is_embedding else [0]))
    if axis < 0 or (is_embedding and module.scale_grad_by_freq):
        return None
    return _meeting(module, partial(_run_on_steps, axis), input, input.dtype, axis)


def _run_on_steps(axis: int, module: nn.Module, inputs: list[Tensor]) -> list[Any]:
    """Up to `axis`, an input's axes count its steps."""
    shapes = [x.shape[: axis + 1] for x in inputs]
    sizes = [math.prod(shape) for shape in shapes]
    if sizes == [shape[axis] for shape in shapes]:
        return _split(_forward(module, torch.cat(inputs, axis)), sizes, axis)
    parts = _split(_forward(module, torch.cat([x.flatten(0, axis) for x in inputs])), sizes, 0)
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _split(joined: Tensor, sizes: list[int], axis: int) -> list[Tensor]:
    """Parts that a row may change in place, of a result that no backward pass needs."""
    return list(joined.unsafe_split_with_sizes(sizes, axis))


def split_copies(joined: Tensor, sizes: list[int], axis: int) -> Any:
    """Contiguous parts of any tensor, which a row may change in place."""
    return torch.split_with_sizes_copy(joined, sizes, axis)


def convolution(module: Any, input: Tensor) -> Meeting | None:
    if module.padding_mode != "zeros" or input.ndim != 2 + len(module.stride) or len(input) != 1:
        return None
    if isinstance(module.padding, str):
        return None
    return _meeting(module, _run_convolution, input, input.dtype)


def _run_convolution(module: Any, inputs: list[Tensor]) -> list[Any]:
    """On the rows end to end, with zeros between them as each one's padding."""
    shapes = [x.shape for x in inputs]
    axes = [at for at in range(2, len(shapes[0])) if len({shape[at] for shape in shapes}) > 1]
    if not axes:
        return _split(_forward(module, torch.cat(inputs)), [1] * len(inputs), 0)
    axis = axes[0]
    stride = module.stride[axis - 2]
    padding = module.padding[axis - 2]
    reach = module.dilation[axis - 2] * (module.kernel_size[axis - 2] - 1) + 1
    counts = [(shape[axis] + 2 * padding - reach) // stride + 1 for shape in shapes]
    if len(axes) > 1 or min(counts) < 1 or not all(map(math.prod, shapes)):
        return [None] * len(inputs)
    gap_shape = [*shapes[0][:axis], max(padding, 2 * padding - reach + stride) + stride]
    zeros = inputs[0].new_zeros(*gap_shape, *shapes[0][axis + 1 :])
    pieces = []
    sizes = []
    for x, shape, count in zip(inputs[:-1], shapes, counts, strict=False):
        windows = max(-(-(shape[axis] + padding) // stride), count)  # until the next row's first
        pieces += [x, zeros.narrow(axis, 0, windows * stride - shape[axis])]
        sizes += [count, windows - count]
    joined = _forward(module, torch.cat([*pieces, inputs[-1]], axis))
    return [part.contiguous() for part in _split(joined, [*sizes, counts[-1]], axis)[::2]]


def cell(module: nn.Module, input: Tensor, hx: Any = None) -> Meeting | None:
    state = as_state(hx) or ()
    if any(part.ndim != 2 or len(part) != len(input) for part in (input, *state)):
        return None
    return _meeting(module, _run_cell, (input, *state), input.dtype, len(state))


def _run_cell(module: nn.Module, shares: list[tuple[Tensor, ...]]) -> list[Any]:
    input, *state = (torch.cat(parts) for parts in zip(*shares, strict=True))
    new = as_state(_forward(module, input, as_torch_state(tuple(state)) if state else None))
    return _states_of_rows(new, [len(share[0]) for share in shares], 0)


def _states_of_rows(state: Any, sizes: list[int], axis: int) -> list[Any]:
    parts = [split_copies(part, sizes, axis) for part in state]
    return [as_torch_state(own) for own in zip(*parts, strict=True)]


def recurrent(module: Any, input: Any, hx: Any = None) -> Meeting | None:
    """The share has a row's sequences as (sequences, T, features)."""
    if isinstance(input, PackedSequence) and input.batch_sizes[0] == 1:
        sequences = input.data[None]
    elif isinstance(input, Tensor) and input.ndim == 3 and input.numel():
        sequences = input if module.batch_first else input.transpose(0, 1)
    else:
        return None
    state = as_state(hx) or ()
    if any(part.ndim != 3 or part.shape[1] != len(sequences) for part in state):
        return None
    return _meeting(module, _run_recurrent, (input, sequences, state), sequences.dtype, len(state))


def _run_recurrent(rnn: Any, shares: list[Any]) -> list[Any]:
    inputs, sequences, states = zip(*shares, strict=True)
    counts = [len(some) for some in sequences]
    lengths = [some.shape[1] for some in sequences]
    width = max(lengths)
    data = torch.cat([functional.pad(x, (0, 0, 0, width - x.shape[1])) for x in sequences])
    state = tuple(torch.cat(parts, dim=1) for parts in zip(*states, strict=True))
    padded = Padded.from_lengths(data, np.repeat(lengths, counts))
    output, final = run_padded(rnn, padded, as_torch_state(state) if state else None, "auto", True)
    outputs: list[Any] = []
    for given, part, length in zip(inputs, output.data.split(counts), lengths, strict=True):
        steps = part[:, :length]
        if isinstance(given, PackedSequence):
            outputs.append(given._replace(data=steps[0].clone()))
        else:
            steps = steps if rnn.batch_first else steps.transpose(0, 1)
            outputs.append(steps.clone(memory_format=torch.contiguous_format))
    return list(zip(outputs, _states_of_rows(as_state(final), counts, 1), strict=True))


def encoder(module: nn.Module, src: Tensor, causal: bool) -> Meeting | None:
    """For one sequence, and no mask."""
    batch_axes = {0 if layer.self_attn.batch_first else 1 for layer in layers_of(module)}
    if src.ndim != 3 or not src.numel() or any(src.shape[at] != 1 for at in batch_axes):
        return None
    return Meeting(module, src.dtype, partial(_run_encoder, module, causal), src)


def _run_encoder(module: nn.Module, causal: bool, inputs: list[Tensor]) -> list[Any]:
    rows = [x.flatten(0, 1) for x in inputs]
    lengths = [len(row) for row in rows]
    steps = torch.cat(rows)
    groups = group_by_length(np.array(lengths), steps.shape[1], steps.device)
    parts = _split(encode(module, steps, groups, causal), lengths, 0)
    return [part.view(x.shape) for part, x in zip(parts, inputs, strict=True)]


# By the `forward` of the layer's class.
MEETINGS: dict[Any, Callable[..., Meeting | None]] = {
    **{kind.forward: on_each_step for kind in (nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Embedding)},
    **{kind.forward: convolution for kind in (nn.Conv1d, nn.Conv2d)},
    **{kind.forward: cell for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell)},
    sped_up.linear: on_each_step,
    sped_up.cell: cell,
}
