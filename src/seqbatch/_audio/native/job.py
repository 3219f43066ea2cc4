"""What Python tells the feature kernel."""

from typing import NamedTuple

FLOOR = 2.0**-52  # stands in for an energy of zero, as in python_speech_features


class Job(NamedTuple):
    """One signal. Addresses count floats, and 0 means "there is none"."""

    signal: int
    is_float64: int  # otherwise the signal is float32
    samples: int
    frames: int
    features: int  # (frames, outputs)

    # Its own buffers.
    emphasised: int  # the samples of one vector's frames
    slots: int  # nfft of them
    energies: int  # a slot for each filter, and one for the total
    coefficients: int  # a slot for each output
    by_frame: int  # the outputs of one vector's frames, with each frame's in whole vectors

    # The rest is the same for every signal.
    window: int
    hop: int
    nfft: int
    filters: int  # with the total
    outputs: int
    preemphasis: int  # one float64
    taper: int  # (window,)
    twiddles: int  # (nfft, 2): the cosine and sine of −2πk / nfft
    bin_slots: int  # int64 (nfft / 2 + 1,): where the FFT leaves each frequency's power
    # The filters, as a matrix of compressed sparse rows whose columns are slots.
    filter_starts: int  # int64 (filters + 1,)
    filter_slots: int  # int64
    filter_weights: int
    cosines: int  # (filters, outputs), or none for log-mel energies
