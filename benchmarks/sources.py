"""Lengths from Arrow and Parquet beside pyarrow's own reading, and all segments of a recording.

python -m benchmarks.sources [arrow] [segments]
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import soundfile

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import scan_lengths
from seqbatch._audio.manifests.open import open_manifest
from seqbatch.audio import AudioDataset

ROWS = 10**7
RATE = 8000
SEGMENT = 10  # seconds


def three_columns():
    rng = np.random.default_rng(0)
    lengths = rng.choice(corpora.other_shapes()["UD sentences"], ROWS)
    offsets = pyarrow.array(np.r_[0, lengths.cumsum()], pyarrow.int32())
    letters = rng.integers(97, 123, lengths.sum(), np.uint8)
    texts = pyarrow.StringArray.from_buffers(ROWS, offsets.buffers()[1], pyarrow.py_buffer(letters))
    lists = pyarrow.ListArray.from_arrays(offsets, letters.astype(np.int32))
    return {"numbers": lengths, "strings": texts, "lists": lists}


def read_by_groups(path, name):
    file = pyarrow.parquet.ParquetFile(path)
    for group in range(file.num_row_groups):
        file.read_row_group(group, columns=[name])


def as_the_command_does(path, name):
    return open_manifest(path, name).table.lengths(name)


def arrow(folder):
    table = pyarrow.table(three_columns())
    path = folder / "rows.parquet"
    pyarrow.parquet.write_table(table, path)
    dataset = datasets.Dataset(datasets.table.InMemoryTable(table), fingerprint="rows")
    rows = []
    for name in table.column_names:
        ours = [partial(scan_lengths, source, key=name) for source in (path, table, dataset)]
        command = partial(as_the_command_does, path, name)
        theirs, *times = race(partial(read_by_groups, path, name), *ours, command, rounds=3)
        rows.append([name, f"{theirs:.2f} s", *(f"{own / theirs:.1f}×" for own in times)])
    header = ["the Parquet file", "a `Table`", "a `datasets.Dataset`", "the file, for `plan`"]
    publish("arrow", ["column", "pyarrow", *header], rows)


def time_all_segments(path, minutes, **options):
    speech = np.concatenate([*AudioDataset(corpora.DATA / "ljspeech", samplerate=RATE)])
    speech = np.resize(0.9 * speech, minutes * 60 * RATE)
    with soundfile.SoundFile(path, "w", RATE, 1, **options) as file:
        for start in range(0, len(speech), RATE):
            file.write(speech[start : start + RATE])
    starts = np.random.default_rng(0).permutation(minutes * 60 // SEGMENT) * SEGMENT
    rows = "".join(f"{path.name},{start},{SEGMENT}\n" for start in starts)
    path.with_name("segments.csv").write_text("path,start,duration\n" + rows)
    began = time.perf_counter()
    samples = sum(map(len, AudioDataset(path.with_name("segments.csv"))))
    assert samples == len(speech)
    return time.perf_counter() - began


def segments(folder):
    kinds = {
        "FLAC": ("flac", {}),
        "MP3": ("mp3", {}),
        "Vorbis": ("ogg", {}),
        "Opus": ("ogg", {"subtype": "OPUS"}),
        "GSM in WAV": ("wav", {"subtype": "GSM610"}),
    }
    rows = []
    for name, (suffix, options) in kinds.items():
        quarter, hour = (
            time_all_segments(folder / f"{minutes}.{suffix}", minutes, **options)
            for minutes in (15, 60)
        )
        rows.append([name, f"{quarter:.2f} s", f"{hour:.2f} s", f"{hour / quarter:.1f}×"])
    publish("segments", ["format", "15 minutes", "an hour", "ratio"], rows)


if __name__ == "__main__":
    for part in (arrow, segments):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
