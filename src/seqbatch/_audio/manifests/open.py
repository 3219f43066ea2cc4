"""Choose a manifest's reader: the one named, the one whose marks it has, or that of any table."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.formats.any_table import check_roles, read_any_table
from seqbatch._audio.manifests.formats.corpora import read_common_voice, read_lj_speech
from seqbatch._audio.manifests.formats.fairseq import read_fairseq
from seqbatch._audio.manifests.formats.kaldi import read_espnet, read_kaldi
from seqbatch._audio.manifests.formats.lhotse import read_lhotse
from seqbatch._audio.manifests.formats.nemo import read_nemo
from seqbatch._audio.manifests.formats.speechbrain import read_speechbrain
from seqbatch._audio.manifests.paths import named_in
from seqbatch._audio.manifests.record import NO_DURATIONS, Manifest
from seqbatch._audio.manifests.text import file_error
from seqbatch._base.arguments import require_choice
from seqbatch._base.atomic import Location, user_path
from seqbatch._base.messages import printable

_KALDI = "wav.scp, segments, utt2dur or utt2num_frames, with an id first on each line"
_FAIRSEQ = "a folder on line 1 and then path<tab>samples, or the columns id, audio and n_frames"
_SPEECHBRAIN = "one JSON object of objects, or a CSV with the columns ID, duration and wav"
# Each format's reader, and what that expects. Those that need no table parsed go first.
_READERS: dict[str, tuple[Callable[[ManifestFile], Manifest | None], str]] = {
    "kaldi": (read_kaldi, _KALDI),
    "espnet": (read_espnet, f"lines like 'utt1 1000,80', or {_KALDI}"),
    "fairseq": (read_fairseq, _FAIRSEQ),
    "ljspeech": (read_lj_speech, "lines like 'LJ001-0001|text|normalized text'"),
    "lhotse": (read_lhotse, "JSON objects that are cuts or recordings"),
    "speechbrain": (read_speechbrain, _SPEECHBRAIN),
    "nemo": (read_nemo, "a JSON object with 'audio_filepath' on each line"),
    "commonvoice": (read_common_voice, "a table with the columns client_id, path and sentence"),
    "table": (read_any_table, "a table"),
}


def open_manifest(
    path: Path,
    column: str | None = None,
    *,
    format: str | None = None,
    root: Location | None = None,
    columns: Mapping[str, Any] | None = None,
    targets: Sequence[str] = (),
) -> Manifest:
    """`column` and `targets` are those that the user will ask for, to help find the header."""
    if format is not None:
        format = require_choice(f"format, for {printable(path)},", format, [*_READERS])
    roles = check_roles(path, {} if columns is None else columns)
    if columns is not None and roles != NO_DURATIONS and format not in (None, "table"):
        reason = f"format={format!r} has its own column names. Leave out columns, or format."
        raise file_error(path, reason)
    wanted = [] if column is None else [*dict.fromkeys([column, *column.split(",")])]
    wanted += [name for text in [*roles.values(), *targets] if text for name in named_in(text)]
    file = ManifestFile(path, wanted, as_root(root), roles, format is not None, targets)
    format = "table" if roles and roles != NO_DURATIONS else format
    for read, expected in [_READERS[format]] if format else _READERS.values():
        if manifest := read(file):
            return manifest
        reason = f"format={format!r} expects {expected}. Name another format, or leave it out."
    raise file_error(path, reason)


def as_root(root: Location | None) -> Path | None:
    if root is not None and not user_path(root).is_dir():
        raise FileNotFoundError(f"root must be a folder, but {printable(root)} is not one.")
    return None if root is None else user_path(root)
