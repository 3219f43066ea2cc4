import numpy as np
import pytest
import python_speech_features
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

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
