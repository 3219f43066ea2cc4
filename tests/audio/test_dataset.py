import gzip
import json
import os
import pickle
import struct

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from support import FROZEN, write_noise
from torch.utils.data import DataLoader

from seqbatch._audio import cache, clips, decode
from seqbatch._audio.decode import read_header, read_samples
from seqbatch._audio.headers import Header
from seqbatch._cli.main import main
from seqbatch.audio import MFCCDataset, mfcc


def assert_features_of(found, path, start=0, stop=None, channel=slice(None)):
    signal, rate = soundfile.read(path, start=start, stop=stop, always_2d=True)
    np.testing.assert_allclose(found, mfcc(signal[:, channel], rate), atol=1e-4)


def test_lengths_from_headers_equal_the_frames(tmp_path):
    sizes = [1, 400, 401, 560, 561, 16000]
    dataset = MFCCDataset([write_noise(tmp_path / f"{size}.wav", size) for size in sizes])
    assert dataset.lengths.tolist() == [len(item) for item in dataset] == [1, 1, 2, 2, 3, 99]
    assert [len(mfcc(np.ones(size))) for size in sizes] == [1, 1, 2, 2, 3, 99]


@given(st.integers(1, 500), st.integers(1, 3), st.integers(0, 600), st.floats(0, 0.99))
def test_the_quick_wav_reader_agrees_with_libsndfile(tmp_path, samples, channels, junk, share):
    path = write_noise(tmp_path / "a.wav", samples, channels=channels)
    plain, chunk = path.read_bytes(), b"JUNK" + struct.pack("<I", junk) + bytes(junk + junk % 2)
    body = plain[8:36] + chunk + plain[36:] + chunk
    path.write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    header, start = read_header(str(path)), int(share * samples)
    assert header[:3] == (samples, 16000, channels)
    assert junk > 400 or header.pcm16_at
    expected = soundfile.read(path, start=start, always_2d=True)[0]
    np.testing.assert_array_equal(read_samples(str(path), header, start, samples - start), expected)


def test_a_folder_is_read_as_it_comes(tmp_path):
    names = ["a.WAV", "b/c.flac", "b/d.Ogg", "b/é.aiff", "f.mp3"]
    paths = [
        write_noise(tmp_path / name, 3000 + 500 * n, channels=1 + n % 2)
        for n, name in enumerate(names)
    ]
    for clutter in ("._a.wav", "notes.txt", ".git/x.wav", "__MACOSX/a.wav"):
        (tmp_path / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / clutter).write_text("not audio")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    dataset = pickle.loads(pickle.dumps(MFCCDataset(tmp_path, labels=lambda path: path.stem)))
    assert dataset.paths == paths
    for (features, label), path, length in zip(dataset, paths, dataset.lengths, strict=True):
        assert (label, len(features)) == (path.stem, length)
        assert_features_of(features, path)


@pytest.mark.parametrize("name", ["b.m4a", "b.WV", "sub/a.shn", "b.pcm"])
def test_audio_that_cannot_be_decoded_is_an_error_until_it_is_converted(tmp_path, name, capsys):
    write_noise(tmp_path / "a.wav", 900)
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"\0\0\0 ftypM4A " + bytes(500))
    with pytest.raises(ValueError, match=rf"{path.name} is in a format.*convert it to WAV"):
        MFCCDataset(tmp_path)
    assert main(["check", str(tmp_path)]) == 1
    assert path.name in capsys.readouterr().out
    assert len(MFCCDataset([tmp_path / "a.wav"], targets=tmp_path)) == 1
    converted = write_noise(path.with_suffix(".flac"), 900)
    assert MFCCDataset(tmp_path).paths == [tmp_path / "a.wav", converted]


def test_floats_are_not_clipped(tmp_path):
    soundfile.write(tmp_path / "a.wav", 5 * np.sin(np.arange(900)), 16000, "FLOAT")
    np.testing.assert_allclose(
        MFCCDataset(tmp_path)[0], mfcc(5 * np.sin(np.arange(900))), atol=2e-3
    )


