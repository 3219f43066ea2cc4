"""From the signal to its frames, one in each lane."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types

from seqbatch._audio.native.job import Job
from seqbatch._kernels.code.jit import compiled, inlined, instructions
from seqbatch._kernels.code.matrix import by_rows, transpose_square
from seqbatch._kernels.code.memory import read_float, write_float
from seqbatch._kernels.code.vector import (
    FLOAT,
    INTEGER,
    WIDTH,
    emit_pointer,
    emit_shuffle,
    load,
    store,
)

_DOUBLE = ir.DoubleType()


def _define_emphasis(sample: Any, lanes: int) -> Callable[..., None]:
    """A function that writes `signal[i] - factor * signal[i - 1]` for `lanes` samples from `at`.

    Low tones nearly cancel here, so the difference is taken in float64, before any rounding.
    """
    samples, wide, narrow = (ir.VectorType(kind, lanes) for kind in (sample, _DOUBLE, FLOAT))

    @instructions(types.void, types.int64, types.int64, types.int64, types.int64)
    def emphasise(builder: Any, target: Any, signal: Any, at: Any, factor: Any) -> None:
        def read(index: Any) -> Any:
            pointer = builder.gep(emit_pointer(builder, signal, sample), [index])
            values = builder.load(builder.bitcast(pointer, samples.as_pointer()), align=4)
            return values if sample is _DOUBLE else builder.fpext(values, wide)

        one_factor = builder.load(emit_pointer(builder, factor, ir.VectorType(_DOUBLE, 1)), align=4)
        factors = emit_shuffle(builder, one_factor, one_factor, [0] * lanes)
        earlier = builder.fmul(factors, read(builder.sub(at, INTEGER(1))))
        difference = builder.fptrunc(builder.fsub(read(at), earlier), narrow)
        builder.store(difference, emit_pointer(builder, target, narrow), align=4)

    return emphasise


_VECTOR_OF_32, _ONE_OF_32 = (_define_emphasis(FLOAT, lanes) for lanes in (WIDTH, 1))
_VECTOR_OF_64, _ONE_OF_64 = (_define_emphasis(_DOUBLE, lanes) for lanes in (WIDTH, 1))


@instructions(types.float64, types.int64)
def _read_double(builder: Any, address: Any) -> Any:
    return builder.load(emit_pointer(builder, address, _DOUBLE))


@inlined
def _emphasise(job: Job, target: int, start: int, stop: int) -> None:
    """The samples from `start` to `stop`, with zeros past the signal's end."""
    origin = target - start
    end = min(stop, job.samples)
    at = start
    if at == 0:
        write_float(target, _read_double(job.signal) if job.is_float64 else read_float(job.signal))
        at = 1
    while at + WIDTH <= end:
        if job.is_float64:
            _VECTOR_OF_64(origin + at, job.signal, at, job.preemphasis)
        else:
            _VECTOR_OF_32(origin + at, job.signal, at, job.preemphasis)
        at += WIDTH
    while at < end:
        if job.is_float64:
            _ONE_OF_64(origin + at, job.signal, at, job.preemphasis)
        else:
            _ONE_OF_32(origin + at, job.signal, at, job.preemphasis)
        at += 1
    for silent in range(at, stop, WIDTH):
        store(origin + silent, 0)


@compiled
def load_frames(job: Job, first_frame: int) -> None:
    """Fill `job.slots` with WIDTH frames: pre-emphasised, tapered and padded with zeros."""
    # Frames that overlap share their samples. Frames with gaps between them are laid end to end.
    spacing = min(job.hop, job.window)
    for lane in range(WIDTH):
        start = (first_frame + lane) * job.hop
        count = job.window if lane == WIDTH - 1 else spacing
        _emphasise(job, job.emphasised + lane * spacing, start, start + count)
    for at in range(0, job.window, WIDTH):
        square = by_rows(job.emphasised + at, spacing)
        transpose_square(by_rows(job.slots + at * WIDTH, WIDTH), square)
    if job.taper:
        for at in range(job.window):
            slot = job.slots + at * WIDTH
            store(slot, load(slot) * read_float(job.taper + at))
    for at in range(job.window, job.nfft):
        store(job.slots + at * WIDTH, 0)
