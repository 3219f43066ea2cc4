"""Common Voice and LJ Speech, which each keep their audio in a folder beside the manifest."""

import os
import re

from seqbatch._audio.manifests.columns import named_times
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import audio_cells, join_all
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.layout import TableLayout
from seqbatch._audio.manifests.table.names import is_audio_file


def read_common_voice(file: ManifestFile) -> Manifest | None:
    """A table whose `path` is a file in the folder `clips`."""
    needed = ["path"] if file.is_declared else ["client_id", "path", "sentence"]
    has_segments = named_times(file.table, "start") or named_times(file.table, "end")
    if None in map(file.table.place, needed) or (has_segments and not file.is_declared):
        return None
    table = file.with_quoting("by cell")  # its releases mix escaped sentences with bare quotes

    def audio() -> AudioList:
        cells = audio_cells(table, table.find("path"))
        if "." not in cells[0]:  # the first releases leave out the suffix
            cells = [f"{cell}.mp3" for cell in cells]
        return AudioList(join_all(cells, [file.top / "clips", file.top]))

    return Manifest(file, table, audio, bool(table.usual_length_columns()))


def read_lj_speech(file: ManifestFile) -> Manifest | None:
    """`id|text|normalized text`, where the audio is `wavs/ID.wav` and quotes are text."""
    name, *texts = file.head[0].split("|") if file.head else [""]
    if len(texts) not in (1, 2) or is_audio_file(name):
        return None
    has_audio = os.path.isfile(file.top / "wavs" / f"{name}.wav")
    if not (file.is_declared or has_audio or re.fullmatch(r"LJ\d{3}-\d{4}", name)):
        return None
    names = ["id", "text", "normalized_text"][: 1 + max(line.count("|") for line in file.head)]
    table = file.laid_out(TableLayout("|", names, quoting="none"))

    def audio() -> AudioList:
        cells = [f"{cell}.wav" for cell in audio_cells(table, 0)]
        return AudioList(join_all(cells, [file.top / "wavs", file.top]))

    return Manifest(file, table, audio, has_lengths=False)
