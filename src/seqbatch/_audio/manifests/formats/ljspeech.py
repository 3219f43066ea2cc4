"""LJ Speech: `id|text|normalized text`, where the audio is `wavs/ID.wav` and quotes are text."""

import os
import re
from functools import partial

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import ROOT_ADVICE, audio_cells, in_subfolder
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.layout import TableLayout
from seqbatch._audio.manifests.table.names import is_audio_file
from seqbatch._audio.manifests.table.table import Table

EXPECTS = "lines like 'LJ001-0001|text|normalized text'"


def recognises(file: ManifestFile) -> bool:
    name, *texts = file.head[0].split("|") if file.head else [""]
    if len(texts) not in (1, 2) or is_audio_file(name):
        return False
    has_audio = os.path.isfile((file.root or file.path.parent) / "wavs" / f"{name}.wav")
    return file.is_declared or has_audio or bool(re.fullmatch(r"LJ\d{3}-\d{4}", name))


def read(file: ManifestFile) -> Manifest:
    names = ["id", "text", "normalized_text"][: 1 + max(line.count("|") for line in file.head)]
    table = file.laid_out(TableLayout("|", names, 0, quoting="none"))
    return Manifest(table, partial(_audio, file, table), has_lengths=False)


def _audio(file: ManifestFile, table: Table) -> AudioList:
    cells = [f"{cell}.wav" for cell in audio_cells(table, 0)]
    return AudioList(in_subfolder(file, "wavs", cells), advice=ROOT_ADVICE)
