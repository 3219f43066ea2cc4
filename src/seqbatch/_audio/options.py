"""python_speech_features' options, validated once, and the framing that follows from them."""

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypedDict

import numpy as np

from seqbatch._base.arguments import optional_int, require_bool, require_int, require_positive

_MAX_NFFT = 2**20
_OF_CEPSTRA = ("numcep", "ceplifter", "appendEnergy")


class FeatureKeywords(TypedDict, total=False):
    """The types of `mfcc`'s `**options`, for editors and type checkers."""

    winlen: float
    winstep: float
    numcep: int
    nfilt: int
    nfft: int | None
    lowfreq: float
    highfreq: float | None
    preemph: float
    ceplifter: float
    appendEnergy: bool
    winfunc: Callable[[int], Any] | None


class DatasetKeywords(FeatureKeywords, total=False):
    """The same for a dataset, whose `dtype` is among them."""

    dtype: Any


@dataclass(frozen=True)
class FeatureOptions:
    winlen: float = 0.025
    winstep: float = 0.01
    numcep: int = 13
    nfilt: int = 26
    nfft: int | None = None
    lowfreq: float = 0
    highfreq: float | None = None
    preemph: float = 0.97
    ceplifter: float = 22
    appendEnergy: bool = True
    winfunc: Callable[[int], Any] | None = None
    dtype: Any = np.float32


@dataclass(frozen=True)
class Framing:
    window: int
    hop: int
    nfft: int

    def count(self, samples: Any) -> Any:
        """The frames in a signal, or in each of an array of signal lengths."""
        hops = -((self.window - samples) // self.hop)
        return 1 + (max(hops, 0) if isinstance(hops, int) else np.maximum(hops, 0))


def make_feature_options(given: Mapping[str, Any], features: str = "mfcc") -> FeatureOptions:
    known = [option.name for option in fields(FeatureOptions)]
    if features == "waveform":
        known = []
    elif features == "logmel":
        known = [name for name in known if name not in _OF_CEPSTRA]
    for name in given:
        if name not in known:
            raise TypeError(
                f"{name!r} is not an {'MFCC option' if features == 'mfcc' else 'option'} for "
                f"features={features!r}. The options are: {', '.join(known) or 'none'}."
            )
    options = FeatureOptions(**given)
    require_positive("winlen", options.winlen)
    require_positive("winstep", options.winstep)
    optional_int("nfft", options.nfft)
    require_bool("appendEnergy", options.appendEnergy)
    numcep = require_int("numcep", options.numcep)
    nfilt = require_int("nfilt", options.nfilt)
    if features == "mfcc" and numcep > nfilt:
        raise ValueError(
            f"numcep={options.numcep} is more than nfilt={options.nfilt}, and there is one "
            "coefficient for each filter. Raise nfilt, or lower numcep."
        )
    for name in ("lowfreq", "preemph", "ceplifter"):
        value = getattr(options, name)
        if not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise ValueError(f"{name} must be a finite number, but is {value!r}.")
    if options.dtype not in (np.float32, np.float64, float, "float32", "float64"):
        raise ValueError(f"dtype must be numpy.float32 or numpy.float64, but is {options.dtype!r}.")
    return options


def framing(options: FeatureOptions, samplerate: float) -> Framing:
    window, hop = (_half_up(span * samplerate) for span in (options.winlen, options.winstep))
    nfft = options.nfft or max(512, 1 << (window - 1).bit_length())
    if min(window, hop) < 1 or max(nfft, hop) > _MAX_NFFT:
        raise ValueError(
            f"winlen={options.winlen} and winstep={options.winstep} give {window} and {hop} "
            f"samples at {samplerate} Hz. They are in seconds, and like nfft must come to between "
            f"1 and {_MAX_NFFT:,} samples."
        )
    if nfft < window:
        raise ValueError(
            f"nfft={nfft} would cut each frame of {window} samples short. Raise nfft, or leave it "
            "out."
        )
    if not 0 <= options.lowfreq < (options.highfreq or samplerate / 2) <= samplerate / 2:
        raise ValueError(
            f"lowfreq={options.lowfreq} and highfreq={options.highfreq} must be in that order, "
            f"between 0 and half the sample rate, {samplerate / 2:g} Hz."
        )
    return Framing(window, hop, nfft)


def _half_up(value: float) -> int:
    return math.floor(value) + int(value % 1 >= 0.5)
