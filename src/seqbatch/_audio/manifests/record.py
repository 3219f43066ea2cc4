"""What every reader makes of its file."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.table.table import Table
from seqbatch._base.arguments import Array

SLACK = 0.05  # seconds by which a stated time may be off, as rounded ones are
NO_DURATIONS = {"duration": None}  # the only `columns` that every format takes
Channels = list[tuple[int, ...] | None]  # those that each sample takes, or None for all


class NoPlainAudioError(ValueError):
    """The manifest is sound, but its audio is not simply in files. Its lengths can still serve."""


@dataclass(frozen=True)
class Times:
    values: Array  # NaN where a row has none
    unit: str = "seconds"  # or milliseconds, or samples
    step: float = 0  # the seconds to which they may have been rounded

    def in_samples(self, rates: Array) -> Array:
        """Rounded half up, as in Lhotse, after removing the binary error of 0.565 × 44,100."""
        scale = {"seconds": rates, "milliseconds": rates / 1000, "samples": 1}[self.unit]
        return np.asarray(np.floor(np.round(self.values * scale, 8) + 0.5))


@dataclass(frozen=True)
class AudioList:
    """Each sample's file, and its part of it. Without an end, that runs to the file's end."""

    paths: list[str]
    starts: Times | None = None
    ends: Times | None = None
    durations: Times | None = None
    durations_cut: bool = False  # or else they only describe the audio, and are checked
    channels: Channels | None = None
    mono_serves_all: bool = False  # a file of one channel gives that, whichever is asked for
    takes_first_channel: bool = False  # where none is named; or else they are averaged
    overrun: float = SLACK  # the seconds by which a segment may end after its file
    reflects: bool = False  # that part is then the file's end mirrored; or else it is left out
    table: Table | None = None  # whose rows these are
    folder: str | None = None  # that was searched for the files
    advice: str = ""  # for a file that is missing, if there is better than to pass root=

    def where(self, index: int) -> str:
        return self.table.where(index) if self.table else f"sample {index}"


@dataclass(frozen=True)
class Manifest:
    file: ManifestFile
    table: Table  # its columns by name, for labels and lengths
    audio: Callable[[], AudioList] | None  # None if it names no audio
    has_lengths: bool = True  # or else they come from the audio's headers

    def audio_list(self) -> AudioList | None:
        if self.audio is None:
            return None
        found = replace(self.audio(), table=self.table)
        return replace(found, durations=None) if self.file.columns == NO_DURATIONS else found
