"""From power spectra to features, and the loop over a signal's frames."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from seqbatch._audio.native.job import FLOOR, Job
from seqbatch._audio.native.kernel.frames import load_frames
from seqbatch._audio.native.kernel.spectrum import power_spectrum
from seqbatch._kernels.code.jit import compiled, inlined
from seqbatch._kernels.code.matrix import by_rows, transpose_square
from seqbatch._kernels.code.memory import copy, read_float, read_integer
from seqbatch._kernels.code.vector import (
    WIDTH,
    exponent_of,
    load,
    mantissa_of,
    spread,
    store,
    where_at_most,
)

_SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)
_LN2 = math.log(2)
_ROOT_2 = math.sqrt(2)


@inlined
def _log(energy: Any) -> Any:
    """By ln m = 2 artanh((m − 1) / (m + 1)), for a mantissa m between √½ and √2."""
    energy = where_at_most(energy, 0, FLOOR, energy)
    normal = energy * where_at_most(energy, _SMALLEST_NORMAL, 2.0**24, 1)
    exponent = exponent_of(normal) - where_at_most(energy, _SMALLEST_NORMAL, 24, 0)
    mantissa = mantissa_of(normal)
    exponent = where_at_most(mantissa, _ROOT_2, exponent, exponent + 1)
    mantissa = where_at_most(mantissa, _ROOT_2, mantissa, mantissa * 0.5)
    ratio = (mantissa - 1) / (mantissa + 1)
    square = ratio * ratio
    series = (((square * (2 / 9) + 2 / 7) * square + 2 / 5) * square + 2 / 3) * square + 2
    return where_at_most(energy, _LARGEST, exponent * _LN2 + ratio * series, energy)


@inlined
def _weighted_power(job: Job, entry: int) -> Any:
    power = load(job.slots + WIDTH * read_integer(job.filter_slots, entry))
    return power * read_float(job.filter_weights + entry)


@compiled
def _log_energies(job: Job) -> None:
    for number in range(job.filters):
        entry = read_integer(job.filter_starts, number)
        stop = read_integer(job.filter_starts, number + 1)
        # Two sums, as each addition must wait for the one before it.
        one = spread(0)
        other = spread(0)
        while entry + 1 < stop:
            one = one + _weighted_power(job, entry)
            other = other + _weighted_power(job, entry + 1)
            entry += 2
        if entry < stop:
            one = one + _weighted_power(job, entry)
        store(job.energies + number * WIDTH, one + other)
    for at in range(job.energies, job.energies + job.filters * WIDTH, WIDTH):
        store(at, _log(load(at)))


@compiled
def _cosine_transform(job: Job) -> None:
    for output in range(job.outputs):
        total = spread(0)
        for number in range(job.filters):
            weight = read_float(job.cosines + number * job.outputs + output)
            total = total + load(job.energies + number * WIDTH) * weight
        store(job.coefficients + output * WIDTH, total)


@compiled
def _write_features(job: Job, slots: int, first_frame: int) -> None:
    stride = (job.outputs + WIDTH - 1) // WIDTH * WIDTH
    for at in range(0, job.outputs, WIDTH):
        transpose_square(by_rows(job.by_frame + at, stride), by_rows(slots + at * WIDTH, WIDTH))
    for lane in range(min(WIDTH, job.frames - first_frame)):
        row = job.features + (first_frame + lane) * job.outputs
        copy(row, job.by_frame + lane * stride, job.outputs)


def _run(job: Job) -> None:
    for first_frame in range(0, job.frames, WIDTH):
        load_frames(job, first_frame)
        power_spectrum(job)
        _log_energies(job)
        if job.cosines:
            _cosine_transform(job)
        _write_features(job, job.coefficients if job.cosines else job.energies, first_frame)


def build() -> Callable[[Job], None]:
    return _run
