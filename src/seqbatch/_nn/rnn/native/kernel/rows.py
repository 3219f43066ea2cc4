"""Where a job's rows are at each step, and moving them between tensors and its buffers.

Steps count in the order in which the direction takes them. The rows that are active at a step are
always the job's first few: going forward they drop out, and in reverse they join.
"""

from seqbatch._kernels.code.jit import compiled, inlined
from seqbatch._kernels.code.memory import copy, fill_row, read_integer
from seqbatch._nn.rnn.native.job import Job


@inlined
def _share(job: Job, rows: int) -> int:
    return (rows - job.group + job.groups - 1) // job.groups


@inlined
def active(job: Job, step: int) -> tuple[int, int]:
    """How many of the job's rows are active, and the step's offset in the data."""
    time = job.steps - 1 - step if job.reverse else step
    return _share(job, read_integer(job.counts, time)), read_integer(job.offsets, time)


@inlined
def _in_batch(job: Job, row: int) -> int:
    found: int = read_integer(job.order, job.group + row * job.groups)
    return found


@inlined
def _place(job: Job, offset: int, row: int) -> int:
    return offset + _in_batch(job, row) * job.spacing


@inlined
def in_output(job: Job, offset: int, row: int) -> int:
    """The address of this direction's half of a row of the output."""
    return job.output + _place(job, offset, row) * job.output_stride + job.reverse * job.hidden


@inlined
def _in_state(job: Job, row: int) -> int:
    return (job.reverse * job.rows + _in_batch(job, row)) * job.hidden


@compiled
def next_block(job: Job, step: int, stride: int) -> tuple[int, int]:
    """From `step` onward (`stride` is 1) or back (−1): the steps that fit, and all their rows."""
    steps = 0
    rows = 0
    while 0 <= step < job.steps and rows + active(job, step)[0] <= job.block:
        steps = steps + 1
        rows = rows + active(job, step)[0]
        step = step + stride
    return steps, rows


@compiled
def copy_block(job: Job, tensor: int, first: int, steps: int, outward: bool) -> None:
    """Between a tensor shaped like the data and `block_data`, for these steps."""
    own = job.block_data
    for step in range(first, first + steps):
        count, offset = active(job, step)
        for row in range(count):
            theirs = tensor + _place(job, offset, row) * job.inputs
            copy(theirs if outward else own, own if outward else theirs, job.inputs)
            own += job.input_stride


@compiled
def load_state(job: Job) -> None:
    for row in range(_share(job, job.rows)):
        own = row * job.state_stride
        theirs = _in_state(job, row)
        fill_row(job.h + own, job.first_h + theirs if job.first_h else 0, job.hidden)
        fill_row(job.c + own, job.first_c + theirs if job.first_c else 0, job.hidden)


@compiled
def store_state(job: Job) -> None:
    for row in range(_share(job, job.rows)):
        own = row * job.state_stride
        theirs = _in_state(job, row)
        copy(job.last_h + theirs, job.h + own, job.hidden)
        if job.last_c:
            copy(job.last_c + theirs, job.c + own, job.hidden)
