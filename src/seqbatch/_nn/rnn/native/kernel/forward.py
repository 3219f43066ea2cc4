"""The forward pass of one job."""

from collections.abc import Callable

from seqbatch._kernels.code.jit import compiled
from seqbatch._kernels.code.matrix import by_rows
from seqbatch._kernels.code.memory import copy, fill_row
from seqbatch._kernels.code.vector import WIDTH
from seqbatch._nn.rnn.native.job import Job
from seqbatch._nn.rnn.native.kernel.product import linear, prepare
from seqbatch._nn.rnn.native.kernel.rows import (
    active,
    copy_block,
    in_output,
    load_state,
    next_block,
    store_state,
)


def build(cell: Callable[..., None]) -> Callable[[Job], None]:
    @compiled
    def apply_cell(job: Job, step: int, from_x: int, record: int) -> None:
        count, offset = active(job, step)
        for row in range(count):
            h = job.h + row * job.state_stride
            c = job.c + row * job.state_stride
            from_h = job.state_gates + row * job.gate_stride
            for at in range(0, job.hidden, WIDTH):
                cell(from_x + at, from_h + at, job.hidden, h + at, c + at, record + at, job.slot)
            from_x = from_x + job.gate_stride
            record = record + job.record_stride
        for row in range(count):
            copy(in_output(job, offset, row), job.h + row * job.state_stride, job.hidden)

    def forward(job: Job) -> None:
        inputs = job.inputs
        hidden = job.hidden
        columns = job.columns
        weight_ih = prepare(job.panels_ih, job.weight_ih, inputs, columns)
        weight_hh = prepare(job.panels_hh, job.weight_hh, hidden, columns)
        bias_ih = job.biases
        bias_hh = job.biases + job.gate_stride
        fill_row(bias_ih, job.bias_ih, columns)
        fill_row(bias_hh, job.bias_hh, columns)
        x = by_rows(job.block_data, job.input_stride)
        h = by_rows(job.h, job.state_stride)
        from_x = by_rows(job.input_gates, job.gate_stride)
        from_h = by_rows(job.state_gates, job.gate_stride)
        load_state(job)
        first = 0
        record = job.records
        while first < job.steps:
            # The input's share of the gates does not wait for the state, so it is done in blocks.
            steps, rows = next_block(job, first, 1)
            copy_block(job, job.data, first, steps, False)
            linear(from_x, bias_ih, x, weight_ih, rows, inputs, columns, False)
            gates = job.input_gates
            for step in range(first, first + steps):
                count = active(job, step)[0]
                linear(from_h, bias_hh, h, weight_hh, count, hidden, columns, step % 2 == 1)
                apply_cell(job, step, gates, record)
                gates = gates + count * job.gate_stride
                record = record + count * job.record_stride
            first += steps
        store_state(job)

    return forward
