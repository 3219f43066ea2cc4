"""From a manifest's cells to the paths of its audio files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.record import NoPlainAudioError
from seqbatch._audio.manifests.table.layout import unquote
from seqbatch._audio.manifests.table.table import Table
from seqbatch._base.messages import printable, warn

WORKING_FOLDER = Path()
ROOT_ADVICE = "If the manifest's paths start from another folder, pass root= (or --root)."
_TRIED = 100  # paths, to tell which folder they start from


def audio_cells(table: Table, column: int) -> list[str]:
    [cells] = table.cells(column)
    if not all(cells) or (table.is_typed and set(map(type, cells)) != {str}):
        row = next(row for row, cell in enumerate(cells) if not (isinstance(cell, str) and cell))
        reason = "this row names no plain audio file. Add its path, or remove it."
        raise NoPlainAudioError(str(table.file_error(reason, row)))
    return cells


def resolve(file: ManifestFile, cells: list[Any], folders: Sequence[Path] = ()) -> list[str]:
    """Paths start from the user's root, or else from the first of `folders` that has the files."""
    joined = "\n" + "\n".join(cells)
    if is_altered := '"' in joined or "~" in joined:
        cells = [os.path.expanduser(unquote(cell)) for cell in cells]
    folder = choose_folder(cells, [file.root] if file.root else folders or [file.path.parent])
    prefix = os.path.join(folder, "")
    if os.name == "nt" or "\\" in joined:
        return [_join(prefix, cell) for cell in cells]
    if not is_altered and "\n/" not in joined:
        return [*map(prefix.__add__, cells)]
    return [cell if cell[:1] == "/" else prefix + cell for cell in cells]


def _join(folder: str | Path, cell: str) -> str:
    path = os.path.join(folder, cell)
    is_from_windows = "\\" in cell and not os.path.exists(path)
    return os.path.join(folder, cell.replace("\\", "/")) if is_from_windows else path


def choose_folder(cells: list[str], folders: Sequence[Path]) -> Path:
    for cell in cells[:_TRIED] if len(folders) > 1 else ():
        found = [folder for folder in folders if os.path.isfile(_join(folder, cell))]
        if found and not os.path.isabs(cell):
            one, *others = (_join(folder, cell) for folder in found)
            if others := [other for other in others if not os.path.samefile(one, other)]:
                warn(f"Reading {printable(one)}, and not {printable(others[0])}. {ROOT_ADVICE}")
            return found[0]
    return folders[0]


def in_subfolder(file: ManifestFile, name: str, cells: list[str]) -> list[str]:
    """For a corpus that keeps its audio in a folder of that name."""
    top = file.root or file.path.parent
    folder = choose_folder(cells, [top / name, top])
    return resolve(ManifestFile(file.path, root=folder), cells)
