"""CTC's forward-backward algorithm (Graves et al., 2006), with one label in each lane.

A lane holds two states: its label, and the blank that a path meets just before that label. The
backward pass is the same recursion, with time and the labels taken from the other end.

`job.states` holds, `job.stride` floats each: the labels' mantissas and exponents, the blanks'
mantissas and exponents, and each label's occupancy, or share of all paths, at the current step.
"""

from collections.abc import Callable
from typing import Any

from seqbatch._kernels.code.jit import compiled, inlined
from seqbatch._kernels.code.memory import copy, fill_row, read_float, read_integer, write_float
from seqbatch._kernels.code.vector import (
    WIDTH,
    first_lane,
    gather,
    load,
    spread,
    store,
    sum_of_lanes,
    where_at_most,
)
from seqbatch._kernels.code.worker import flushing_tiny_numbers
from seqbatch._nn.losses.ctc.job import Job
from seqbatch._nn.losses.ctc.kernel.numbers import (
    ZERO_EXPONENT,
    Number,
    add,
    from_log,
    load_number,
    multiply,
    normalised,
    spread_number,
    store_number,
    to_float,
)


@compiled
def _start(job: Job, label_count: int, lane: int) -> None:
    """Before the first step, every path is in the blank of `lane`."""
    labels = job.states + WIDTH
    blanks = labels + 2 * job.stride
    zero = (spread(1), spread(ZERO_EXPONENT))
    # With a spare vector at either end, where the outermost lanes look for a neighbour.
    for at in range(-WIDTH, label_count + WIDTH + 1, WIDTH):
        store_number(labels + at, job.stride, zero)
    for at in range(0, label_count + 1, WIDTH):
        store_number(blanks + at, job.stride, zero)
    write_float(blanks + job.stride + lane, 0)


@inlined
def _advance(
    job: Job, at: int, neighbour: int, is_repeat: Any, of_label: Number, of_blank: Number
) -> Number:
    """One step for the lanes from `at`. Returns what reaches the labels, before their own factor.

    Paths come from the label in lane `at + neighbour`, and may skip the blank unless it repeats.
    """
    labels = job.states + WIDTH + at
    blanks = labels + 2 * job.stride
    blank = load_number(blanks, job.stride)
    to_blank = add(blank, load_number(labels + neighbour, job.stride))
    entering = (
        where_at_most(is_repeat, 0, to_blank[0], blank[0]),
        where_at_most(is_repeat, 0, to_blank[1], blank[1]),
    )
    to_label = add(load_number(labels, job.stride), entering)
    store_number(blanks, job.stride, normalised(multiply(to_blank, of_blank)))
    store_number(labels, job.stride, normalised(multiply(to_label, of_label)))
    return to_label


@compiled
def _forward(job: Job, row: int) -> None:
    label_count = read_integer(job.label_counts, row)
    states = job.states + WIDTH
    irregular = spread(0)
    _start(job, label_count, 0)
    for step in range(read_integer(job.step_counts, row)):
        log_probs = job.log_probs + (row * job.width + step) * job.classes
        record = job.records + 2 * step * job.stride
        of_blank = from_log(spread(read_float(log_probs + job.blank)))
        # From the last lanes down, so that each still finds its neighbour's old value.
        for at in range(label_count - label_count % WIDTH, -1, -WIDTH):
            place = row * job.stride + at
            logs = gather(log_probs, job.labels + 2 * place)  # the padding adds the blank's
            irregular = irregular + where_at_most(logs, 1, 0, 1)
            _advance(job, at, -1, load(job.repeats + place), from_log(logs), of_blank)
            if job.gradient:
                store_number(record + at, job.stride, load_number(states + at, job.stride))
    last_label = spread_number(states + label_count - 1, job.stride)
    last_blank = spread_number(states + 2 * job.stride + label_count, job.stride)
    mantissa, exponent = add(last_label, last_blank)
    write_float(job.results + 3 * row, first_lane(mantissa))
    write_float(job.results + 3 * row + 1, first_lane(exponent))
    write_float(job.results + 3 * row + 2, sum_of_lanes(irregular))


@compiled
def _write_gradient(job: Job, row: int, step: int) -> None:
    """As torch has it: each class's probability, less its occupancy."""
    place = (row * job.width + step) * job.classes
    occupancies = job.states + WIDTH + 4 * job.stride
    label_count = read_integer(job.label_counts, row)
    fill_row(job.one_step, job.log_probs + place, job.classes)
    for at in range(job.one_step, job.one_step + job.classes, WIDTH):
        store(at, to_float(from_log(load(at))))
    in_labels = spread(0)
    for at in range(0, label_count, WIDTH):
        in_labels = in_labels + load(occupancies + at)
    for lane in range(label_count):
        entry = job.one_step + read_integer(job.labels, row * job.stride + lane)
        write_float(entry, read_float(entry) - read_float(occupancies + lane))
    blank = job.one_step + job.blank
    write_float(blank, (read_float(blank) - 1) + sum_of_lanes(in_labels))
    copy(job.gradient + place, job.one_step, job.classes)


@compiled
def _backward(job: Job, row: int) -> None:
    label_count = read_integer(job.label_counts, row)
    occupancies = job.states + WIDTH + 4 * job.stride
    total = spread_number(job.results + 3 * row, 1)
    reciprocal = (1 / total[0], 0 - total[1])
    _start(job, label_count, max(label_count - 1, 0))
    for step in range(read_integer(job.step_counts, row) - 1, -1, -1):
        log_probs = job.log_probs + (row * job.width + step) * job.classes
        record = job.records + 2 * step * job.stride
        of_blank = from_log(spread(read_float(log_probs + job.blank)))
        for at in range(0, label_count, WIDTH):
            place = row * job.stride + at
            of_label = from_log(gather(log_probs, job.labels + 2 * place))
            later = _advance(job, at, 1, load(job.repeats + place + 1), of_label, of_blank)
            paths = multiply(load_number(record + at, job.stride), later)
            store(occupancies + at, to_float(multiply(paths, reciprocal)))
        _write_gradient(job, row, step)


def _run(job: Job) -> None:
    for row in range(job.first_row, job.rows, job.row_step):
        _forward(job, row)
        if job.gradient:
            _backward(job, row)


def build() -> Callable[[Job], None]:
    return flushing_tiny_numbers(_run)
