"""MFCCs and log-mel energies as in python_speech_features."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.fft
import scipy.sparse
from python_speech_features import get_filterbanks
from typing_extensions import Unpack

from seqbatch._audio.clips import to_mono
from seqbatch._audio.native.job import FLOOR, Job
from seqbatch._audio.native.launch import FFT_SIZES, Launcher
from seqbatch._audio.options import FeatureKeywords, FeatureOptions, framing, make_feature_options
from seqbatch._base.arguments import Array, require_positive
from seqbatch._kernels.kernel import Kernel, require_close
from seqbatch._kernels.threads import Worker

_BLOCK = 2**16  # numbers in one block of frames
_ONE_THREAD = 2**18  # multiplications
_MAX_CHANNELS = 64
_DESCRIBED = ("numcep", "nfilt", "lowfreq", "highfreq", "preemph", "ceplifter", "appendEnergy")


def mfcc(
    signal: Any,
    samplerate: float = 16000,
    *,
    dtype: Any = np.float32,
    **options: Unpack[FeatureKeywords],
) -> Array:
    """Compute the (frames, numcep) MFCCs of an (n,) or (n, channels) signal.

    The results are those of python_speech_features, and so are the options' names. A signal has
    1 + ceil((n - window) / hop) frames, and at least one. The window and the hop are `winlen` and
    `winstep` in samples, rounded half up. With Numba, a kernel computes float32 features on the
    calling thread, if `nfft` is a power of two from 16 to 65,536. SciPy computes all others.

    Args:
        signal: an array or tensor. Its channels are averaged, but if they cancel out, the first is
            read. Integers are not rescaled.
        samplerate: the signal's sample rate in Hz.
        dtype: the result's type, `numpy.float32` or `numpy.float64`. In float32, bands some 100 dB
            under the loudest are lost in rounding, which matters only for pure tones.
        options: how the features are computed.
        winlen: a frame's length in seconds; 0.025 by default.
        winstep: the seconds from one frame to the next; 0.01 by default.
        numcep: the number of cepstral coefficients, at most `nfilt`; 13 by default.
        nfilt: the number of mel filters; 26 by default.
        nfft: the FFT's size, which must hold a frame; by default 512, or a larger power of two.
        lowfreq: the lowest filter's lower edge in Hz; 0 by default.
        highfreq: the highest filter's upper edge in Hz; half the sample rate by default.
        preemph: the factor of the pre-emphasis filter, or 0 for none; 0.97 by default.
        ceplifter: the cepstral lifter's parameter, or 0 for none; 22 by default.
        appendEnergy: whether the log energy replaces the first coefficient; True by default.
        winfunc: makes a window of a given size, as `numpy.hamming` does; by default there is none.

    Examples:
        >>> mfcc(np.sin(np.arange(16000.0))).shape
        (99, 13)
    """
    given = {**options, "dtype": dtype}
    reusable = all(isinstance(value, Hashable) for value in given.values())
    prepare = _prepare if reusable else _prepare.__wrapped__
    return prepare(require_positive("samplerate", samplerate), **given)(_mono(signal))


@lru_cache(maxsize=32, typed=True)
def _prepare(samplerate: float, **options: Any) -> "Extractor":
    return Extractor(make_feature_options(options), samplerate)


def _mono(signal: Any) -> Array:
    array = np.asarray(signal.detach().cpu() if hasattr(signal, "detach") else signal)
    if array.dtype.kind not in "iuf" or array.ndim not in (1, 2) or not array.size:
        raise ValueError(
            "signal must be a real array of shape (n,) or (n, channels) that is not empty, but has "
            f"shape {array.shape} and dtype {array.dtype}."
        )
    if array.ndim == 1:
        return array
    if array.shape[1] > min(_MAX_CHANNELS, max(len(array), 2)):
        raise ValueError(
            f"signal has shape {array.shape}, which looks like (channels, n). Pass its transpose, "
            "signal.T."
        )
    return to_mono(array)


@lru_cache(maxsize=32)
def _filters(nfilt: int, nfft: int, rate: float, low: float, high: float | None, dtype: Any) -> Any:
    """Times a power spectrum, this sparse matrix gives each filter's energy, then the total."""
    bank = np.vstack([get_filterbanks(nfilt, nfft, rate, low, high), np.ones(nfft // 2 + 1)])
    return scipy.sparse.csr_matrix(bank / nfft, dtype=dtype)


def _cosines(nfilt: int, numcep: int, lifter: float, energy: bool, dtype: Any) -> Array:
    """The cosine transform, the lifter and the swap of c0 for the energy, as one matrix."""
    matrix = np.zeros((nfilt + 1, numcep))
    matrix[:-1] = scipy.fft.dct(np.eye(nfilt), norm="ortho")[:, :numcep]
    if lifter > 0:
        matrix *= 1 + lifter / 2 * np.sin(np.pi * np.arange(numcep) / lifter)
    if energy:
        matrix[:, 0] = np.arange(nfilt + 1) == nfilt
    return matrix.astype(dtype)


def _multiply(rows: Array, matrix: Array, out: Array) -> None:
    """In pieces that OpenBLAS keeps on one thread.

    Its threads spin on after a larger product, which halves the speed of training beside them.
    """
    size = max(1, _ONE_THREAD // matrix.size)
    for start in range(0, len(rows), size):
        np.matmul(rows[start : start + size], matrix, out=out[start : start + size])


class Waveform:
    """In place of an `Extractor`, for the signal itself."""

    def __init__(self, samplerate: float) -> None:
        self._samplerate = samplerate

    def encode(self) -> None:
        """It has no options for a pickle to hold."""

    def describe(self) -> str:
        return f"waveform {float(self._samplerate)}"

    def count(self, samples: Array) -> Array:
        return samples

    def __call__(self, signal: Array) -> Array:
        return np.ascontiguousarray(signal, np.float32)

    def part(self, read: Callable[[slice], Array], steps: slice) -> Array:
        return self(read(steps))


class Extractor:
    """Options and a sample rate, prepared once and applied to many mono signals."""

    def __init__(self, options: FeatureOptions, samplerate: float, cepstral: bool = True) -> None:
        frame = framing(options, samplerate)
        self.framing = frame
        self.dtype = np.dtype(options.dtype)
        self._samplerate = samplerate
        self._options = replace(options, winfunc=None)  # a lambda would not pickle
        band = (options.lowfreq, options.highfreq)
        self._filters = _filters(options.nfilt, frame.nfft, samplerate, *band, self.dtype)
        cepstra = (options.numcep, options.ceplifter, options.appendEnergy)
        self._cosines = _cosines(options.nfilt, *cepstra, self.dtype) if cepstral else None
        self._taper = None
        if options.winfunc is not None:
            self._taper = np.asarray(options.winfunc(frame.window), self.dtype)

    def encode(self) -> dict[str, Any]:
        """As plain values, for a pickle."""
        is_cepstral = self._cosines is not None
        return {"options": vars(self._options), "cepstral": is_cepstral, "taper": self._taper}

    def describe(self) -> str:
        """Everything that decides the features, in a form that is the same on any machine."""
        taper = (
            None if self._taper is None else [round(float(v), 6) + 0.0 for v in self._taper.flat]
        )
        numbers = (
            *(self._samplerate, self.framing.window, self.framing.hop, self.framing.nfft),
            *(getattr(self._options, name) or 0 for name in _DESCRIBED),
        )
        kind = "logmel " if self._cosines is None else ""
        return f"{kind}{[float(number) for number in numbers]} {self.dtype.name} {taper}"

    def count(self, samples: Array) -> Array:
        return np.asarray(self.framing.count(samples))

    def prepare_kernel(self) -> bool:
        """Whether the kernel will be used. A worker that is forked after this call inherits it."""
        is_suited = self.dtype == np.float32 and self.framing.nfft in FFT_SIZES
        return is_suited and _KERNEL.why_not() is None

    def __call__(self, signal: Array) -> Array:
        if self.prepare_kernel():
            return self.launcher().run(_KERNEL.worker, signal)
        return self.by_scipy(signal)

    def part(self, read: Callable[[slice], Array], frames: slice) -> Array:
        """Those frames of a signal's features, from only as much of the signal as they need."""
        hop = self.framing.hop
        first = max(frames.start - 1, 0)  # pre-emphasis looks back by one sample
        signal = read(slice(first * hop, (frames.stop - 1) * hop + self.framing.window))
        return self(signal)[frames.start - first :]

    # Not kept in an attribute, which would change the dataset's fingerprint in a length cache.
    @lru_cache(maxsize=32)  # noqa: B019
    def launcher(self) -> Launcher:
        preemphasis = self._options.preemph
        return Launcher(self.framing, preemphasis, self._taper, self._filters, self._cosines)

    def by_scipy(self, signal: Array) -> Array:
        """In blocks of frames that fit the CPU's cache."""
        frames = self._frames(signal)
        energies = np.empty((len(frames), self._filters.shape[0]), self.dtype)
        size = max(1, _BLOCK // self.framing.nfft)
        block = np.zeros((min(size, len(frames)), self.framing.nfft), self.dtype)
        for start in range(0, len(frames), size):
            some = frames[start : start + size]
            block[: len(some), : some.shape[1]] = (
                some if self._taper is None else some * self._taper
            )
            # A row for each frequency, holding each frame's real and imaginary parts in turn.
            parts = np.ascontiguousarray(scipy.fft.rfft(block[: len(some)].T, axis=0))
            halves = self._filters @ np.square(parts.view(self.dtype), out=parts.view(self.dtype))
            np.add(halves[:, ::2], halves[:, 1::2], out=energies[start : start + size].T)
        energies[energies == 0] = FLOOR
        if self._cosines is None:
            return np.asarray(np.log(energies[:, :-1]))
        features = np.empty((len(frames), self._cosines.shape[1]), self.dtype)
        _multiply(np.log(energies, out=energies), self._cosines, features)
        return features

    def _frames(self, signal: Array) -> Array:
        """Overlapping views of the pre-emphasised signal."""
        window = self.framing.window
        hop = self.framing.hop
        count = int(self.framing.count(len(signal)))
        padded = np.zeros(max((count - 1) * hop + window, len(signal)), self.dtype)
        padded[0] = signal[0]
        # Low tones nearly cancel here, so the difference is taken before rounding to `dtype`.
        for start in range(1, len(signal), _BLOCK):
            some = signal[start - 1 : start + _BLOCK].astype(np.float64, copy=False)
            padded[start : start + len(some) - 1] = some[1:] - self._options.preemph * some[:-1]
        step = padded.itemsize
        return np.ndarray((count, window), self.dtype, padded, 0, (hop * step, step))


def _check_kernel(worker: Worker) -> None:
    """Compare with SciPy, at sizes that leave partial vectors and need both kinds of FFT pass."""
    extractor = Extractor(FeatureOptions(nfft=256, numcep=17, winfunc=np.hamming), 8000)
    for dtype in (np.float32, np.float64):
        signal = np.random.default_rng(0).uniform(-1, 1, 1601).astype(dtype)
        require_close(extractor.launcher().run(worker, signal), extractor.by_scipy(signal), 1e-2)


_KERNEL = Kernel("MFCC", Job, "seqbatch._audio.native.kernel.features", _check_kernel)


def decode_extractor(values: dict[str, Any] | None, samplerate: float) -> Extractor | Waveform:
    if values is None:
        return Waveform(samplerate)
    options = FeatureOptions(**values["options"])
    taper = values["taper"]
    if taper is not None:
        options = replace(options, winfunc=lambda _: taper)
    return Extractor(options, samplerate, values["cepstral"])
