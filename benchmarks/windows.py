"""Going through all windows of an hour of audio, against reading its recordings whole."""

import tempfile
import tracemalloc
from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import soundfile

from benchmarks.harness import publish, race
from seqbatch import Windows
from seqbatch._audio import clips
from seqbatch.audio import AudioDataset

RATE = 16000
RECORDINGS = 4
SECONDS = 3600 // RECORDINGS
WINDOW_SECONDS = 10
# The files' suffix, the dataset's options, and its steps in a second.
CASES = {
    "WAV, waveform": ("wav", {}, RATE),
    "WAV, MFCCs": ("wav", {"features": "mfcc"}, 100),
    "WAV, MFCCs at 8 kHz": ("wav", {"features": "mfcc", "samplerate": 8000}, 100),
    "FLAC, MFCCs": ("flac", {"features": "mfcc"}, 100),
}


def write_recordings(folder):
    noise = np.random.default_rng(0).integers(-3000, 3000, SECONDS * RATE, np.int16)
    for suffix in ("wav", "flac"):
        (folder / suffix).mkdir()
        for number in range(RECORDINGS):
            soundfile.write(folder / suffix / f"{number}.{suffix}", noise, RATE)


def read_all(dataset, order):
    deque((dataset[index] for index in order), 0)


def peak_megabytes(dataset, order):
    tracemalloc.start()
    read_all(dataset, order)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{peak / 1e6:.0f} MB"


def measure(folder, suffix, options, steps):
    dataset = AudioDataset(folder / suffix, **options)
    windows = Windows(dataset, WINDOW_SECONDS * steps)
    whole = dataset, range(RECORDINGS)
    shuffled = windows, np.random.default_rng(0).permutation(len(windows))
    times = race(lambda: read_all(*whole), lambda: read_all(*shuffled), rounds=2)
    with mock.patch.object(clips, "read_samples", wraps=clips.read_samples) as reads:
        read_all(*shuffled)
    share = sum(call.args[3] for call in reads.call_args_list) / (3600 * RATE)
    peaks = peak_megabytes(*whole), peak_megabytes(*shuffled)
    return [*(f"{seconds:.2f} s" for seconds in times), f"{share:.3f}×", *peaks]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write_recordings(Path(scratch))
        table = [[name, *measure(Path(scratch), *case)] for name, case in CASES.items()]
    header = ["audio", "whole", "windows", "samples read", "memory, whole", "memory, windows"]
    publish("windows", header, table)
