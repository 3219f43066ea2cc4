"""SpeechBrain: one JSON object keyed by id, or a CSV. `start` and `stop` count samples."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

from seqbatch._audio.manifests.columns import (
    SIDES,
    channel_column,
    only_column,
    path_columns,
    times,
    without,
)
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import ROOT_ADVICE, WORKING_FOLDER, audio_cells, resolve
from seqbatch._audio.manifests.record import AudioList, Manifest, Times
from seqbatch._audio.manifests.table.json_rows import CHUNK, Chunk, as_cells
from seqbatch._audio.manifests.table.table import Table

EXPECTS = "one JSON object of objects, or a CSV with the columns ID, duration and wav"
_DURATIONS = ["duration", "length"]
_PLACEHOLDER = re.compile(r"^(\{\w+\}|\$[\w.]+)[/\\]*")  # as in {data_root} or $data_root


def recognises(file: ManifestFile) -> bool:
    if file.json is not None:
        return file.json.keyed is not None
    table = file.table
    found = [name.casefold() for name in table.names]
    if file.is_declared:
        return "id" in found
    return {"id", "duration", "wav"} <= set(found) and _is_in_samples(table, found)


def _is_in_samples(table: Table, found: list[str]) -> bool:
    """Other tables have these names too, with other times, or with theirs in seconds."""
    if not {"start", "stop"} <= set(found):
        return not {"start", "stop", "end", "offset"} & set(found)
    spans = (table.head[found.index(name)] for name in ("start", "stop", "duration"))
    for start, stop, duration in zip(*spans, strict=False):
        if not re.fullmatch(r"-?\d+(\.0)? -?\d+(\.0)?", f"{start} {stop}"):
            return False
        seconds = float(re.sub(r"\D.*", "", str(duration)) or 0)
        if not 0 < float(stop) - float(start) < seconds + 2:
            return True
    return False


def read(file: ManifestFile) -> Manifest:
    keyed = file.json and file.json.keyed
    table = Table(as_cells(_chunks(keyed), file.path, file.wanted)) if keyed else file.table
    table.default_lengths = [name for name in _DURATIONS if name in table.names][:1]
    audio = partial(_audio, file, table) if path_columns(table) else None
    return Manifest(table, audio, bool(table.usual_length_columns()))


def _chunks(keyed: dict[str, dict[str, Any]]) -> Iterator[Chunk]:
    rows = (_flatten(*item) for item in keyed.items())
    first = 1
    while some := list(islice(rows, CHUNK)):
        yield range(first, first + len(some)), some
        first += len(some)


def _flatten(name: str, row: dict[str, Any]) -> dict[str, Any]:
    row["id"] = name
    if type(wav := row.get("wav")) is dict:
        row.update(wav, wav=wav.get("file"))
        row.pop("file", None)
    return row


def without_placeholders(cells: list[str]) -> list[str]:
    if first := _PLACEHOLDER.match(cells[0]):
        cells = [cell.removeprefix(first[0]) for cell in cells]
    if {cell[:1] for cell in cells} & {"{", "$"}:
        cells = [_PLACEHOLDER.sub("", cell) for cell in cells]
    return cells


def _sides(table: Table) -> list[tuple[int, ...] | None] | None:
    """The Switchboard recipe names each segment's side of the call, as A or B."""
    column = table.place("channel")
    if column is None or not any(str(cell).upper() in SIDES for cell in table.head[column]):
        return None
    return channel_column(table, column)


def _audio(file: ManifestFile, table: Table) -> AudioList:
    path = table.place("wav")
    path = only_column(table, path_columns(table, file.targets), "path") if path is None else path
    start = table.place("start")
    stop = table.place("stop")
    assert path is not None
    table.cells(*(at for at in (path, start, stop) if at is not None))
    cells = without_placeholders(audio_cells(table, path))
    starts, stops = (
        None if at is None else Times(table.numbers(at, none=("", None, "-1", -1)), "samples")
        for at in (start, stop)
    )
    duration = table.place(table.default_lengths[0]) if table.default_lengths else None
    sides = _sides(table)
    return AudioList(
        resolve(file, cells, [file.path.parent, WORKING_FOLDER]),
        starts,
        without(stops, starts.values if starts else 0),
        times(table, duration, "seconds"),
        channels=sides,
        mono_serves_all=sides is not None,
        advice=ROOT_ADVICE,
    )
