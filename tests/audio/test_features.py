import numpy as np
import pytest
import python_speech_features
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqbatch._audio.features import Extractor
from seqbatch._audio.options import FeatureOptions
from seqbatch.audio import mfcc

OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "winlen": st.sampled_from([0.01, 0.032]),
        "winstep": st.sampled_from([0.005, 0.05]),
        "numcep": st.integers(1, 20),
        "nfilt": st.integers(20, 80),
        "lowfreq": st.just(300),
        "highfreq": st.just(3400),
        "preemph": st.sampled_from([0, 0.5]),
        "ceplifter": st.sampled_from([0, 10]),
        "appendEnergy": st.booleans(),
        "winfunc": st.just(np.hamming),
    },
)


def noise(*shape):
    return np.random.default_rng(0).uniform(-1, 1, shape)


@given(st.integers(1, 3000) | st.just(70_000), st.sampled_from([8000, 22050, 44100]), OPTIONS)
def test_features_agree_with_python_speech_features(samples, rate, options):
    signal = noise(samples)
    expected = python_speech_features.mfcc(signal, rate, nfft=2048, **options)
    for dtype, tolerance in [(np.float64, 1e-6), (np.float32, 2e-3)]:
        found = mfcc(signal, rate, dtype=dtype, nfft=2048, **options)
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, atol=tolerance)


def as_dtype(signal, dtype):
    if np.dtype(dtype).kind == "f":
        return signal.astype(dtype)
    limits = np.iinfo(dtype)
    within_sign = np.abs(signal) if limits.min == 0 else signal
    return (within_sign * min(limits.max, 2**40)).astype(dtype)


@given(
    samples=st.integers(1, 40) | st.integers(1, 3000),
    sizes=st.sampled_from([16, 32, 64, 128, 256, 512, 1024]).flatmap(
        lambda nfft: st.tuples(st.just(nfft), st.integers(1, nfft), st.integers(1, 2 * nfft))
    ),
    options=OPTIONS,
    cepstral=st.booleans(),
    dtype=st.sampled_from(["f2", "f4", "f8", ">f4", "i1", "u1", "i2", ">i2", "u2", "i4", "i8"]),
    stride=st.sampled_from([1, 1, 3, -1]),
)
def test_the_kernel_equals_its_twin_and_stays_in_its_buffers(
    needs_numba, guards, samples, sizes, options, cepstral, dtype, stride
):
    nfft, window, hop = sizes
    framing = {"nfft": nfft, "winlen": window / 8000, "winstep": hop / 8000}
    extractor = Extractor(FeatureOptions(**options | framing), 8000, cepstral)
    # NaN on both sides shows a read beyond a signal that is not copied.
    whole = as_dtype(noise(samples + 64), dtype)
    if whole.dtype.kind == "f":
        whole[:32] = whole[-32:] = np.nan
    signal = whole[32:-32][::stride]
    found = extractor(signal)
    assert guards()
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, extractor.by_scipy(signal), atol=5e-3, equal_nan=False)


@pytest.mark.parametrize("scale", [0, 1e-20, 1e-12, 1e12, 1e30])
def test_faint_and_loud_signals_give_what_the_twin_gives(scale):
    extractor = Extractor(FeatureOptions(), 16000, cepstral=False)
    signal = scale * noise(3000)
    with np.errstate(all="ignore"):
        expected = extractor.by_scipy(signal)
    np.testing.assert_allclose(extractor(signal), expected, atol=0.1 if scale == 1e-20 else 1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("place", [0, 399, 400, 2800, 2999])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_bad_sample_spoils_only_the_frames_that_hold_it(value, place):
    signal = noise(3000)
    signal[place] = value
    expected = python_speech_features.mfcc(signal)
    is_spoilt = ~np.isfinite(expected).all(axis=1)
    found = mfcc(signal)
    assert not np.isfinite(found[is_spoilt]).any()
    np.testing.assert_allclose(found[~is_spoilt], expected[~is_spoilt], atol=2e-3)


def test_low_tones_keep_their_accuracy():
    signal = np.sin(np.arange(4000) / 50) + 1e-3 * noise(4000)
    np.testing.assert_allclose(mfcc(signal), python_speech_features.mfcc(signal), atol=2e-3)


@pytest.mark.parametrize("nfft", [400, 2**16, 2**17])
def test_other_fft_sizes_agree(nfft):
    expected = python_speech_features.mfcc(noise(900), nfft=nfft)
    np.testing.assert_allclose(mfcc(noise(900), nfft=nfft), expected, atol=2e-3)


def test_real_speech_agrees_too(data):
    for path in [*sorted(data.glob("fsdd/*_7.wav")), *sorted(data.glob("ljspeech/*"))[::4]]:
        signal, rate = soundfile.read(path)
        expected = python_speech_features.mfcc(signal, rate, nfft=512 if rate == 8000 else 1024)
        np.testing.assert_allclose(mfcc(signal, rate), expected, atol=2e-3)


def test_silence_and_unscaled_integers_agree():
    for signal in (np.zeros(900), (noise(900) * 32767).astype(np.int16)):
        np.testing.assert_allclose(mfcc(signal), python_speech_features.mfcc(signal), atol=2e-3)


def test_channels_are_averaged():
    stereo = noise(1600, 2)
    assert mfcc(stereo).shape == (9, 13)
    np.testing.assert_allclose(mfcc(torch.tensor(stereo)), mfcc(stereo.mean(axis=1)), atol=1e-5)


def test_nfft_grows_with_the_window():
    np.testing.assert_array_equal(mfcc(noise(5000), 48000), mfcc(noise(5000), 48000, nfft=2048))


@pytest.mark.parametrize(
    ("signal", "options", "message"),
    [
        (noise(2, 1600), {}, "transpose"),
        (noise(1, 1600), {}, "transpose"),
        ([], {}, "not empty"),
        (noise(9), {"numcep": 30}, "numcep=30 is more than nfilt=26"),
        (noise(9), {"nfft": 256}, "cut each frame"),
        (noise(9), {"highfreq": 9000}, "half the sample rate"),
        (noise(9), {"winlen": 400}, "in seconds"),
        (noise(9), {"n_mfcc": 13}, "not an MFCC option"),
        (noise(9), {"dtype": np.int16}, "float32"),
        (noise(9), {"samplerate": 0}, "samplerate"),
    ],
)
def test_bad_input_is_explained(signal, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mfcc(signal, **options)
