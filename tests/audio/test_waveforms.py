import numpy as np
import pytest
import python_speech_features
import soundfile
import torch
from support import write_noise

from seqbatch import scan_lengths
from seqbatch.audio import AudioDataset, MFCCDataset, mfcc

KINDS = ["waveform", "mfcc", "logmel"]
UNDECODABLE = ["22 - 12 bit per sample.flac", "test-8000Hz-le-3ch-5S-64bit.wav"]


def logfbank(signal, rate, **options):
    nfft = max(512, 1 << int(0.025 * rate + 0.5 - 1).bit_length())
    return python_speech_features.logfbank(signal, rate, nfft=nfft, **options)


def test_each_kind_of_features_has_its_own_lengths_and_cache(tmp_path):
    signal, rate = soundfile.read(write_noise(tmp_path / "a" / "x.flac", 2000))
    expected = {"waveform": signal, "mfcc": mfcc(signal), "logmel": logfbank(signal, rate)}
    for kind in KINDS * 2:
        dataset = AudioDataset(tmp_path / "a", features=kind, cache=tmp_path / "cache")
        assert (dataset[0].dtype, dataset.lengths, dataset.durations) == (
            "f4",
            len(dataset[0]),
            1 / 8,
        )
        np.testing.assert_allclose(dataset[0], expected[kind], atol=1e-4)
    narrow = AudioDataset(tmp_path / "a", features="logmel", nfilt=8)[0]
    np.testing.assert_allclose(narrow, logfbank(signal, rate, nfilt=8), atol=1e-4)


def test_real_files_have_their_true_lengths_and_log_mel_energies(data):
    paths = [*data.glob("formats/*"), *data.glob("ljspeech/*")]
    paths = [path for path in paths if path.name not in UNDECODABLE]
    for kind in KINDS:
        dataset = AudioDataset(paths, features=kind, samplerate=16000)
        assert dataset.lengths.tolist() == [len(item) for item in dataset]
    for path in paths:
        waveform = AudioDataset([path])
        rate = round(waveform.lengths[0] / waveform.durations[0])
        found = AudioDataset([path], features="logmel", augment=lambda signal, _: signal)[0]
        np.testing.assert_allclose(found, logfbank(waveform[0].astype(float), rate), atol=5e-3)


def test_augment_changes_the_input_and_not_the_target(tmp_path):
    signal = soundfile.read(write_noise(tmp_path / "a.wav", 900))[0]

    def louder(signal, samplerate):
        assert (signal.dtype, samplerate) == (np.float32, 16000)
        return 2 * torch.from_numpy(signal)

    noisy, clean = MFCCDataset(tmp_path, targets=tmp_path, augment=louder)[0]
    np.testing.assert_allclose([noisy, clean], [mfcc(2 * signal), mfcc(signal)], atol=1e-4)
    with pytest.raises(ValueError, match=r"augment must keep .* 900 samples of .*a\.wav.*\(450,\)"):
        AudioDataset(tmp_path, augment=lambda signal, _: signal[::2])[0]
    with pytest.raises(ValueError, match="cache would keep one result of augment"):
        AudioDataset(tmp_path, augment=louder, cache=tmp_path / "cache")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("is_sparse", [False, True])
def test_of_channels_that_cancel_the_first_is_read(tmp_path, is_sparse):
    left = np.sin(np.arange(5000), dtype=np.float32) / 2
    if is_sparse:
        left[::2] = 0
    stereo = np.stack([left, -0.95 * left], axis=1)
    soundfile.write(tmp_path / "a.wav", stereo, 16000, "FLOAT")
    np.testing.assert_array_equal(AudioDataset(tmp_path)[0], left)
    np.testing.assert_array_equal(mfcc(stereo), mfcc(left))


