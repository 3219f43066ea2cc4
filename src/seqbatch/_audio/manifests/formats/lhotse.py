"""Lhotse: recordings, or cuts that hold theirs. Paths start from the working folder."""

from functools import partial
from typing import Any

from seqbatch._audio.manifests.columns import selected_channels, times
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import WORKING_FOLDER, audio_cells, resolve
from seqbatch._audio.manifests.record import AudioList, Manifest, NoPlainAudioError
from seqbatch._audio.manifests.table.json_rows import as_table
from seqbatch._audio.manifests.table.table import Table

_CUTS = ("MonoCut", "MultiCut", "MixedCut", "PaddingCut", "Cut")
_OF_SUPERVISION = {"text", "speaker", "language", "gender"}
_OBSTACLE = "what cannot be followed"


def read_lhotse(file: ManifestFile) -> Manifest | None:
    if file.json is None or file.json.keyed():
        return None
    _, first = next(file.json.rows(), (0, {}))
    recording = first.get("recording", first)
    has_sources = isinstance(recording, dict) and isinstance(recording.get("sources"), list)
    if not ((has_sources and "duration" in first) or first.get("type") in _CUTS):
        return None
    rows = ((line, _flatten(row)) for line, row in file.json.rows())
    table = as_table(rows, file.path, file.wanted)
    table.default_lengths = ["duration"]
    return Manifest(file, table, partial(_audio, file, table))


def _flatten(row: dict[str, Any]) -> dict[str, Any]:
    """With its file, its channels in that file, and the labels of its only supervision."""
    try:
        if len(supervisions := row.get("supervisions") or []) == 1:
            for name in supervisions[0].keys() & _OF_SUPERVISION:
                row.setdefault(name, supervisions[0][name])
        if row.get("tracks"):
            row["duration"] = max(map(_end, row["tracks"]))
        row[_OBSTACLE] = _find_file(row)
    except (AttributeError, KeyError, TypeError, RecursionError):
        row[_OBSTACLE] = "is not laid out as Lhotse writes it"
    return row


def _end(track: dict[str, Any]) -> Any:
    cut = track["cut"]
    duration = max(map(_end, cut["tracks"])) if "tracks" in cut else cut["duration"]
    return round(track.get("offset", 0) + duration, 8)


def _find_file(row: dict[str, Any]) -> str | None:
    """Returns what is in the way, if anything is."""
    recording = row.get("recording", row)
    channel = row.get("channel")
    if row.get("type") in ("MixedCut", "PaddingCut"):
        return f"is a {row['type']}, made by mixing or padding"
    if "sources" not in recording:
        return "has no recording, only features"
    if transforms := recording.get("transforms"):
        return f"has the transform {transforms[0]['name']!r:.40}, as after resampling"
    for source in recording["sources"]:
        held = source.get("channels") or ()
        if isinstance(channel, list):
            if not set(channel) <= set(held):
                continue
            row["channel_selector"] = sorted(held.index(number) for number in channel)
        elif channel is not None:
            if channel not in held:
                continue
            row["channel_selector"] = held.index(channel)
        elif len(recording["sources"]) > 1:
            break
        if source["type"] != "file":
            return f"has a source of type {source['type']!r:.40}, which is never run or fetched"
        row["audio_filepath"] = source["source"]
        return None
    return "has its channels in several files, or in none"


def _audio(file: ManifestFile, table: Table) -> AudioList:
    for row, obstacle in enumerate(table.cells(table.find(_OBSTACLE))[0]):
        if obstacle:
            reason = (
                f"this entry {obstacle}. Only plain audio files can be read: write them with "
                "Lhotse's save_audios, or use the original cuts and pass samplerate=."
            )
            raise NoPlainAudioError(str(table.file_error(reason, row)))
    cells = audio_cells(table, table.find("audio_filepath"))
    return AudioList(
        resolve(file, cells, WORKING_FOLDER, file.path.parent),
        starts=times(table, table.place("start")),
        durations=times(table, table.place("duration")),
        durations_cut="start" in table.names,
        channels=selected_channels(table),
        reflects=True,
    )
