"""NeMo: JSON Lines. `duration` cuts the audio, even without an `offset`, unless it is 0."""

import logging
from collections.abc import Iterator

from seqbatch._audio.manifests.columns import named_times, selected_channels, times, without
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import WORKING_FOLDER, audio_cells, resolve
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.json_rows import Row, as_table
from seqbatch._audio.manifests.table.table import Table
from seqbatch._base.messages import counted, printable

_PATHS = ("audio_filepath", "audio_filename")


def read_nemo(file: ManifestFile) -> Manifest | None:
    if file.json is None or not any(name in file.table.names for name in _PATHS):
        return None
    table = file.table
    found = (at for role in ("start", "end", "duration") for at in named_times(table, role))
    if not (file.is_declared or {table.names[at] for at in found} <= {"offset", "duration"}):
        return None
    if "_skipme" in table.names:
        table = _without_skipped(file.json.rows(), file)
    duration = table.place("duration")
    table.default_lengths = ["duration"]

    def audio() -> AudioList:
        cells = audio_cells(table, next(table.find(name) for name in _PATHS if name in table.names))
        return AudioList(
            resolve(file, cells, file.path.parent, WORKING_FOLDER),
            starts=times(table, table.place("offset")),
            durations=without(times(table, duration), 0),
            durations_cut=True,
            channels=selected_channels(table),
        )

    return Manifest(file, table, audio, duration is not None and 0 not in table.cells(duration)[0])


def _without_skipped(rows: Iterator[Row], file: ManifestFile) -> Table:
    """NeMo leaves out a row whose `_skipme` is true, or gives a reason."""
    [marks] = file.table.cells(file.table.find("_skipme"))
    if all(marks):
        raise file.table.file_error("every row is marked with _skipme, so it has no samples.")
    skipped = counted(sum(map(bool, marks)), "row")
    message = f"Leaving out {skipped} of {printable(file.path)} for _skipme, as NeMo does."
    logging.getLogger("seqbatch").info(message)
    kept = (row for row, mark in zip(rows, marks, strict=True) if not mark)
    return as_table(kept, file.path, file.wanted)