def test_an_untagged_mp3_is_read_to_its_end(tmp_path):
    loud_then_silent = np.concatenate(
        [np.random.default_rng(0).normal(0, 0.1, 20_000), np.zeros(60_000)]
    )
    soundfile.write(tmp_path / "a.mp3", loud_then_silent, 16000)
    tagged = (tmp_path / "a.mp3").read_bytes()
    (tmp_path / "a.mp3").write_bytes(tagged[tagged.index(b"\xff\xf3", 100) :])
    dataset = MFCCDataset(tmp_path)
    assert 499 <= dataset.lengths[0] == len(dataset[0]) < 520


def test_every_real_file_gives_its_true_length_or_its_name(data):
    undecodable = ["22 - 12 bit per sample.flac", "test-8000Hz-le-3ch-5S-64bit.wav"]
    with pytest.raises(ValueError, match=r"(?s)2 audio files.*12 bit per sample.*5S-64bit"):
        MFCCDataset(data / "formats", samplerate=16000)
    paths = [
        path
        for path in [*data.glob("formats/*"), *data.glob("ljspeech/*")]
        if path.name not in undecodable
    ]
    for dataset in [MFCCDataset(paths, samplerate=16000), *(MFCCDataset([path]) for path in paths)]:
        assert dataset.lengths.tolist() == [len(item) for item in dataset]
    assert (
        read_header(str(data / "formats" / "45 - no total number of samples set.flac")).samples
        == 336_410
    )


def test_mixed_rates_need_a_samplerate(tmp_path):
    for rate in (8000, 44100):
        soundfile.write(tmp_path / f"{rate}.wav", 0.5 * np.sin(2000 * np.arange(rate) / rate), rate)
    with pytest.raises(ValueError, match=r"44100\.wav.*8000\.wav.*samplerate="):
        MFCCDataset(tmp_path)
    dataset = MFCCDataset(tmp_path, samplerate=16000)
    assert dataset.lengths.tolist() == [99, 99]
    np.testing.assert_allclose(dataset[0][5:-5], dataset[1][5:-5], atol=0.5)


def test_all_unreadable_files_are_reported_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "_CHUNK", 2)
    monkeypatch.setattr(decode, "_SLOW_HEADER", 0)  # so that threads take over
    write_noise(tmp_path / "good.wav", 900)
    bad = [
        write_noise(tmp_path / f"cut.{kind}", 90_000)
        for kind in ("wav", "aiff", "ogg", "au", "nist", "rf64")
    ]
    for path in bad:
        path.write_bytes(path.read_bytes()[:-5000])
    bad += [write_noise(tmp_path / "silent.wav", 0), tmp_path / "none.wav", tmp_path / "text.flac"]
    bad[-2].touch()
    bad[-1].write_text("not audio")
    with pytest.raises(ValueError, match="9 audio files") as caught:
        MFCCDataset(tmp_path)
    assert all(str(path) in str(caught.value) for path in bad)


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_a_file_that_turns_out_short_is_named(tmp_path, suffix):
    path = write_noise(tmp_path / f"a.{suffix}", 90_000)
    dataset = MFCCDataset(tmp_path)
    path.write_bytes(path.read_bytes()[:-6000])
    with pytest.raises(
        ValueError, match=rf"a\.{suffix} (is truncated|has changed|cannot be decoded)"
    ):
        dataset[0]


def test_a_clip_over_the_limit_is_refused(tmp_path):
    write_noise(tmp_path / "long.wav", 7 * 3600, rate=1)
    with pytest.raises(ValueError, match=r"long\.wav.*7\.0 hours, over the limit of 6"):
        MFCCDataset(tmp_path)


