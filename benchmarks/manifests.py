"""Reading each format's manifest, against only parsing its lines with json or csv."""

import csv
import json
import tempfile
from collections import deque
from pathlib import Path

from benchmarks.harness import publish, race
from seqbatch._audio.manifests.open import open_manifest

TEXT = "the quick brown fox jumps over the lazy dog"
RECORDING = (
    '{{"id": "r{0}", "sources": [{{"type": "file", "channels": [0], "source": "wavs/{0}.wav"}}], '
    '"sampling_rate": 16000, "num_samples": {2}, "duration": {1}}}'
)
# The file's name, its delimiter or None for JSON, its first line, and a row.
FORMATS = {
    "nemo": ("m.json", None, "", '{{"audio_filepath": "{0}.wav", "duration": {1}, "text": "{3}"}}'),
    "lhotse": (
        *("cuts.jsonl", None, ""),
        '{{"id": "c{0}", "start": 0, "duration": {1}, "channel": 0, "supervisions": [{{"text": '
        f'"{{3}}"}}}}], "recording": {RECORDING}, "type": "MonoCut"}}}}',
    ),
    "kaldi": ("wav.scp", " ", "", "utt{0} /data/wavs/{0}.wav"),
    "fairseq": ("train.tsv", "\t", "/data/wavs\n", "{0}.wav\t{2}"),
    "speechbrain": ("train.csv", ",", "ID,duration,wav,wrd\n", "u{0},{1},$root/{0}.wav,{3}"),
    "espnet": ("speech_shape", " ", "", "utt{0} {2},80"),
    "commonvoice": ("train.tsv", "\t", "client_id\tpath\tsentence\tage\n", "c{2}\t{0}.mp3\t{3}\t"),
    "ljspeech": ("metadata.csv", "|", "", "LJ001-{0:04}|{3}|{3}"),
    "table": ("m.csv", ",", "path,start,end,text\n", '{0}.wav,0.5,{1},"{3}, too"'),
}


def parse(path, delimiter):
    with path.open(newline="") as file:
        deque(csv.reader(file, delimiter=delimiter) if delimiter else map(json.loads, file), 0)


def read(path):
    """Each sample's path and times, or its length where there is no audio."""
    manifest = open_manifest(path)
    return manifest.audio() if manifest.audio else manifest.table.lengths(None)


def measure(folder, name, delimiter, first, row):
    path, times = folder / name, []
    for count in (10**5, 10**6):
        rows = (row.format(at, 1 + at % 997 / 100, 16000 + at % 997, TEXT) for at in range(count))
        path.write_text(first + "\n".join(rows) + "\n")
        times += race(lambda: parse(path, delimiter), lambda: read(path), rounds=1)
    _, tenth, theirs, ours = times
    return [f"{theirs:.1f} s", f"{ours:.1f} s", f"{ours / theirs:.1f}×", f"{ours / tenth:.0f}×"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table = [[name, *measure(Path(scratch), *layout)] for name, layout in FORMATS.items()]
    publish("manifests", ["format", "json or csv", "seqbatch", "ratio", "over a tenth"], table)
