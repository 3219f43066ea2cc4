"""Any table, whose columns' roles come from the user's `columns`, or else from their names."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.columns import (
    TIME_UNITS,
    TIME_WORDS,
    channel_column,
    named_times,
    only_column,
    path_columns,
    require_starts,
    selected_channels,
    times,
)
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import ROOT_ADVICE, audio_cells, fill, is_template, join_all
from seqbatch._audio.manifests.record import AudioList, Manifest, Times
from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.table import Table

_ROLES = ("path", "start", "end", "duration", "channel")
_ADVICE = (
    f"{ROOT_ADVICE} If the files are in subfolders, build each path from the table's columns with "
    "a template, as in columns={'path': 'fold{fold}/{name}'}."
)


def check_roles(path: Path, columns: Any) -> dict[str, str | None]:
    are_named = isinstance(columns, Mapping) and all(
        role in _ROLES and isinstance(name, str | int | None) for role, name in columns.items()
    )
    if not are_named or columns.get("path", "") is None:
        raise ValueError(
            f"columns must map the roles {', '.join(_ROLES)} to the columns of {str(path)!r}, like "
            f"{{'start': 'from', 'end': None}}, but is {columns!r:.200}. The path cannot be None."
        )
    return {role: None if name is None else str(name) for role, name in columns.items()}


def read_any_table(file: ManifestFile) -> Manifest:
    table = file.table
    given = {
        role: None if name is None else table.find(name, f"columns[{role!r}]")
        for role, name in file.columns.items()
        if not (role == "path" and is_template(name, table))
    }
    if "path" not in file.columns and not path_columns(table):
        return Manifest(file, table, None)
    # Its numbers may be only labels or times.
    return Manifest(file, table, partial(_audio, file, given), bool(table.usual_length_columns()))


def _audio(file: ManifestFile, given: dict[str, int | None]) -> AudioList:
    table = file.table
    path = given.get("path")
    if "path" not in file.columns:
        path = only_column(table, path_columns(table, file.targets), "path")
    start, end, duration = _time_columns(table, given)
    channel = given.get("channel")
    table.cells(*(at for at in (path, start, end, duration, channel) if at is not None))
    cells = fill(file.columns["path"], table) if path is None else audio_cells(table, path)
    starts = times(table, start)
    ends = times(table, end)
    require_starts(table, starts, ends)
    cuts = start is not None and end is None
    return AudioList(
        join_all(cells, [file.top]),
        starts,
        ends,
        times(table, duration) if cuts or "duration" in given else _stated(table, duration),
        durations_cut=cuts,
        channels=selected_channels(table) if channel is None else channel_column(table, channel),
        advice=_ADVICE,
    )


def _time_columns(table: Table, given: dict[str, int | None]) -> list[int | None]:
    found = {role: named_times(table, role) for role in TIME_WORDS}
    words = {at: names.words(table.names[at]) for at in found["start"]}
    if any("onset" in some for some in words.values()) and not found["end"]:
        found["end"] = [at for at, some in words.items() if "offset" in some]  # as in sound events
        found["start"] = [at for at in words if at not in found["end"]]
    found = {role: [at for at in some if at not in given.values()] for role, some in found.items()}
    start = given["start"] if "start" in given else only_column(table, found["start"], "start")
    end = given["end"] if "end" in given else only_column(table, found["end"], "end")
    if start is None and end is not None and not given.keys() & {"start", "end"}:
        raise table.file_error(
            f"column {table.names[end]!r} says where segments end, but no column says where they "
            "start. Name it with columns={'start': ...}. If all start at 0, pass columns={'start': "
            "None}, or for whole files columns={'end': None}."
        )
    if "duration" in given:
        return [start, end, given["duration"]]
    # Such as num_samples. A count of words is no span of time.
    spans = found["duration"] or [at for at, name in enumerate(table.names) if _is_span(name)][:1]
    if start is not None and end is None:
        return [start, end, only_column(table, spans, "duration")]
    timed = (at for at in spans if names.unit_of(table.names[at]) in TIME_UNITS)
    return [start, end, next(timed, None)]


def _is_span(name: str) -> bool:
    return names.is_length(name) and (names.unit_of(name) != "counts" or "frame" in name.lower())


def _stated(table: Table, column: int | None) -> Times | None:
    """Durations that are only checked, so cells that are no numbers do no harm."""
    try:
        return times(table, column)
    except ValueError:
        return None
