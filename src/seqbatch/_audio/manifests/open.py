"""Choose a manifest's reader: the one named, the one whose marks it has, or that of any table."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.formats import (
    any_table,
    commonvoice,
    espnet,
    fairseq,
    kaldi,
    lhotse,
    ljspeech,
    nemo,
    speechbrain,
)
from seqbatch._audio.manifests.paths import WORKING_FOLDER, audio_cells, resolve
from seqbatch._audio.manifests.record import Manifest
from seqbatch._audio.manifests.table.table import Table
from seqbatch._audio.manifests.templates import fill, is_template, named_in
from seqbatch._audio.manifests.text import file_error
from seqbatch._base.arguments import require_choice
from seqbatch._base.atomic import Location, user_path
from seqbatch._base.messages import printable

# Those that need no table parsed go first.
READERS: dict[str, Any] = {
    "kaldi": kaldi,
    "espnet": espnet,
    "fairseq": fairseq,
    "ljspeech": ljspeech,
    "lhotse": lhotse,
    "speechbrain": speechbrain,
    "nemo": nemo,
    "commonvoice": commonvoice,
    "table": any_table,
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
        format = require_choice(f"format, for {printable(path)},", format, [*READERS])
    if columns is not None and format not in (None, "table"):
        raise file_error(
            path, f"columns is for any table, but format={format!r} has its own. Pass one."
        )
    roles = any_table.check_roles(path, {} if columns is None else columns)
    wanted = [] if column is None else [*dict.fromkeys([column, *column.split(",")])]
    wanted += [name for text in roles.values() if text is not None for name in named_in(text)]
    wanted += [name for text in targets for name in named_in(text)]
    target_columns = [text for text in targets if named_in(text) == [text]]  # and no templates
    file = ManifestFile(path, wanted, as_root(root), roles, format is not None, target_columns)
    format = "table" if roles else format
    reader = READERS[format] if format else next(r for r in READERS.values() if r.recognises(file))
    if format and not reader.recognises(file):
        raise file_error(
            path, f"format={format!r} expects {reader.EXPECTS}. Name another format, or none."
        )
    manifest: Manifest = reader.read(file)
    return replace(manifest, paths_in=partial(_paths_in, file, manifest.table))


def _paths_in(file: ManifestFile, table: Table, column: str) -> list[str]:
    if is_template(column, table):
        cells = fill(column, table)
    else:
        cells = audio_cells(table, table.find(column, "targets that are no folder"))
    folders = [file.path.parent, WORKING_FOLDER]
    return resolve(file, speechbrain.without_placeholders(cells), folders)


def as_root(root: Location | None) -> Path | None:
    if root is not None and not user_path(root).is_dir():
        raise FileNotFoundError(f"root must be a folder, but {printable(root)} is not one.")
    return None if root is None else user_path(root)
