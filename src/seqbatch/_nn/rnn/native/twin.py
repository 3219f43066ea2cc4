"""What the kernel computes, by torch's operators."""

from typing import Any

import torch
from torch import Tensor

from seqbatch._nn.rnn.native.sizes import Sizes
from seqbatch._nn.rnn.route import OPERATORS, as_torch_state


def layer_by_torch(sizes: Sizes, data: Tensor, state: list[Any], weights: list[Tensor]) -> Any:
    """The output, and then each part of the final state."""
    order = sizes.order
    directions = sizes.directions
    places = torch.from_numpy(order.places)
    batch_sizes = torch.from_numpy(order.batch_sizes)
    rows = torch.from_numpy(order.rows[: order.batch_sizes[0]])  # those that are not empty
    zeros = data.new_zeros(directions, len(order.rows), weights[1].shape[1])
    state = [zeros if part is None else part for part in state]
    start = as_torch_state(tuple(part[:, rows] for part in state))
    steps = data.flatten(0, -2)
    bias = len(weights) == 4 * directions
    output, *final = OPERATORS[sizes.mode](
        *(steps[places], batch_sizes, start, weights),
        *(bias, 1, 0.0, True, directions == 2),
    )
    whole = output.new_zeros(len(steps), output.shape[1]).index_copy(0, places, output)
    final = [old.index_copy(1, rows, new) for old, new in zip(state, final, strict=True)]
    return whole.unflatten(0, order.shape), *final
