"""fairseq: wav2vec's folder and then `path<tab>samples`, or speech-to-text's table."""

import os
import re
from functools import partial
from pathlib import Path

import numpy as np

from seqbatch._audio.manifests.columns import times
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import WORKING_FOLDER, audio_cells, resolve
from seqbatch._audio.manifests.record import AudioList, Manifest, NoPlainAudioError, Times
from seqbatch._audio.manifests.table.layout import TableLayout
from seqbatch._audio.manifests.table.names import is_audio_file
from seqbatch._audio.manifests.table.table import Table
from seqbatch._base.atomic import user_path

_ROW = re.compile(r"([^\t]+)\t\d+")
_SLICE = re.compile(r"(.*?)(?::(\d+):(\d+))?", re.DOTALL)


def read_fairseq(file: ManifestFile) -> Manifest | None:
    if file.head and file.head[0].split("\t")[:3] == ["id", "audio", "n_frames"]:
        table = file.with_quoting("none")
        table.default_lengths = ["n_frames"]
        return Manifest(file, table, partial(_slices, file, table))
    if not (folders := _folders(file)):
        return None
    skip = 1 + file.data[: file.data.index(file.head[0].encode())].count(b"\n")
    table = file.laid_out(TableLayout("\t", ["path", "samples"], skip, quoting="none"))
    for name in filter(str.isidentifier, file.wanted):  # such as wrd, for train.wrd
        if labels := file.beside(f"{file.path.stem}.{name}"):
            table.add_column(name, labels.data.decode().removesuffix("\n").split("\n"))
    table.default_lengths = ["samples"]
    return Manifest(file, table, partial(_whole_files, file, table, folders))


def _folders(file: ManifestFile) -> list[Path]:
    """Where line 1 may point. A title above a table points nowhere."""
    if len(file.head) < 2 or "\t" in file.head[0]:
        return []
    if not ((row := _ROW.fullmatch(file.head[1])) and is_audio_file(row[1])):
        return []
    first = file.head[0]
    folders = [user_path(first), file.path.parent / user_path(first)]
    looks_so = re.match(r"[/~]|\.+/|[A-Za-z]:[/\\]|\S+/\S*$", first)
    return folders if file.is_declared or looks_so or any(map(os.path.isdir, folders)) else []


def _whole_files(file: ManifestFile, table: Table, folders: list[Path]) -> AudioList:
    cells = audio_cells(table, 0)
    # The corpus may have moved. The counts of samples then show whether these are its files.
    if not any(map(os.path.isdir, folders)) and os.path.isfile(file.path.parent / cells[0]):
        folders = [file.path.parent]
    return AudioList(resolve(file, cells, *folders), durations=times(table, 1))


def _slices(file: ManifestFile, table: Table) -> AudioList:
    """`path:start:count` is a part of a recording, in samples."""
    cells = audio_cells(table, 1)
    starts = counts = None
    if ":" in "".join(cells):
        parts = [found.groups("nan") for found in map(_SLICE.fullmatch, cells) if found]
        cells, *spans = map(list, zip(*parts, strict=True))
        starts, counts = (Times(np.array(some, float), "samples") for some in spans)
    if not is_audio_file(cells[0]):
        reason = "this is a file of features or an archive. List plain audio files instead."
        raise NoPlainAudioError(str(table.file_error(reason, 0)))
    paths = resolve(file, cells, file.path.parent, WORKING_FOLDER)
    return AudioList(paths, starts, durations=counts, durations_cut=True)
