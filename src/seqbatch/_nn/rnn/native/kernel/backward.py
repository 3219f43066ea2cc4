"""The backward pass of one job. Here `output`, `h`, `c` and the gates all hold gradients."""

from collections.abc import Callable

from seqbatch._kernels.code.jit import compiled
from seqbatch._kernels.code.matrix import by_rows
from seqbatch._kernels.code.memory import fill_row, prefetch, read_float, write_float
from seqbatch._kernels.code.vector import WIDTH, load, store
from seqbatch._nn.rnn.native.job import Job
from seqbatch._nn.rnn.native.kernel.product import ZERO, by_columns, by_panels, multiply, pack
from seqbatch._nn.rnn.native.kernel.rows import (
    active,
    copy_block,
    in_output,
    load_state,
    next_block,
    store_state,
)


@compiled
def _add_output_gradient(job: Job, step: int) -> None:
    count, offset = active(job, step)
    whole = job.hidden - job.hidden % WIDTH
    for row in range(count):
        h = job.h + row * job.state_stride
        source = in_output(job, offset, row)
        for at in range(0, whole, WIDTH):
            store(h + at, load(h + at) + load(source + at))
        for at in range(whole, job.hidden):
            write_float(h + at, read_float(h + at) + read_float(source + at))


@compiled
def _add_rows(job: Job, total: int, gates: int, rows: int) -> None:
    for at in range(0, job.columns, WIDTH):
        block = load(gates + at)
        for row in range(1, rows):
            block = block + load(gates + row * job.gate_stride + at)
        store(total + at, load(total + at) + block)


@compiled
def _add_to_weights(job: Job, first: int, steps: int, rows: int, records: int, fresh: bool) -> None:
    """One block's part of the gradients of the weights and biases."""
    copy_block(job, job.data, first, steps, False)
    total = by_rows(job.weight_ih_gradient, job.input_stride)
    gates = by_columns(job.input_gates, job.gate_stride)
    x = by_panels(job.block_data, job.input_stride)
    multiply(total, ZERO if fresh else total, gates, x, job.columns, rows, job.inputs)
    total = by_rows(job.weight_hh_gradient, job.state_stride)
    gates = by_columns(job.state_gates, job.gate_stride)
    h = by_panels(records, job.record_stride)
    multiply(total, ZERO if fresh else total, gates, h, job.columns, rows, job.hidden)
    if fresh:
        fill_row(job.bias_gradients, 0, 2 * job.gate_stride)
    _add_rows(job, job.bias_gradients, job.input_gates, rows)
    if job.state_gates == job.input_gates:
        fill_row(job.bias_gradients + job.gate_stride, job.bias_gradients, job.columns)
    else:
        _add_rows(job, job.bias_gradients + job.gate_stride, job.state_gates, rows)


def build(cell: Callable[..., None]) -> Callable[[Job], None]:
    @compiled
    def apply_cell(job: Job, count: int, offset: int, record: int) -> None:
        for row in range(count):
            h = job.h + row * job.state_stride
            c = job.c + row * job.state_stride
            to_x = job.input_gates + offset
            to_h = job.state_gates + offset
            # Records are read in reverse, which the CPU does not foresee.
            prefetch(record - count * job.record_stride, job.record_stride)
            # Last vector first: its spare lanes run into the next gate, which then overwrites them.
            for at in range((job.hidden - 1) // WIDTH * WIDTH, -1, -WIDTH):
                cell(to_x + at, to_h + at, job.hidden, h + at, c + at, record + at, job.slot)
            offset = offset + job.gate_stride
            record = record + job.record_stride

    def backward(job: Job) -> None:
        inputs = job.inputs
        hidden = job.hidden
        columns = job.columns
        weight_hh = pack(job.panels_hh, job.weight_hh, columns, hidden)
        weight_ih = pack(job.panels_ih, job.weight_ih, columns, inputs if job.data_gradient else 0)
        x = by_rows(job.block_data, job.input_stride)
        h = by_rows(job.h, job.state_stride)
        load_state(job)
        end = job.steps
        record = job.records
        fresh = True
        for step in range(job.steps):
            record += active(job, step)[0] * job.record_stride
        while end:
            steps, rows = next_block(job, end - 1, -1)
            first = end - steps
            offset = rows * job.gate_stride
            for step in range(end - 1, first - 1, -1):
                count = active(job, step)[0]
                offset -= count * job.gate_stride
                record -= count * job.record_stride
                if job.output:
                    _add_output_gradient(job, step)
                apply_cell(job, count, offset, record)
                to_h = by_rows(job.state_gates + offset, job.gate_stride)
                multiply(h, h, to_h, weight_hh, count, columns, hidden)
            if job.weight_ih_gradient:
                _add_to_weights(job, first, steps, rows, record, fresh)
            if job.data_gradient:
                to_x = by_rows(job.input_gates, job.gate_stride)
                multiply(x, ZERO, to_x, weight_ih, rows, columns, inputs)
                copy_block(job, job.data_gradient, first, steps, True)
            end = first
            fresh = False
        store_state(job)

    return backward
