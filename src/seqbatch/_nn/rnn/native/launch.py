"""One layer's forward and backward pass: allocate the results, describe the jobs, and run them."""

from collections.abc import Sequence
from operator import itemgetter

import numpy as np
from torch import Tensor

from seqbatch._kernels.threads import Worker
from seqbatch._nn.rnn.native import buffers
from seqbatch._nn.rnn.native.buffers import Addresses
from seqbatch._nn.rnn.native.job import Job
from seqbatch._nn.rnn.native.sizes import Sizes
from seqbatch._nn.rnn.route import State

Optionals = Sequence[Tensor | None]
Fields = dict[str, int]  # of a Job

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
_STATES = (("first_h", "last_h"), ("first_c", "last_c"))
_in_order = itemgetter(*Job._fields)  # several times as fast as making a Job


def forward(
    worker: Worker,
    sizes: Sizes,
    data: Tensor,
    state: Optionals,
    weights: Sequence[Tensor],
    training: bool,
) -> tuple[Tensor, State, Tensor | None]:
    """The output, the final state, and in training the records that `backward` needs.

    The caller has checked the weights' shapes, dtype and device.
    """
    memory = Addresses()
    output = _new_steps(sizes, sizes.directions * sizes.hidden)
    records = buffers.allocate_private(sizes.records[-1]) if training else None
    final, jobs = _describe(sizes, memory, data, memory.of_checked(output), state, records)
    for job in jobs:
        own = _of_direction(sizes, weights, job["reverse"])
        for name, weight in zip(_WEIGHTS, own, strict=False):
            job[name] = memory.of_checked(weight)
        if job is jobs[0] or sizes.threads > 1:  # jobs that take turns share it, in the cache
            scratch = memory.scratch(sizes.forward_buffers)
        job.update(scratch)
        if not training:
            job.update(records=scratch["one_record"], record_stride=0)
    worker.run([*map(_in_order, jobs)], sizes.threads)
    return output, final, records


def backward(
    worker: Worker,
    sizes: Sizes,
    data: Tensor,
    weights: Sequence[Tensor],
    records: Tensor | None,
    gradients: Optionals,
    for_data: bool,
    for_weights: bool,
) -> tuple[Tensor | None, State, Optionals]:
    """The gradients of the data, state and weights, from those of the output and final state."""
    memory = Addresses()
    output = memory.of(gradients[0], *sizes.order.shape, sizes.directions * sizes.hidden)
    to_state, jobs = _describe(sizes, memory, data, output, gradients[1:], records)
    to_data = []
    if for_data:
        to_data = [_new_steps(sizes, sizes.inputs) for _ in range(sizes.directions)]
    shapes = {
        "weight_ih_gradient": (sizes.columns, sizes.input_stride),
        "weight_hh_gradient": (sizes.columns, sizes.state_stride),
        "bias_gradients": (2, sizes.gate_stride),
    }
    to_weights: list[Tensor] = []
    for job in jobs:
        weight_ih, weight_hh, *_ = _of_direction(sizes, weights, job["reverse"])
        job["weight_ih"] = memory.of(weight_ih, sizes.columns, sizes.inputs)
        job["weight_hh"] = memory.of(weight_hh, sizes.columns, sizes.hidden)
        job.update(memory.scratch(sizes.backward_buffers(for_data)))
        job.setdefault("state_gates", job["input_gates"])
        if for_data:
            job["data_gradient"] = memory.of(
                to_data[job["reverse"]], *sizes.order.shape, sizes.inputs
            )
        if for_weights:
            for name, shape in shapes.items():
                gradient, job[name] = memory.new(*shape)
                to_weights.append(gradient)
    worker.run([*map(_in_order, jobs)], sizes.threads)
    summed = _sum_groups(sizes, to_weights, len(weights)) if for_weights else [None] * len(weights)
    return _sum(to_data) if for_data else None, to_state, summed


def _new_steps(sizes: Sizes, features: int) -> Tensor:
    """Laid out like the data. The kernel writes every real step, and nothing else."""
    order = sizes.order
    tensor = buffers.allocate(*order.shape, features)
    if order.has_padding:
        shortest = np.count_nonzero(order.batch_sizes == len(order.rows))
        tensor.numpy()[:, shortest:] = 0
    return tensor


def _of_direction(sizes: Sizes, tensors: Sequence[Tensor], reverse: int) -> Sequence[Tensor]:
    count = len(tensors) // sizes.directions
    return tensors[reverse * count : (reverse + 1) * count]


def _describe(
    sizes: Sizes,
    memory: Addresses,
    data: Tensor,
    output: int,
    state: Optionals,
    records: Tensor | None,
) -> tuple[State, list[Fields]]:
    """The state that the jobs will end with, and the fields that they have in both passes."""
    shared = sizes.fields.copy()
    shared["data"] = memory.of(data, *sizes.order.shape, sizes.inputs)
    shared["output"] = output
    final = []
    for (first, last), part in zip(_STATES, state, strict=False):
        shared[first] = memory.of(part, *sizes.state_shape)
        tensor, shared[last] = memory.new(*sizes.state_shape)
        final.append(tensor)
    first_record = memory.of(records, sizes.records[-1])
    jobs: list[Fields] = []
    for reverse in range(sizes.directions):
        for group in range(sizes.groups):
            start = first_record + sizes.records[len(jobs)]
            jobs.append(dict(shared, reverse=reverse, group=group, records=start))
    return tuple(final), jobs


def _sum_groups(sizes: Sizes, parts: list[Tensor], count: int) -> list[Tensor]:
    """From each job's three parts, `count` gradients in torch's order and without padding."""
    gradients = []
    for reverse in range(sizes.directions):
        own = _of_direction(sizes, parts, reverse)
        ih, hh, biases = (_sum(own[part::3]) for part in range(3))
        found = [
            _cut(ih, sizes.inputs),
            _cut(hh, sizes.hidden),
            *_cut(biases, sizes.columns).unbind(),
        ]
        gradients += found[: count // sizes.directions]
    return gradients


def _cut(rows: Tensor, width: int) -> Tensor:
    return rows if rows.shape[1] == width else rows.narrow(1, 0, width)


def _sum(tensors: Sequence[Tensor]) -> Tensor:
    """In a fixed order, so that two runs give the same bits."""
    for other in tensors[1:]:
        tensors[0].add_(other)
    return tensors[0]