def test_targets_match_by_relative_path(tmp_path):
    noisy = [
        write_noise(tmp_path / "noisy" / part / "x.wav", size)
        for part, size in [("a", 900), ("b", 2000)]
    ]
    clean = [
        write_noise(tmp_path / "clean" / part / "x.flac", size)
        for part, size in [("a", 901), ("b", 1999)]
    ]
    for source in (tmp_path / "noisy", noisy, noisy[1:]):
        labels = [7] * (2 if source != noisy[1:] else 1)
        _, target, label = MFCCDataset(source, targets=tmp_path / "clean", labels=labels)[-1]
        assert label == 7
        assert_features_of(target, clean[1])
    write_noise(clean[0], 5000)
    with pytest.raises(ValueError, match=r"x\.wav has 5 frames, and .*x\.flac has 30"):
        MFCCDataset(noisy, targets=tmp_path / "clean")
    clean[0].unlink()
    with pytest.raises(ValueError, match=r"no target for 1 file: .*a.x\.wav"):
        MFCCDataset(tmp_path / "noisy", targets=tmp_path / "clean")


def test_bad_sources_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        MFCCDataset(tmp_path / "missing")
    with pytest.raises(ValueError, match="no audio files"):
        MFCCDataset(tmp_path)
    write_noise(tmp_path / "a.wav", 900)
    with pytest.raises(ValueError, match="2 entries for 1 files"):
        MFCCDataset(tmp_path, labels=[1, 2])
    with pytest.raises(ValueError, match="not a manifest"):
        MFCCDataset(tmp_path, labels="digit")


LHOTSE_RECORDING = {"sources": [{"type": "file", "channels": [0, 1], "source": "audio/a b.wav"}]}
SEGMENTS = {
    "offset": "path,offset,duration,label\naudio/a b.wav,0.25,0.5,3\n",
    "saved by Excel": "My clips;;;\r\n\r\nFile Name; Start (s); End (s); LABEL\r\naudio\\a "
    "b.wav;0,25;0,75;3\r\n",
    "milliseconds": 'wav\tstart_ms\tend_ms\tlabel\ttext\naudio/a b.wav\t250\t750\t3\t"Hi, you\n',
    "samples": "path,start_sample,num_samples,label\naudio/a b.wav,4000,8000,3\n",
    "NeMo": json.dumps(
        {"audio_filepath": "audio/a b.wav", "offset": 0.25, "duration": 0.5, "label": 3}
    ),
    "Lhotse": json.dumps(
        {
            "start": 0.25,
            "duration": 0.5,
            "channel": [0, 1],
            "label": 3,
            "recording": LHOTSE_RECORDING,
        }
    ),
}


@pytest.mark.parametrize("text", SEGMENTS.values(), ids=SEGMENTS)
def test_a_row_with_an_offset_is_that_segment(tmp_path, text):
    path = write_noise(tmp_path / "audio" / "a b.wav", 16000, channels=2)
    (tmp_path / "manifest.gz").write_bytes(gzip.compress(text.encode()))
    dataset = MFCCDataset(tmp_path / "manifest.gz", labels="label")
    assert (dataset.lengths.tolist(), dataset[0][1], dataset.paths) == ([49], 3, [path])
    assert_features_of(dataset[0][0], path, 4000, 12000)


def test_a_lhotse_cut_keeps_its_channel_and_text(tmp_path):
    path = write_noise(tmp_path / "audio" / "a b.wav", 16000, channels=2)
    cut = {"start": 0, "duration": 1, "channel": 1, "supervisions": [{"text": "hi"}]}
    (tmp_path / "cuts.jsonl").write_text(json.dumps({**cut, "recording": LHOTSE_RECORDING}))
    features, text = MFCCDataset(tmp_path / "cuts.jsonl", labels="text")[0]
    assert text == "hi"
    assert_features_of(features, path, channel=1)


