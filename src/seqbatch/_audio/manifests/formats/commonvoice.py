"""Common Voice: a table whose `path` is a file in the folder `clips`."""

from functools import partial

from seqbatch._audio.manifests.columns import named_times
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import ROOT_ADVICE, audio_cells, in_subfolder
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.table import Table

EXPECTS = "a table with the columns client_id, path and sentence"


def recognises(file: ManifestFile) -> bool:
    table = file.table
    if file.is_declared:
        return table.place("path") is not None
    has_segments = named_times(table, "start") or named_times(table, "end")
    return None not in map(table.place, ("client_id", "path", "sentence")) and not has_segments


def read(file: ManifestFile) -> Manifest:
    table = file.with_quoting("by cell")  # its releases mix escaped sentences with bare quotes
    return Manifest(table, partial(_audio, file, table), bool(table.usual_length_columns()))


def _audio(file: ManifestFile, table: Table) -> AudioList:
    cells = audio_cells(table, table.find("path"))
    if "." not in cells[0]:  # the first releases leave out the suffix
        cells = [f"{cell}.mp3" for cell in cells]
    return AudioList(in_subfolder(file, "clips", cells), advice=ROOT_ADVICE)
