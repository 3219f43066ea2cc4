"""The power spectrum of real frames, in place.

A real frame of n samples is read as n / 2 complex numbers, with the odd samples as their imaginary
parts. One complex FFT, and a pass that separates the two halves' spectra, then give its own.
"""

from typing import Any

from seqbatch._audio.native.job import Job
from seqbatch._kernels.code.jit import compiled, inlined
from seqbatch._kernels.code.memory import read_float, read_integer
from seqbatch._kernels.code.vector import WIDTH, load, store

Complex = tuple[Any, Any]

_POINT = 2 * WIDTH  # the floats of one complex number: two slots


@inlined
def _load(address: int) -> Complex:
    return load(address), load(address + WIDTH)


@inlined
def _store(address: int, value: Complex) -> None:
    store(address, value[0])
    store(address + WIDTH, value[1])


@inlined
def _sum_and_difference(one: Complex, other: Complex) -> tuple[Complex, Complex]:
    return (one[0] + other[0], one[1] + other[1]), (one[0] - other[0], one[1] - other[1])


@inlined
def _rotated(value: Complex, twiddle: Complex) -> Complex:
    cosine, sine = twiddle
    return value[0] * cosine - value[1] * sine, value[0] * sine + value[1] * cosine


@inlined
def _twiddle(job: Job, index: int) -> Complex:
    return read_float(job.twiddles + 2 * index), read_float(job.twiddles + 2 * index + 1)


@inlined
def _radix_4_pass(job: Job, size: int) -> None:
    """Split each transform of `size` points into four, by decimation in frequency.

    The second and third change places, so that the result is in plain bit-reversed order.
    """
    quarter = size // 4 * _POINT
    end = job.slots + job.nfft * WIDTH
    angle_step = job.nfft // size
    for point in range(size // 4):
        once = _twiddle(job, point * angle_step)
        twice = _twiddle(job, 2 * point * angle_step)
        thrice = _twiddle(job, 3 * point * angle_step)
        at = job.slots + point * _POINT
        while at < end:
            even_sum, even_difference = _sum_and_difference(_load(at), _load(at + 2 * quarter))
            odd_sum, odd_difference = _sum_and_difference(
                _load(at + quarter), _load(at + 3 * quarter)
            )
            first, third = _sum_and_difference(even_sum, odd_sum)
            # The even difference, minus and plus i times the odd one.
            second = even_difference[0] + odd_difference[1], even_difference[1] - odd_difference[0]
            fourth = even_difference[0] - odd_difference[1], even_difference[1] + odd_difference[0]
            _store(at, first)
            _store(at + quarter, _rotated(third, twice))
            _store(at + 2 * quarter, _rotated(second, once))
            _store(at + 3 * quarter, _rotated(fourth, thrice))
            at += 4 * quarter


@inlined
def _radix_2_pass(job: Job) -> None:
    for at in range(job.slots, job.slots + job.nfft * WIDTH, 2 * _POINT):
        first, second = _sum_and_difference(_load(at), _load(at + _POINT))
        _store(at, first)
        _store(at + _POINT, second)


@inlined
def _separate(job: Job) -> None:
    """Points k and n / 2 − k give the powers of those two frequencies, which take their slots."""
    half = job.nfft // 2
    for frequency in range(half // 2 + 1):
        low = job.slots + WIDTH * read_integer(job.bin_slots, frequency)
        high = job.slots + WIDTH * read_integer(job.bin_slots, half - frequency)
        one = _load(low)
        other = _load(high if frequency else low)  # the transform has the period n / 2
        of_even_samples = (one[0] + other[0]) * 0.5, (one[1] - other[1]) * 0.5
        of_odd_samples = (one[1] + other[1]) * 0.5, (other[0] - one[0]) * 0.5
        lower, higher = _sum_and_difference(
            of_even_samples, _rotated(of_odd_samples, _twiddle(job, frequency))
        )
        store(low, lower[0] * lower[0] + lower[1] * lower[1])
        store(high, higher[0] * higher[0] + higher[1] * higher[1])


@compiled
def power_spectrum(job: Job) -> None:
    """Of the frames in `job.slots`. `job.bin_slots` says where each frequency is left."""
    size = job.nfft // 2
    while size >= 4:
        _radix_4_pass(job, size)
        size //= 4
    if size == 2:
        _radix_2_pass(job)
    _separate(job)
