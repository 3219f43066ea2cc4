"""One step of a layer. A job has all gates of its units, so it need not wait for another job."""

import importlib
from collections.abc import Callable
from typing import Any

from seqbatch._kernels.code.jit import compiled, inlined, merged
from seqbatch._kernels.code.matrix import by_rows
from seqbatch._kernels.code.memory import fill_row
from seqbatch._kernels.code.vector import WIDTH, load, store
from seqbatch._kernels.code.worker import flushing_tiny_numbers
from seqbatch._nn.rnn.steps.job import Job
from seqbatch._nn.rnn.steps.kernel import products


@inlined
def _own(job: Job, address: int) -> int:
    """This job's rows of the gradient of `x` or `h`."""
    return address + job.number * (job.rows + 1) * job.stride


@compiled
def _multiply(job: Job, x: int, inputs: int, weight: int, bias: int, product: int) -> None:
    for gate in range(job.gates if x else 0):
        first = gate * job.units + job.first
        y = by_rows(product + first, job.gates * job.units)
        lines = weight + first * inputs
        if job.stride:
            sums = by_rows(_own(job, x), job.stride)
            products.backward(sums, y, lines, job.rows, inputs, job.size)
        else:
            products.forward(y, x, lines, bias + first if bias else 0, job.rows, inputs, job.size)


def _over_units(forward: Any, backward: Any) -> Callable[[Job], None]:
    """A cell works in place, so each vector of its state is first copied to the result."""

    def run(job: Job) -> None:
        slot = job.rows * job.units
        for row in range(job.rows):
            for first in range(0, job.size, WIDTH):
                unit = job.first + min(first, job.size - WIDTH)  # the last vector overlaps
                at = row * job.units + unit
                gate = row * job.gates * job.units + unit
                sides = job.from_x + gate, job.from_h + gate, job.units
                if job.stride:
                    h = _own(job, job.h) + row * job.stride + unit
                    _carry(h, job.new_h, at)
                    if job.c:
                        _carry(job.c + at, job.new_c, at)
                    backward(*sides, h, job.c + at, job.record + at, slot)
                else:
                    _carry(job.new_h + at, job.h, at)
                    if job.c:
                        _carry(job.new_c + at, job.c, at)
                    forward(*sides, job.new_h + at, job.new_c + at, job.record + at, slot)

    return compiled(run)


@inlined
def _carry(target: int, source: int, at: int) -> None:
    if source:
        store(target, load(source + at))
    else:
        store(target, 0)


def build(mode: str) -> Callable[[Job], None]:
    """`mode` is that of a recurrent layer, or "LINEAR"."""
    activate: Callable[[Job], None] = merged(lambda _: None)
    if mode != "LINEAR":
        cell = importlib.import_module(f"seqbatch._nn.rnn.native.kernel.{mode.lower()}")
        activate = _over_units(cell.forward, cell.backward)

    def run(job: Job) -> None:
        if job.stride:
            fill_row(_own(job, job.x or job.h), 0, (job.rows + 1) * job.stride)
            activate(job)
        _multiply(job, job.x, job.inputs, job.weight_ih, job.bias_ih, job.from_x)
        _multiply(job, job.h, job.units, job.weight_hh, job.bias_hh, job.from_h)
        if not job.stride:
            activate(job)

    return flushing_tiny_numbers(run)