def test_other_channels_are_averaged_unless_one_is_picked(tmp_path):
    both = soundfile.read(write_noise(tmp_path / "a.wav", 900, channels=2))[0]
    np.testing.assert_array_equal(AudioDataset(tmp_path)[0], both.mean(1))
    np.testing.assert_array_equal(AudioDataset(tmp_path, channel=1)[0], both[:, 1])
    many = write_noise(tmp_path / "b" / "b.wav", 900, channels=8)
    np.testing.assert_array_equal(AudioDataset([many])[0], soundfile.read(many)[0].mean(1))
    with pytest.raises(ValueError, match=r"a\.wav .* 2 channels, so channel=2 is out of range"):
        AudioDataset(tmp_path, channel=2)


@pytest.mark.parametrize("subtype", ["VORBIS", "OPUS"])
def test_an_ogg_file_without_its_last_byte_is_truncated_but_a_tag_is_fine(tmp_path, subtype):
    path = write_noise(tmp_path / "a.ogg", 140_000, subtype=subtype)
    whole = path.read_bytes()
    path.write_bytes(whole + b"TAG" + bytes(125))
    assert AudioDataset(tmp_path).lengths == 140_000
    for end in (-1, whole.rindex(b"OggS") + 2, whole.rindex(b"OggS") + 20):
        path.write_bytes(whole[:end])
        with pytest.raises(ValueError, match=r"a\.ogg is truncated"):
            AudioDataset(tmp_path)


@pytest.mark.parametrize("subtype", ["GSM610", "G721_32", "NMS_ADPCM_16"])
def test_a_segment_of_a_file_that_cannot_seek_is_read(tmp_path, subtype):
    write_noise(tmp_path / "a.wav", 8000, 8000, subtype=subtype)
    (tmp_path / "m.csv").write_text("path,start,end\na.wav,0.25,0.75\n")
    whole, part = AudioDataset(tmp_path)[0], AudioDataset(tmp_path / "m.csv")[0]
    np.testing.assert_array_equal(part, whole[2000:6000])


def test_a_change_of_folder_changes_no_file(tmp_path, monkeypatch):
    for name, size in [("one", 900), ("other", 2000)]:
        write_noise(tmp_path / name / "data" / "a.wav", size)
    monkeypatch.chdir(tmp_path / "one")
    dataset = MFCCDataset("data", targets="data", cache="cache")
    monkeypatch.chdir(tmp_path / "other")
    assert [len(part) for part in dataset[0]] == [5, 5]


def test_a_subclass_that_stretches_its_items_gets_a_warning(tmp_path, recwarn):
    class Stretched(MFCCDataset):
        factor = 1

        def __getitem__(self, index):
            return super().__getitem__(index).repeat(self.factor, axis=0)

    dataset = Stretched([write_noise(tmp_path / "a.wav", 900)])
    assert (scan_lengths(dataset), len(recwarn)) == (5, 0)
    dataset.factor = 3
    with pytest.warns(UserWarning, match="inherits .lengths.* 15 steps instead of 5"):
        scan_lengths(dataset)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "stft"}, "features must be one of"),
        ({"nfilt": 40}, "'nfilt' is not an option for features='waveform'"),
        ({"features": "logmel", "numcep": 5}, "'numcep' is not an option"),
        ({"channel": -1}, "at least 0"),
        ({"augment": 2}, "augment must be a function"),
        ({"format": "nemo"}, "format='nemo' is for a manifest"),
    ],
)
def test_bad_arguments_are_named(tmp_path, options, message):
    write_noise(tmp_path / "a.wav", 900)
    with pytest.raises((ValueError, TypeError), match=message):
        AudioDataset(tmp_path, **options)


@pytest.mark.parametrize("suffix", ["wav", "mp3"])
def test_a_segment_is_those_very_samples_of_the_file(tmp_path, suffix):
    low_bit_rate = {"bitrate_mode": "VARIABLE", "compression_level": 0.9} if suffix == "mp3" else {}
    path = write_noise(tmp_path / f"a.{suffix}", 40000, **low_bit_rate)  # where seeking is inexact
    whole = AudioDataset([path])[0]
    (tmp_path / "m.csv").write_text(f"path,start,end\n{path.name},1.001,2.002\n")
    assert 1.001 * 16000 < 16016  # so it must be rounded, not cut
    np.testing.assert_allclose(AudioDataset(tmp_path / "m.csv")[0], whole[16016:32032], atol=1e-6)
