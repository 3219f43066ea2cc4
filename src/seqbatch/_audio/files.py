"""List the audio files of a folder, a manifest or a list of paths."""

import os
from pathlib import Path
from typing import Any

from seqbatch._audio.decode import UNDECODABLE
from seqbatch._audio.manifests.open import as_root, open_manifest
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.names import is_audio_file
from seqbatch._base.atomic import user_path
from seqbatch._base.messages import printable


def list_source(
    source: Any,
    label_column: str | None,
    target_columns: list[str],
    *,
    format: Any,
    root: Any,
    columns: Any,
) -> tuple[AudioList, Manifest | None]:
    """The audio, and the manifest if it comes from one."""
    if isinstance(source, AudioList):
        return source, None
    if isinstance(source, str | os.PathLike):
        path = user_path(source)
        if not path.exists():
            raise FileNotFoundError(
                f"{printable(path)} does not exist. Pass a folder of audio, a manifest or a list "
                "of paths."
            )
        if (file := manifest_at(path, format)) is not None:
            options = {"format": format, "root": root, "columns": columns}
            manifest = open_manifest(file, label_column, targets=target_columns, **options)
            return list_manifest(manifest), manifest
        found = list_files(path)
        unused = {"format": format, "root": root, "columns": columns}
    elif hasattr(source, "__iter__"):
        start = as_root(root) or ""
        found = AudioList([os.path.join(start, os.fsdecode(entry)) for entry in source])
        unused = {"format": format, "columns": columns}
    else:
        raise TypeError(
            "source must be a folder, a manifest or a list of paths, but is a "
            f"{type(source).__name__}."
        )
    if not found.paths:
        raise ValueError("source is empty. Pass at least one audio file.")
    refuse_unused(unused, found.folder or found.paths[0])
    if label_column is not None:
        raise ValueError(
            f"labels={label_column!r} names a column, but source is not a manifest. Pass a "
            "function of the path, or a sequence."
        )
    return found, None


def manifest_at(path: Path, format: Any) -> Path | None:
    """The manifest that `path` names, or None if it names audio.

    A folder means its Kaldi or LJ Speech manifest if it holds no audio, or if `format` says so.
    """
    if not path.is_dir():
        return None if is_audio_file(path.name) else path
    file = path / ("metadata.csv" if format == "ljspeech" else "wav.scp")
    if format is None and file.is_file():
        return None if any(is_audio_file(found.name) for found in path.rglob("*")) else file
    return file if format in ("kaldi", "espnet", "ljspeech") and file.is_file() else None


def refuse_unused(arguments: dict[str, Any], source: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"{name}={value!r:.80} is for a manifest, but {printable(source)} is not one. "
                f"Pass the manifest's file as the source, or leave {name} out."
            )


def list_files(path: Path) -> AudioList:
    return (
        AudioList(find_audio(path), folder=str(path)) if path.is_dir() else AudioList([str(path)])
    )


def list_manifest(manifest: Manifest) -> AudioList:
    if (found := manifest.audio_list()) is None:
        table = manifest.table
        raise table.file_error(
            f"no column names audio files among {table.listed()}. Add a column 'path' with each "
            "file's name and suffix, or build the paths from a column, as in columns={'path': "
            "'wavs/{id}.wav'}. If it is LJ Speech's, it must have no header and only rows like "
            "'id|text|normalized text', whose audio is in the folder wavs."
        )
    return found


def find_audio(folder: Path) -> list[str]:
    """Sorted and recursive, without hidden files. A folder is entered once, even through links."""

    def fail(error: OSError) -> None:
        raise error

    found = []
    entered = set()
    for parent, folders, files in os.walk(folder, onerror=fail, followlinks=True):
        if (real := os.path.realpath(parent)) in entered:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name != "__MACOSX")
        prefix = os.path.join(parent, "")
        found += [prefix + name for name in _audio_among(files)]
    if not found:
        raise ValueError(
            f"The folder {printable(folder)} has no audio files (.wav, .flac, .mp3, .ogg, .aiff "
            "and the like). Check the path."
        )
    return sorted(found, key=lambda path: path.split(os.sep))


def _audio_among(files: list[str]) -> list[str]:
    """Audio that cannot be decoded is listed too, and so reported, unless it has been converted."""
    shown = [name for name in files if name[0] != "."]
    readable = [*filter(is_audio_file, shown)]
    others = [name for name in shown if name.lower().endswith(UNDECODABLE)]
    stems = {name.rpartition(".")[0] for name in readable}
    return readable + [name for name in others if not {name, name.rpartition(".")[0]} & stems]
