import pickle
import tracemalloc

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import write_noise
from torch.utils.data import ConcatDataset, DataLoader, Subset

from seqbatch import BucketSampler, PadCollator, Windows
from seqbatch._audio import clips
from seqbatch._audio.decode import read_header, read_samples
from seqbatch.audio import AudioDataset, MFCCDataset

HOUR = 3600 * 8000


@pytest.fixture
def samples_read(monkeypatch):
    """It is in shared memory, so that forked workers count too."""
    counts = torch.zeros(3, dtype=torch.int64).share_memory_()

    def counting(path, header, start, count):
        worker = torch.utils.data.get_worker_info()
        counts[worker.id + 1 if worker else 0] += count
        return read_samples(path, header, start, count)

    monkeypatch.setattr(clips, "read_samples", counting)
    return counts


def assert_windows_are_slices(dataset, size, overlap=0, atol=1e-4):
    found = Windows(dataset, size, overlap=overlap)
    expected = Windows([dataset[at] for at in range(len(dataset))], size, overlap=overlap)
    assert found.lengths.tolist() == expected.lengths.tolist()
    for at in np.random.default_rng(0).permutation(len(found)):
        torch.testing.assert_close(found[at], expected[at], atol=atol, rtol=0)


@settings(
    max_examples=settings().max_examples // 3,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    st.integers(1, 9000),
    st.sampled_from(["mfcc", "logmel"]),
    st.sampled_from([{}, {"winstep": 0.04}, {"winlen": 0.01, "winfunc": np.hamming}]),
    st.integers(3, 20),
    st.integers(0, 2),
)
def test_windows_of_features_are_slices_of_the_whole(tmp_path, n, features, options, size, overlap):
    path = write_noise(tmp_path / "a.wav", n)
    assert_windows_are_slices(AudioDataset(path, features=features, **options), size, overlap)


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "mp3"])
def test_every_format_gives_slices_with_targets_and_labels(tmp_path, suffix):
    for folder, channels in (("noisy", 2), ("clean", 1)):
        for n in (16000, 800):
            write_noise(tmp_path / folder / f"{n}.{suffix}", n, channels=channels)
    options = {"targets": tmp_path / "clean", "labels": [np.arange(99), np.arange(4)]}
    dataset = MFCCDataset(tmp_path / "noisy", **options)
    assert_windows_are_slices(dataset, 30, 7)
    assert Windows(dataset, 30)[1][2].tolist() == list(range(30, 60))


@pytest.mark.parametrize(
    ("own", "rate"), [(44100, 16000), (48000, 8000), (8000, 22050), (16000, 48000), (11127, 16000)]
)
def test_resampled_windows_are_slices_too(tmp_path, own, rate):
    path = write_noise(tmp_path / "a.wav", 2 * own + 77, own)
    assert_windows_are_slices(AudioDataset(path, samplerate=rate), rate // 3, 11, atol=1e-5)


def test_a_segment_is_cut_from_its_own_start(tmp_path):
    write_noise(tmp_path / "a.flac", 16000)
    (tmp_path / "clips.csv").write_text("path,start,end\na.flac,0.3,0.9\n")
    assert_windows_are_slices(AudioDataset(tmp_path / "clips.csv"), 1000, 10, atol=0)


@pytest.mark.parametrize("start", [0, 80])
def test_a_part_of_a_clip_that_overruns_its_file_is_mirrored_as_the_whole_is(tmp_path, start):
    path = str(write_noise(tmp_path / "a.wav", 100))
    clip = clips.Clip(path, read_header(path), start, 150 - start, None)
    whole = clips.read_clip(clip, 16000)
    for at in range(0, len(whole), 7):
        assert (
            clips.read_clip(clip, 16000, slice(at, at + 9)).tolist() == whole[at : at + 9].tolist()
        )


@pytest.mark.parametrize("gain", [0.01, 0.9], ids=["a part cancels", "the whole cancels"])
def test_whether_channels_cancel_is_decided_for_the_whole_recording(tmp_path, monkeypatch, gain):
    monkeypatch.setattr(clips, "_BLOCK", 700)
    left = np.random.default_rng(0).uniform(-1, 1, 2000) * np.repeat([gain, 0.02], 1000)
    soundfile.write(tmp_path / "a.wav", np.c_[left, left * np.repeat([-1, 0.5], 1000)], 16000)
    assert_windows_are_slices(AudioDataset(tmp_path), 500, atol=0)


class Reversed(AudioDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)[::-1].copy()


def test_augment_and_a_subclass_still_get_the_whole_recording(tmp_path):
    path = write_noise(tmp_path / "a.wav", 5000)
    assert_windows_are_slices(AudioDataset(path, augment=lambda signal, _: signal[::-1]), 999)
    assert_windows_are_slices(Reversed(path), 999)


def test_the_cache_keeps_each_window(tmp_path, samples_read):
    dataset = MFCCDataset(write_noise(tmp_path / "a.wav", 9000), cache=tmp_path / "cache")
    assert_windows_are_slices(dataset, 20, 5)
    samples_read.zero_()
    assert_windows_are_slices(dataset, 20, 5)
    assert samples_read.sum() == 0
    assert_windows_are_slices(dataset, 21, 6)


def test_audio_inside_torchs_wrappers_is_read_once_in_any_order(tmp_path, samples_read):
    paths = [write_noise(tmp_path / f"{n}.wav", n, channels=2) for n in (3000, 4000, 5000)]
    dataset = Subset(ConcatDataset([AudioDataset(paths[:1]), AudioDataset(paths[1:])]), [-1, 0])
    windows = Windows(dataset, 100)
    assert samples_read.sum() == 8000  # to see whether the channels cancel
    windows = pickle.loads(pickle.dumps(windows))
    for at in np.random.default_rng(0).permutation(len(windows)):
        windows[at]
    assert samples_read.sum() == 16000
    assert_windows_are_slices(dataset, 100, atol=0)


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_an_hour_is_read_about_once_in_shuffled_order(tmp_path, samples_read, workers):
    for name in ("a.wav", "b.wav"):
        soundfile.write(tmp_path / name, np.zeros(HOUR // 2, np.int16), 8000)
    windows = Windows(MFCCDataset(tmp_path, nfft=256), 1000)
    loader = DataLoader(
        windows,
        batch_sampler=BucketSampler.from_dataset(windows, 8),
        collate_fn=PadCollator(),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    assert samples_read.sum() == 0
    tracemalloc.start()
    frames = sum(int(batch.lengths.sum()) for batch in loader)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert frames == 2 * 179_999
    assert HOUR <= samples_read.sum() < 1.01 * HOUR
    assert peak < HOUR / 4  # bytes, where the files have two for each sample
