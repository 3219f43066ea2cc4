"""A segment is that slice of the whole file, in every format, and costs about its own decoding."""

import hashlib
import os

import numpy as np
import pytest
import soundfile
from torch.utils.data import DataLoader

from seqbatch._audio import decode, decoded
from seqbatch._audio.cache import entry_name
from seqbatch._audio.clips import Clip
from seqbatch._audio.decoded import DecodedRecordings
from seqbatch._audio.headers import Header
from seqbatch.audio import AudioDataset


def write(path, seconds, rate=8000, channels=1, **options):
    """A tone in noise, which swells and fades as speech does."""
    steps = np.arange(int(seconds * rate) + 123)[:, None]
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, (len(steps), channels))
    signal = (0.3 * np.sin(steps * 0.1) + noise) * np.sin(steps * 4 / rate) ** 2
    with soundfile.SoundFile(path, "w", rate, channels, **options) as file:
        for start in range(0, len(signal), 8192):  # Vorbis overflows the stack with more
            file.write(signal[start : start + 8192])
    return path


def segments(path, spans):
    rows = "".join(f"{path.name},{start},{stop}\n" for start, stop in spans)
    path.with_name("m.csv").write_text("file,start_sample,end_sample\n" + rows)
    return AudioDataset(path.with_name("m.csv"), columns={"path": "file"})


def assert_slices_are_equal(path):
    [whole] = AudioDataset([path])
    total = len(whole)
    starts = [0, 1, 500, total - 1, total - 700, total - 4000]
    starts += np.random.default_rng(0).integers(total, size=6).tolist()
    spans = [(start, min(start + 3000, total)) for start in starts]
    for item, (start, stop) in zip(segments(path, spans), spans, strict=True):
        np.testing.assert_array_equal(item, whole[start:stop], f"from {start} of {total}")


@pytest.mark.parametrize("kind", sorted(soundfile.available_formats().keys() - {"RAW"}))
def test_every_format_that_libsndfile_writes(tmp_path, kind):
    tried = 0
    for subtype in soundfile.available_subtypes(kind):
        for rate, channels in [(8000, 1), (48000 if subtype == "OPUS" else 44100, 2)]:
            path = tmp_path / f"{subtype}-{rate}.{kind.lower()}"
            try:
                write(path, 1.2, rate, channels, format=kind, subtype=subtype)
                AudioDataset([path])[0]
            except (soundfile.LibsndfileError, ValueError):
                continue  # it cannot write this encoding, or read it back whole
            assert_slices_are_equal(path)
            tried += 1
    assert tried


@pytest.mark.parametrize(
    "options",
    [{"subtype": "VORBIS", "rate": 44100}, {"subtype": "OPUS", "compression_level": 0.97}],
)
def test_an_ogg_file_that_is_long_enough_to_seek_in(tmp_path, options):
    assert_slices_are_equal(write(tmp_path / "a.ogg", 50, **options))


@pytest.fixture
def decoded_samples(monkeypatch):
    counts = []
    own = decode._NoSeekFile.read

    def read(*arguments, **options):
        block = own(*arguments, **options)
        counts.append(len(block))
        return block

    monkeypatch.setattr(decode._NoSeekFile, "read", read)
    return counts


SPANS = [(start, start + 4000) for start in np.random.default_rng(0).permutation(60) * 4000]


@pytest.mark.parametrize(("name", "subtype"), [("a.mp3", None), ("a.wav", "GSM610")])
def test_a_recording_without_exact_seeking_is_decoded_once(
    tmp_path, decoded_samples, name, subtype
):
    dataset = segments(write(tmp_path / name, 30, subtype=subtype), SPANS)
    decoded_samples.clear()
    assert sum(map(len, dataset)) == 240_000
    assert sum(decoded_samples) < 250_000


def test_decoded_recordings_keep_their_limit_and_follow_their_file(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "_decoded", decoded.DecodedRecordings())
    monkeypatch.setattr(decoded, "MAX_BYTES", 100_000)
    for name in "abc":
        dataset = segments(write(tmp_path / f"{name}.mp3", 1.5), [(100, 200)])
        dataset[0]
    assert len(decode._decoded._recordings) == 2
    write(tmp_path / "c.mp3", 1)
    with pytest.raises(ValueError, match="has changed since its header was read"):
        dataset[0]


@pytest.mark.slow
def test_forked_workers_do_not_share_a_decoder(tmp_path):
    path = write(tmp_path / "a.mp3", 30)
    [whole] = AudioDataset([path])
    dataset = segments(path, [(1, 9), *SPANS])
    dataset[0]
    items = [*DataLoader(dataset, batch_size=None, num_workers=2)][1:] + [*dataset][1:]
    for item, (start, stop) in zip(items, SPANS * 2, strict=True):
        np.testing.assert_array_equal(item, whole[start:stop])


@pytest.mark.parametrize(
    ("suffix", "held", "chosen", "is_kept"),
    [
        ("wav", 1, None, True),
        ("wav", 2, (1,), True),
        ("ogg", 1, None, False),
        ("wav", 2, None, False),
        ("wav", 3, (0, 1), False),
    ],
)
def test_an_old_cache_entry_is_kept_unless_it_may_be_wrong(suffix, held, chosen, is_kept):
    clip = Clip(f"/a.{suffix}", Header(99, 8000, held), 5, 9, chosen)
    key = (os.path.abspath(clip.path), 1, 2, 5, 9, chosen, "settings")
    digest = hashlib.sha256(ascii(key).encode()).hexdigest()
    assert (entry_name(clip, 1, 2, "settings") == f"{digest[:2]}/{digest[2:40]}.v1") == is_kept


def test_only_the_most_recently_used_recordings_stay_open(tmp_path, monkeypatch):
    monkeypatch.setattr("seqbatch._audio.decoded.MAX_RECORDINGS", 2)
    soundfile.write(tmp_path / "a.wav", np.zeros(100), 8000)
    files = [soundfile.SoundFile(tmp_path / "a.wav") for _ in range(3)]
    recordings = DecodedRecordings()
    for number in (0, 1, 0, 2):
        recordings.read(number, lambda number=number: files[number], 10, 10)
    assert [file.closed for file in files] == [False, True, False]
