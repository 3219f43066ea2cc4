"""Data for `seqbatch bench` where the user gives none, or only lengths."""

from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from seqbatch._audio.manifests.table.names import unit_of
from seqbatch._audio.manifests.table.table import Column
from seqbatch._base.arguments import Array

RECORDINGS = 1000
MAX_STEPS = 1_000_000
_RATE = 8000
_FEATURES = 13
_STEPS_PER_UNIT = {"seconds": 100, "milliseconds": 0.1, "samples": 1 / 160}  # 10 ms, at 16 kHz


def synthesise_speech(folder: Path) -> None:
    """Voiced sounds with a wandering pitch and a rhythm of syllables, 0.3 to 8 seconds long."""
    rng = np.random.default_rng(0)
    for number, seconds in enumerate(rng.lognormal(0.3, 0.6, RECORDINGS).clip(0.3, 8)):
        time = np.arange(int(seconds * _RATE)) / _RATE
        pitch = rng.uniform(90, 240) * (1 + 0.1 * np.sin(rng.uniform(2, 8) * time))
        voice = np.cumsum(pitch / _RATE) % 1 - 0.5
        syllables = np.sin(np.pi * rng.uniform(3, 5) * time) ** 2
        signal = 0.6 * syllables * voice + rng.normal(0, 0.01, len(time))
        soundfile.write(folder / f"{number:04}.wav", signal, _RATE)


class RandomFeatures:
    """Noise of the given lengths: one array for each sample, or a tuple for pairs."""

    def __init__(self, column: Column) -> None:
        unit = unit_of(column.name) or ("seconds" if column.lengths.dtype.kind == "f" else "")
        self.scale = _STEPS_PER_UNIT.get(unit, 1)
        self._steps = np.ceil(np.round(column.lengths * self.scale, 6)).astype(np.int64)
        longest = int(self._steps.max())
        if longest > MAX_STEPS:
            raise ValueError(
                f"The longest sample would have {longest:,} steps, and bench stops at "
                f"{MAX_STEPS:,}. Give lengths in frames or tokens, or name the unit in the header."
            )
        self._noise: Array = np.random.default_rng(0).standard_normal(
            (longest, _FEATURES), np.float32
        )

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Any:
        steps = self._steps[index]
        return tuple(self._noise[:count] for count in steps) if steps.ndim else self._noise[:steps]
