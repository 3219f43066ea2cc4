"""NeMo: JSON Lines. `duration` cuts the audio, even without an `offset`, unless it is 0."""

from collections.abc import Iterator
from functools import partial

from seqbatch._audio.manifests.columns import named_times, selected_channels, times, without
from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import ROOT_ADVICE, WORKING_FOLDER, audio_cells, resolve
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.json_rows import Chunk, as_cells
from seqbatch._audio.manifests.table.table import Table
from seqbatch._base.messages import counted, printable, warn

EXPECTS = "a JSON object with 'audio_filepath' on each line"
_PATHS = ("audio_filepath", "audio_filename")


def recognises(file: ManifestFile) -> bool:
    if file.json is None or not any(name in file.table.names for name in _PATHS):
        return False
    table = file.table
    found = (at for role in ("start", "end", "duration") for at in named_times(table, role))
    return file.is_declared or {table.names[at] for at in found} <= {"offset", "duration"}


def read(file: ManifestFile) -> Manifest:
    table = _without_skipped(file) if b'"_skipme"' in file.data else file.table
    duration = table.place("duration")
    table.default_lengths = ["duration"]
    has_lengths = duration is not None and 0 not in table.cells(duration)[0]
    return Manifest(table, partial(_audio, file, table), has_lengths)


def _without_skipped(file: ManifestFile) -> Table:
    """NeMo leaves out a row whose `_skipme` is true, or gives a reason."""
    skipped: list[int] = []

    def kept_rows() -> Iterator[Chunk]:
        assert file.json is not None
        for lines, rows in file.json.chunks():
            numbered = list(zip(lines, rows, strict=True))
            skipped.extend(line for line, row in numbered if row.get("_skipme"))
            if kept := [(line, row) for line, row in numbered if not row.get("_skipme")]:
                yield [line for line, _ in kept], [row for _, row in kept]

    table = Table(as_cells(kept_rows(), file.path, file.wanted), file.wanted)
    if not table.names:
        raise table.file_error("every row is marked with _skipme, so it has no samples.")
    if skipped:
        warn(
            f"Leaving out {counted(len(skipped), 'row')} of {printable(file.path)} for _skipme, as "
            f"NeMo does. The first is on line {skipped[0]}."
        )
    return table


def _audio(file: ManifestFile, table: Table) -> AudioList:
    cells = audio_cells(table, next(table.find(name) for name in _PATHS if name in table.names))
    return AudioList(
        resolve(file, cells, [file.path.parent, WORKING_FOLDER]),
        starts=times(table, table.place("offset")),
        durations=without(times(table, table.place("duration")), 0),
        durations_cut=True,
        channels=selected_channels(table),
        advice=ROOT_ADVICE,
    )
