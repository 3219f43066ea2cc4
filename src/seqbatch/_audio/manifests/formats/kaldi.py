"""Kaldi: files of an id and a value on each line, which belong together in one folder."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import ROOT_ADVICE, WORKING_FOLDER, resolve
from seqbatch._audio.manifests.record import AudioList, Manifest, NoPlainAudioError, Times
from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.cells import Cells
from seqbatch._audio.manifests.table.layout import SPACE, TableLayout
from seqbatch._audio.manifests.table.table import Table

EXPECTS = "wav.scp, segments, utt2dur or utt2num_frames, with an id first on each line"
_LENGTHS = {"utt2dur": "duration", "reco2dur": "duration", "utt2num_frames": "num_frames"}
_OVERRUN = 0.5  # seconds: the default --max-overshoot of extract-segments
_TO_THE_END = re.compile(r"-1(\.0*)?([eE]\+?0+)?")
_LABELS = {"speaker": "utt2spk"}
_SEGMENT = re.compile(r"\S+\s+\S+\s+[\d.eE+-]+\s+[\d.eE+-]+(\s+\d+)?")
_NO_FILE = re.compile(r"(\||:\d+(\[.*\])?)$", re.MULTILINE)  # a command, or a place in an archive


def _kind(file: ManifestFile) -> str | None:
    first = file.head[0] if file.head and file.json is None else ""
    cells = first.split()
    lengths = next((column for name, column in _LENGTHS.items() if name in file.name), None)
    if len(cells) == 2 and lengths:
        return None if names.is_length(cells[1]) else lengths
    if _SEGMENT.fullmatch(first) and (file.is_declared or file.name == "segments"):
        return "segments"
    if len(cells) == 2 and file.is_declared and re.fullmatch(r"[\d.]+", cells[1]):
        return "length"
    is_list = file.name.endswith(".scp") and "wav" in file.name and "/" not in first[:1]
    has_audio = names.is_audio_file(first) or _NO_FILE.search(first)
    return "wav.scp" if len(cells) > 1 and (is_list or (file.is_declared and has_audio)) else None


def recognises(file: ManifestFile) -> bool:
    return _kind(file) is not None


def read(file: ManifestFile, takes_first_channel: bool = True) -> Manifest:
    manifest = _read(file)
    if (audio := manifest.audio) is None:
        return manifest
    options: Any = {"takes_first_channel": takes_first_channel, "overrun": _OVERRUN}
    return replace(manifest, audio=lambda: replace(audio(), advice=ROOT_ADVICE, **options))


def _read(file: ManifestFile) -> Manifest:
    kind = _kind(file)
    if kind == "segments":
        return _segments(file, file, file.beside("wav.scp"))
    if kind != "wav.scp":
        return Manifest(file.laid_out(TableLayout(SPACE, ["utterance", str(kind)], 0)), None)
    if file.name == "wav.scp" and (segments := file.beside("segments")):
        return _segments(file, segments, file)
    table = _with_labels(file, _pairs(file, "path"))
    return Manifest(table, lambda: AudioList(_paths(file, table)), False)


def _pairs(file: ManifestFile, name: str) -> Table:
    """The value is the rest of the line, spaces and all."""
    text = file.data.decode().rstrip()
    cells = text.split()
    if len(cells) == 2 * text.count("\n") + 2 and _are_pairs(text, cells):
        columns = {"id": cells[::2], name: cells[1::2]}
        return Table(Cells(columns, range(1, len(cells) // 2 + 1), file.path))
    rows = {at: line.split(None, 1) for at, line in enumerate(text.split("\n"), 1) if line.strip()}
    ids = [row[0] for row in rows.values()]
    values = ["".join(row[1:]).strip() for row in rows.values()]
    return Table(Cells({"id": ids, name: values}, [*rows], file.path))


def _are_pairs(text: str, cells: list[str]) -> bool:
    return text == "\n".join(map(" ".join, zip(cells[::2], cells[1::2], strict=True)))


def _look_up(table: Table, column: int, other: Table) -> list[str]:
    """The value in another file of each id in a column."""
    [ids] = table.cells(column)
    keys, values = other.cells(0, 1)
    known = dict(zip(keys, values, strict=True))
    if len(known) < len(keys):
        for row, key in enumerate(keys):
            if known[key] != values[row]:
                reason = f"{key!r:.80} has another value on a later line. Keep one."
                raise other.file_error(reason, row)
    try:
        return [*map(known.__getitem__, ids)]
    except KeyError as error:
        reason = f"{other.path.name} has no line for {error.args[0]!r:.80}. Add one."
        raise table.file_error(reason, ids.index(error.args[0])) from None


def _with_labels(file: ManifestFile, table: Table) -> Table:
    """A label's name is that of a file beside this one, such as text or utt2spk."""
    for name in file.wanted:
        other = file.beside(_LABELS.get(name, name)) if name.isidentifier() else None
        if other and name not in table.names:
            table = table.with_column(name, _look_up(table, 0, _pairs(other, name)))
    return table


def _paths(file: ManifestFile, table: Table) -> list[str]:
    [cells] = table.cells(1)
    text = "\n".join(cells)
    if not all(cells) or (("|" in text or ":" in text) and _NO_FILE.search(text)):
        row = next(row for row, cell in enumerate(cells) if not cell or _NO_FILE.search(cell))
        reason = (
            f"{cells[row]!r:.80} is a piped command or an archive, and no plain file. Commands are "
            "never run: write the audio to files, or for lengths alone give utt2dur."
        )
        raise NoPlainAudioError(str(table.file_error(reason, row)))
    return resolve(file, cells, [WORKING_FOLDER, file.path.parent])


def _segments(file: ManifestFile, segments: ManifestFile, scp: ManifestFile | None) -> Manifest:
    width = len(segments.head[0].split()) if segments.head else 4
    columns = ["id", "recording", "start", "end", "channel"][: max(width, 4)]
    table = segments.laid_out(TableLayout(SPACE, columns, 0))
    table.cells(*range(len(columns)))
    starts = table.numbers(2)
    ends = table.numbers(3, none={*filter(_TO_THE_END.fullmatch, set(table.cells(3)[0]))})
    if (backward := ends <= starts).any():
        raise table.file_error(
            "this segment ends before it starts. Correct it.", int(backward.argmax())
        )
    table = _with_labels(file, table.with_column("duration", np.round(ends - starts, 8).tolist()))
    table.default_lengths = ["duration"]
    if scp is None:
        return Manifest(table, None)
    audio = partial(_segments_audio, file, table, scp, Times(starts), Times(ends))
    return Manifest(table, audio, has_lengths=not np.isnan(ends).any())


def _segments_audio(
    file: ManifestFile, table: Table, scp: ManifestFile, starts: Times, ends: Times
) -> AudioList:
    recordings = _pairs(scp, "path")
    columns = {"id": recordings.cells(0)[0], "path": _paths(file, recordings)}
    found = Cells(columns, range(1, len(columns["id"]) + 1), scp.path)
    channels: list[tuple[int, ...] | None] | None = None
    if "channel" in table.names:
        channels = [(int(number),) for number in table.numbers(4).tolist()]
    paths = _look_up(table, 1, Table(found))
    return AudioList(paths, starts, ends, channels=channels)