def test_an_offset_far_down_a_manifest_is_seen(tmp_path):
    write_noise(tmp_path / "a.flac", 16000)
    rows = [{"audio_filepath": "a.flac", "duration": 0.96}] * 300 + [
        {"audio_filepath": "a.flac", "offset": 0.5}
    ]
    (tmp_path / "m.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert MFCCDataset(tmp_path / "m.jsonl").lengths.tolist() == [99] * 300 + [49]


@pytest.mark.parametrize(
    ("text", "labels", "expected"),
    [
        ("a.wav\na.wav\n", None, None),
        ("a.wav,yes\na.wav,no\n", "2", ["yes", "no"]),
        ("file,speaker\na.wav,007\na.wav,12\n", "speaker", ["007", "12"]),
        ("file;score\na.wav;1,5\na.wav;-2\n", "Score", [1.5, -2]),
    ],
)
def test_a_plain_table_of_annotations_is_enough(tmp_path, text, labels, expected):
    write_noise(tmp_path / "a.wav", 900)
    (tmp_path / "m.csv").write_text(text)
    dataset = MFCCDataset(tmp_path / "m.csv", labels=labels)
    assert dataset.lengths.tolist() == [5, 5]
    assert labels is None or [label for _, label in dataset] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,offset,duration,label\na.wav,0.5,3,x\n", r"a\.wav \(sample 0\) lasts 1\.000 s"),
        ("path,offset,label\na.wav,0,x\na.wav,soon,x\n", "line 3.*'soon'"),
        ("path,label\na.wav,x\n,x\n", "line 3.*no plain audio file"),
        ("path,label\na.wav,x\na.wav,\n", "line 3.*'label' is empty"),
        ("path,label\nb.wav,x\n", r"b\.wav cannot be opened"),
        ("frames,label\n5,x\n", "no column names audio files"),
        ("path,kind\na.wav,x\n", "no column named 'label'"),
    ],
)
def test_bad_manifests_are_explained(tmp_path, text, message):
    write_noise(tmp_path / "a.wav", 16000)
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        MFCCDataset(tmp_path / "m.csv", labels="label")


@pytest.mark.slow
def test_the_cache_is_shared_by_workers_and_follows_file_and_options(tmp_path, monkeypatch):
    path, folder = write_noise(tmp_path / "a.wav", 2000), tmp_path / "cache"
    dataset = MFCCDataset([path] * 16, cache=folder)
    assert len(list(DataLoader(dataset, num_workers=2))) == 16
    assert len([*folder.glob("*/*")]) == 1
    with monkeypatch.context() as patch:
        patch.setattr("seqbatch._audio.dataset.read_clip", None)
        assert_features_of(dataset[0], path)
    for options in ({"winfunc": np.hamming}, {"winfunc": np.hanning}, {"preemph": 0}):
        expected = MFCCDataset([path], **options)[0]
        np.testing.assert_array_equal(MFCCDataset([path], cache=folder, **options)[0], expected)
    write_noise(path, 2001)
    assert_features_of(MFCCDataset([path], cache=folder)[0], path)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_damaged_cache_entry_is_rebuilt_and_logged(tmp_path, caplog):
    path = write_noise(tmp_path / "a.wav", 2000)
    dataset = MFCCDataset([path], cache=tmp_path / "cache")
    dataset[0]
    [entry] = tmp_path.glob("cache/*/*")
    intact = entry.read_bytes()
    entry.write_bytes(intact[:-1] + b"\x01")
    with caplog.at_level("INFO", "seqbatch"):
        assert_features_of(dataset[0], path)
    assert "a.wav are damaged" in caplog.text
    assert entry.read_bytes() == intact


def test_a_format_1_cache_entry_is_still_found_and_read(tmp_path):
    settings = MFCCDataset([write_noise(tmp_path / "a.wav", 9)])._extractor.describe()
    clip = clips.Clip("/data/a.wav", Header(900, 16000, 1), 0, 900, None)
    name = cache.entry_name(clip, 1844, 10**18, settings)
    features = cache.decode((FROZEN / "features" / name).read_bytes())
    assert (features.dtype, features.tolist()) == (np.float32, [[0, 1, 2], [3, 4, 5]])


def test_the_cache_follows_a_file_that_changes_but_keeps_its_size(tmp_path):
    path, folder = write_noise(tmp_path / "a.wav", 2000), tmp_path / "cache"
    MFCCDataset([path], cache=folder)[0]
    before = path.stat()
    soundfile.write(path, soundfile.read(path)[0][::-1], 16000)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 10**9))
    assert path.stat().st_size == before.st_size
    assert_features_of(MFCCDataset([path], cache=folder)[0], path)
