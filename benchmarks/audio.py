"""mfcc and MFCCDataset against soundfile with python_speech_features."""

import tracemalloc
from functools import partial

import numpy as np
import python_speech_features
import soundfile

from benchmarks.corpora import DATA
from benchmarks.harness import publish, race
from seqbatch.audio import AudioDataset, MFCCDataset, mfcc


def theirs(signal, rate):
    return python_speech_features.mfcc(signal, rate, nfft=512 if rate < 20_000 else 1024)


def log_mel(paths):
    """Features alone, without reading."""
    signals = [soundfile.read(path) for path in paths]
    ours, rate = AudioDataset(paths, features="logmel")._extractor, signals[0][1]
    peer = partial(python_speech_features.logfbank, samplerate=rate, nfft=ours.framing.nfft)
    error = max(np.abs(ours(signal) - peer(signal)).max() for signal, _ in signals)
    slow, fast = race(*(lambda f=f: [f(signal) for signal, _ in signals] for f in (peer, ours)))
    return [f"{error:.0e}", f"{slow / fast:.1f}×"]


def measure(paths):
    dataset, signals = MFCCDataset(paths), [soundfile.read(path) for path in paths]
    error = max(np.abs(mfcc(*signal) - theirs(*signal)).max() for signal in signals)
    slow, fast, slow_reading, fast_reading, headers = race(
        lambda: [theirs(*signal) for signal in signals],
        lambda: [mfcc(*signal) for signal in signals],
        lambda: [theirs(*soundfile.read(path)) for path in paths],
        lambda: [dataset[index] for index in range(len(dataset))],
        lambda: MFCCDataset(paths).lengths,
    )
    ratios = (slow / fast, slow_reading / fast_reading, fast_reading / headers)
    return [f"{error:.0e}", *(f"{ratio:.1f}×" for ratio in ratios)]


def growth():
    """The peak memory includes the features, and leaves out the signal."""
    for minutes in (1, 10):
        signal = np.random.default_rng(0).normal(size=minutes * 60 * 16000).astype(np.float32)
        [seconds] = race(partial(mfcc, signal))
        tracemalloc.start()
        mfcc(signal)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        yield [minutes, f"{seconds * 1e3:.1f} ms", f"{peak / 2**20:.1f} MiB"]


def main():
    cases = {
        "FSDD, WAV": "fsdd/*.wav",
        "LJ Speech, WAV": "ljspeech/*.wav",
        "LJ Speech, FLAC": "ljspeech/*.flac",
        "LJ Speech, MP3": "ljspeech/*.mp3",
    }
    rows = [[name, *measure(sorted(DATA.glob(pattern)))] for name, pattern in cases.items()]
    header = ["files", "largest difference", "`mfcc`", "`MFCCDataset`", "`.lengths` over features"]
    publish("audio", header, rows)
    rows = [[name, *log_mel(sorted(DATA.glob(pattern)))] for name, pattern in cases.items()]
    publish("logmel", ["files", "largest difference", "speed-up"], rows)
    publish("audio-growth", ["minutes", "time", "peak memory"], growth())


if __name__ == "__main__":
    main()
