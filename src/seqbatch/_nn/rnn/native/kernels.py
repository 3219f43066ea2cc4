"""The kernel for each cell and pass, its twin, and the tiny case on which a new one is tried."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.order import order_of_padded
from seqbatch._kernels.kernel import Kernel, require_close
from seqbatch._kernels.threads import Worker
from seqbatch._nn.rnn.native import launch
from seqbatch._nn.rnn.native.job import Job
from seqbatch._nn.rnn.native.sizes import Sizes
from seqbatch._nn.rnn.route import GATES, OPERATORS, as_torch_state

_TOLERANCE = 1e-3


def layer_by_torch(sizes: Sizes, data: Tensor, state: list[Any], weights: list[Tensor]) -> Any:
    """What the kernel computes, by torch's operators: the output, then the final state's parts."""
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


def _tiny_case(mode: str) -> tuple[Sizes, Tensor, list[Tensor], list[Tensor]]:
    """Sizes that end inside a vector and pack only one weight; then data, state and weights."""
    sizes = Sizes(mode, 3, 41, 2, order_of_padded([2, 3], 3), threads=1)
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (values - 0.5).requires_grad_()

    state = [draw(*sizes.state_shape) for _ in range(2 if mode == "LSTM" else 1)]
    shapes = [(sizes.inputs,), (sizes.hidden,), (), ()] * sizes.directions
    weights = [draw(sizes.columns, *shape) for shape in shapes]
    return sizes, draw(*sizes.order.shape, sizes.inputs), state, weights


def _check_forward(mode: str, worker: Worker) -> None:
    case = _tiny_case(mode)
    output, final, _ = launch.forward(worker, *case, training=False)
    for found, expected in zip((output, *final), layer_by_torch(*case), strict=True):
        require_close(found.numpy(), expected.detach().numpy(), _TOLERANCE)


def _check_backward(mode: str, worker: Worker) -> None:
    case = _tiny_case(mode)
    sizes, data, state, weights = case
    results = layer_by_torch(*case)
    given = [result.detach().cos() for result in results]
    wanted = torch.autograd.grad(results, [data, *state, *weights], given)
    records = launch.forward(FORWARD[mode].worker, *case, training=True)[2]
    to_data, to_state, to_weights = launch.backward(
        worker, sizes, data, weights, records, given, for_data=True, for_weights=True
    )
    for found, expected in zip((to_data, *to_state, *to_weights), wanted, strict=True):
        require_close(torch.as_tensor(found).numpy(), expected.numpy(), _TOLERANCE)


_CODE = f"{__package__}.kernel"
FORWARD = {
    mode: Kernel("RNN", Job, f"{_CODE}.passes", partial(_check_forward, mode), (mode, "forward"))
    for mode in GATES
}
# One of these is readied only after the forward kernel, which its check uses.
BACKWARD = {
    mode: Kernel("RNN", Job, f"{_CODE}.passes", partial(_check_backward, mode), (mode, "backward"))
    for mode in GATES
}
