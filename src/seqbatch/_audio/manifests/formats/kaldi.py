"""Kaldi and ESPnet: files with an id first on each line, which belong together in one folder."""

import re
from functools import partial

import numpy as np

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.paths import WORKING_FOLDER, resolve
from seqbatch._audio.manifests.record import AudioList, Manifest, NoPlainAudioError, Times
from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.layout import SPACE, TableLayout
from seqbatch._audio.manifests.table.table import Table
from seqbatch._audio.manifests.text import lines_of

_LENGTHS = {"utt2dur": "duration", "reco2dur": "duration", "utt2num_frames": "num_frames"}
_OVERRUN = 0.5  # seconds: the default --max-overshoot of extract-segments
_TO_THE_END = re.compile(r"-1(\.0*)?([eE]\+?0+)?")
_LABELS = {"speaker": "utt2spk"}
_SEGMENT = re.compile(r"\S+\s+\S+\s+[\d.eE+-]+\s+[\d.eE+-]+(\s+\d+)?")
_SHAPE = re.compile(r"\S+\s+(\d+)((?:,\d+)*)")
_NO_FILE = re.compile(r"(\||:\d+(\[.*\])?)$", re.MULTILINE)  # a command, or a place in an archive


def read_kaldi(file: ManifestFile, takes_first_channel: bool = True) -> Manifest | None:
    kind = _kind(file)
    if kind not in ("segments", "wav.scp"):
        layout = TableLayout(SPACE, ["utterance", str(kind)])
        return Manifest(file, file.laid_out(layout), None) if kind else None
    audio_list = partial(AudioList, takes_first_channel=takes_first_channel, overrun=_OVERRUN)
    if kind == "segments":
        return _segments(file, file.beside("wav.scp"), file, audio_list)
    if file.name == "wav.scp" and (segments := file.beside("segments")):
        return _segments(file, file, segments, audio_list)
    table = _pairs(file, "path")
    _add_labels(file, table)
    return Manifest(file, table, lambda: audio_list(_paths(file, table)), has_lengths=False)


def read_espnet(file: ManifestFile) -> Manifest | None:
    """Shape files, as in `utt1 1000,80`, whose first number is the length; or else Kaldi's."""
    if not _is_shapes(file):
        return read_kaldi(file, takes_first_channel=False) if file.is_declared else None
    sizes = file.head[0].split()[1].partition(",")[2]
    file.data = (file.data + b"\n").replace(f",{sizes}\n".encode(), b"\n")  # as in most rows
    file.data = re.sub(rb",\d+(,\d+)*[ \t]*\n", b"\n", file.data)
    layout = TableLayout(SPACE, ["id", "frames" if sizes else "length"])
    return Manifest(file, file.laid_out(layout), None)


def _is_shapes(file: ManifestFile) -> bool:
    rows = [_SHAPE.fullmatch(line) for line in file.head]
    shapes = [(int(row[1][:18]), row[2]) for row in rows if row]
    if not shapes or len(shapes) < len(rows):
        return False
    if file.is_declared or "shape" in file.name:
        return True
    # One number of features in every row is no decimal part.
    features = {rest for _, rest in shapes}
    is_constant = len(features) == 1 and re.fullmatch(r",[1-9]\d+(,\d+)*", features.pop())
    return bool(is_constant) and max(shapes)[0] >= 100


def _kind(file: ManifestFile) -> str | None:
    """Either segments or wav.scp, or for a file of lengths the name of their column."""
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


def _pairs(file: ManifestFile, name: str) -> Table:
    """The value is the rest of the line, spaces and all."""
    lines = []
    ids = []
    values = []
    for line, text in enumerate(lines_of(file.data), 1):
        if cells := text.rstrip().split(None, 1):
            lines.append(line)
            ids.append(cells[0])
            values.append(cells[1] if len(cells) > 1 else "")
    return Table(file.path, ["id", name], lines, [ids, values])


def _look_up(table: Table, column: int, other: Table, values: list[str]) -> list[str]:
    """The value of each id in a column, where another file lists the ids of the `values`."""
    [ids] = table.cells(column)
    [keys] = other.cells(0)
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


def _add_labels(file: ManifestFile, table: Table) -> None:
    """A label's name is that of a file beside this one, such as text or utt2spk."""
    for name in file.wanted:
        other = file.beside(_LABELS.get(name, name)) if name.isidentifier() else None
        if other and name not in table.names:
            labels = _pairs(other, name)
            table.add_column(name, _look_up(table, 0, labels, labels.cells(1)[0]))


def _paths(file: ManifestFile, table: Table) -> list[str]:
    [cells] = table.cells(1)
    text = "\n".join(cells)
    if not all(cells) or (("|" in text or ":" in text) and _NO_FILE.search(text)):
        row = next(row for row, cell in enumerate(cells) if not cell or _NO_FILE.search(cell))
        reason = (
            f"{cells[row]!r:.80} is a piped command or an archive, not a plain file. Commands are "
            "never run: write the audio to files, or for lengths alone give utt2dur."
        )
        raise NoPlainAudioError(str(table.file_error(reason, row)))
    return resolve(file, cells, WORKING_FOLDER, file.path.parent)


def _segments(
    file: ManifestFile,
    scp: ManifestFile | None,
    segments: ManifestFile,
    audio_list: partial[AudioList],
) -> Manifest:
    width = len(segments.head[0].split()) if segments.head else 4
    columns = ["id", "recording", "start", "end", "channel"][: max(width, 4)]
    table = segments.laid_out(TableLayout(SPACE, columns))
    table.cells(*range(len(columns)))
    starts = table.numbers(2)
    ends = table.numbers(3, none={*filter(_TO_THE_END.fullmatch, set(table.cells(3)[0]))})
    if (backward := ends <= starts).any():
        reason = "this segment ends before it starts. Correct it."
        raise table.file_error(reason, int(backward.argmax()))
    table.add_column("duration", np.round(ends - starts, 8).tolist())
    _add_labels(file, table)
    table.default_lengths = ["duration"]
    if scp is None:
        return Manifest(file, table, None)

    def audio() -> AudioList:
        recordings = _pairs(scp, "path")
        paths = _look_up(table, 1, recordings, _paths(file, recordings))
        channels = [(int(number),) for number in table.numbers(4).tolist()] if width > 4 else None
        return audio_list(paths, Times(starts), Times(ends), channels=channels)

    return Manifest(file, table, audio, has_lengths=not np.isnan(ends).any())
