"""SpeechBrain: one JSON object keyed by id, or a CSV. `start` and `stop` count samples."""

import re
from functools import partial
from typing import Any

from seqbatch._audio.manifests import columns
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import (
    WORKING_FOLDER,
    audio_cells,
    resolve,
    without_placeholders,
)
from seqbatch._audio.manifests.record import AudioList, Channels, Manifest, Times
from seqbatch._audio.manifests.table.json_rows import as_table
from seqbatch._audio.manifests.table.table import Table


def read_speechbrain(file: ManifestFile) -> Manifest | None:
    if file.json is None and _is_its_table(file.table, file.is_declared):
        table = file.table
    elif keyed := file.json and file.json.keyed():
        table = as_table(enumerate(map(_flatten, keyed, keyed.values()), 1), file.path, file.wanted)
    else:
        return None
    stated = [name for name in ("duration", "length") if table.place(name) is not None]
    table.default_lengths = stated[:1]
    audio = partial(_audio, file, table) if columns.path_columns(table) else None
    return Manifest(file, table, audio, bool(table.usual_length_columns()))


def _is_its_table(table: Table, is_declared: bool) -> bool:
    """Other tables have these names too, with other times, or with theirs in seconds."""
    found = [name.casefold() for name in table.names]
    if is_declared or not {"id", "duration", "wav"} <= set(found):
        return is_declared and "id" in found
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


def _flatten(name: str, row: dict[str, Any]) -> dict[str, Any]:
    row["id"] = name
    if type(wav := row.get("wav")) is dict:
        row.update(wav, wav=wav.get("file"))
        row.pop("file", None)
    return row


def _sides(table: Table) -> Channels | None:
    """The Switchboard recipe names each segment's side of the call, as A or B."""
    column = table.place("channel")
    if column is None or not any(str(cell).upper() in columns.SIDES for cell in table.head[column]):
        return None
    return columns.channel_column(table, column)


def _audio(file: ManifestFile, table: Table) -> AudioList:
    path = table.place("wav")
    if path is None:
        path = columns.only_column(table, columns.path_columns(table, file.targets), "path")
    start = table.place("start")
    stop = table.place("stop")
    assert path is not None
    table.cells(*(at for at in (path, start, stop) if at is not None))
    cells = without_placeholders(audio_cells(table, path))
    starts, stops = (
        None if at is None else Times(table.numbers(at, none=("", None, "-1", -1)), "samples")
        for at in (start, stop)
    )
    stops = columns.without(stops, starts.values if starts else 0)
    if not table.is_typed:  # in JSON, SpeechBrain takes a missing start for 0
        columns.require_starts(table, starts, stops)
    duration = table.place(table.default_lengths[0]) if table.default_lengths else None
    sides = _sides(table)
    return AudioList(
        resolve(file, cells, file.path.parent, WORKING_FOLDER),
        starts,
        stops,
        columns.times(table, duration, "seconds"),
        channels=sides,
        mono_serves_all=sides is not None,
    )
