"""From a manifest's cells to the paths of its audio, also by templates like "fold{fold}/{name}"."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.record import NoPlainAudioError
from seqbatch._audio.manifests.table.layout import unquote
from seqbatch._audio.manifests.table.table import Table
from seqbatch._base.messages import first_few

WORKING_FOLDER = Path()
ROOT_ADVICE = "If the manifest's paths start from another folder, pass root= (or --root)."
_PLACEHOLDER = re.compile(r"^(\{\w+\}|\$[\w.]+)[/\\]*")  # as in {data_root} or $data_root
_PATHS_TRIED = 100  # to tell which folder they start from
_FIELD = re.compile(r"\{([^{}]*)\}")  # of a template


def audio_cells(table: Table, column: int) -> list[str]:
    [cells] = table.cells(column)
    if not all(cells) or (table.is_typed and set(map(type, cells)) != {str}):
        row = next(row for row, cell in enumerate(cells) if not (isinstance(cell, str) and cell))
        reason = "this row names no plain audio file. Add its path, or remove it."
        raise NoPlainAudioError(str(table.file_error(reason, row)))
    return cells


def without_placeholders(cells: list[str]) -> list[str]:
    if first := _PLACEHOLDER.match(cells[0]):  # as a rule all have the same, and this is quicker
        cells = [cell.removeprefix(first[0]) for cell in cells]
    return [_PLACEHOLDER.sub("", cell) if cell[:1] in "{$" else cell for cell in cells]


def resolve(file: ManifestFile, cells: list[str], *folders: Path) -> list[str]:
    """Paths start from the user's root, or else from the first of `folders` that has the files."""
    return join_all(cells, [file.root] if file.root else folders)


def join_all(cells: list[str], folders: Sequence[Path]) -> list[str]:
    """The paths, starting from the first of `folders` that has the files."""
    joined = "".join(cells)
    if '"' in joined or "~" in joined:
        cells = [os.path.expanduser(unquote(cell)) for cell in cells]
    prefix = os.path.join(_choose_folder(cells, folders), "")
    if os.name == "nt" or "\\" in joined:
        return [_join(prefix, cell) for cell in cells]
    return [cell if cell[:1] == "/" else prefix + cell for cell in cells]  # as `_join`, but quicker


def _join(folder: str | Path, cell: str) -> str:
    path = os.path.join(folder, cell)
    is_from_windows = "\\" in cell and not os.path.exists(path)
    return os.path.join(folder, cell.replace("\\", "/")) if is_from_windows else path


def _choose_folder(cells: list[str], folders: Sequence[Path]) -> Path:
    for cell in cells[:_PATHS_TRIED] if len(folders) > 1 else ():
        found = [folder for folder in folders if os.path.isfile(_join(folder, cell))]
        if found and not os.path.isabs(cell):
            for other in found[1:]:
                if not os.path.samefile(found[0], other):
                    _refuse_two_files(cells, found[0], other)
            return found[0]
    return folders[0]


def _refuse_two_files(cells: list[str], folder: Path, other: Path) -> None:
    for cell in dict.fromkeys(cells):
        paths = [_join(folder, cell), _join(other, cell)]
        if all(map(os.path.isfile, paths)) and not os.path.samefile(*paths):
            raise ValueError(
                f"The manifest's path {cell!r:.200} fits two files: {first_few(paths)}. Say which "
                f"folder its paths start from, with root={str(folder)!r} or root={str(other)!r} "
                "(or --root)."
            )


def target_paths(file: ManifestFile, table: Table, column: str) -> list[str]:
    """The files that a column, or a template, names."""
    if is_template(column, table):
        cells = fill(column, table)
    else:
        cells = audio_cells(table, table.find(column, "targets, which is not a folder either"))
    return resolve(file, without_placeholders(cells), file.path.parent, WORKING_FOLDER)


def is_template(text: str, table: Table) -> bool:
    return text not in table.names and ("{" in text or "}" in text)


def named_in(text: str) -> list[str]:
    """The columns that a template names, or else the text itself.

    >>> named_in("fold{fold}/{name}"), named_in("path")
    (['fold', 'name'], ['path'])
    """
    return _FIELD.findall(text) or [text]


def fill(template: str, table: Table) -> list[str]:
    """Each row's path."""
    names = _FIELD.findall(template)
    pattern = _FIELD.sub("%s", template.replace("%", "%%"))
    if "{" in pattern or "}" in pattern or None in map(table.place, names):
        raise table.file_error(
            f"the template {template!r:.200} cannot be filled. Its braces must each hold one "
            f"column's name and nothing else; the columns are {table.listed()}."
        )
    columns = [*map(table.find, names)]
    cells = table.cells(*columns)
    for column, own in zip(columns, cells, strict=True):
        if "" in own or None in own:
            row = next(row for row, cell in enumerate(own) if cell in ("", None))
            reason = f"column {table.names[column]!r} is empty, and the path needs it. Fill it in."
            raise table.file_error(reason, row)
    return [pattern % row for row in zip(*cells, strict=True)]
