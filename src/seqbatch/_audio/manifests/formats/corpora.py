"""Common Voice and LJ Speech, which each keep their audio in a folder beside the manifest."""

import os
import re
from dataclasses import replace
from itertools import dropwhile, islice

from seqbatch._audio.manifests.columns import named_times
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import audio_cells, join_all
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.layout import TableLayout, is_data, split_line, text_lines
from seqbatch._audio.manifests.table.names import is_audio_file
from seqbatch._audio.manifests.table.table import HEAD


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
    if not file.head or file.json is not None or (layout := _lj_layout(file)) is None:
        return None
    table = file.laid_out(layout)

    def audio() -> AudioList:
        cells = [f"{cell}.wav" for cell in audio_cells(table, 0)]
        return AudioList(join_all(cells, [file.top / "wavs", file.top]))

    return Manifest(file, table, audio, has_lengths=False)


def _lj_layout(file: ManifestFile) -> TableLayout | None:
    """A spreadsheet may have saved it with a title, another separator, or every cell in quotes."""
    delimiter = "|" if "|" in file.head[0] else file.layout.delimiter
    head = islice(text_lines(file.data), HEAD)
    lines = [*dropwhile(lambda item: _is_title(file, split_line(item[1], delimiter)), head)]
    if not lines or delimiter not in "|\t;,":
        return None
    number, line = lines[0]
    name, *texts = split_line(line, delimiter)
    is_own = delimiter == "|"
    if not texts or any(texts[2:]) or is_audio_file(name):
        return None
    is_other_table = not is_own and any(map(is_data, texts))
    if is_other_table or not ((is_own and file.is_declared) or _is_lj_id(file, name)):
        return None
    # Another separator may be part of a text, and a row with too many cells is then an error.
    width = (max if is_own else min)(len(split_line(text, delimiter)) for _, text in lines)
    names = ["id", "text", "normalized_text"][: max(width, 2)]
    layout = TableLayout(delimiter, names, number - 1)
    return replace(layout, quoting="none") if is_own and not line.startswith('"') else layout


def _is_title(file: ManifestFile, cells: list[str]) -> bool:
    return not any(cells[1:]) and not _is_lj_id(file, cells[0])


def _is_lj_id(file: ManifestFile, name: str) -> bool:
    has_audio = os.path.isfile(file.top / "wavs" / f"{name}.wav")
    return has_audio or bool(re.fullmatch(r"LJ\d{3}-\d{4}", name))
