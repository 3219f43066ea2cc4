"""Which target goes with each item: its twin in a folder, or the file in a manifest's column."""

import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from seqbatch._audio.clips import Clip, scan_clips
from seqbatch._audio.files import find_audio
from seqbatch._audio.manifests.paths import target_paths
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.names import is_audio_file
from seqbatch._base.atomic import Location, user_path
from seqbatch._base.messages import counted, first_few, printable


def read_targets(targets: Any) -> list[Location]:
    if targets is None:
        return []
    listed = list(targets) if isinstance(targets, list | tuple) else [targets]
    if not listed or not all(isinstance(one, str | os.PathLike) for one in listed):
        raise FileNotFoundError(
            "targets must be a folder or a manifest's column, or a list of them, but "
            f"{printable(targets):.200} is not one."
        )
    return listed


def target_clips(
    source: AudioList, manifest: Manifest | None, target: Location, channel: int | None
) -> list[Clip]:
    """The same segments and channels. A target that has only one channel gives that."""
    name = target if isinstance(target, str) else None
    if os.path.isdir(user_path(target)):
        if manifest is not None and name is not None:
            _refuse_two_meanings(source, manifest, name)
        paths = _twins(source, user_path(target))
    elif manifest is not None and name is not None:
        paths = target_paths(manifest.file, manifest.table, name)
    else:
        raise FileNotFoundError(
            f"targets must be a folder or a manifest's column, but {printable(target):.200} is "
            "not one."
        )
    return scan_clips(replace(source, paths=paths, mono_serves_all=True), channel).clips()


def _refuse_two_meanings(source: AudioList, manifest: Manifest, name: str) -> None:
    """Where a folder's name is also that of a column of audio, both must give the same files."""
    table = manifest.table
    columns = (at for at, own in enumerate(table.names) if own.casefold() == name.casefold())
    if not any(is_audio_file(str(cell)) for at in columns for cell in table.head[at]):
        return
    with suppress(ValueError, OSError):
        in_folder = _twins(source, user_path(name))
        if all(map(os.path.samefile, in_folder, target_paths(manifest.file, table, name))):
            return
    raise table.file_error(
        f"targets={name!r} is a folder here, and also a column that names other files. For the "
        f"folder pass {'./' + name!r}, and for the column {'{' + name + '}'!r}."
    )


def _twins(source: AudioList, targets: Path) -> list[str]:
    """Each source file's twin in that folder, by relative path without the suffix."""
    twins = defaultdict(list)
    for path in find_audio(targets):
        twins[_stem(path, targets)].append(path)
    common = os.path.commonpath([os.path.dirname(os.path.abspath(path)) for path in source.paths])
    # A list or manifest has no folder of its own: try the paths' common one, and those above it.
    roots = [source.folder] if source.folder else [common, *map(str, Path(common).parents)]
    matches = ([twins.get(_stem(path, root), []) for path in source.paths] for root in roots)
    found, *others = sorted(matches, key=lambda match: match.count([]))
    if others and all(others[0]):
        raise ValueError(
            f"The target of {printable(source.paths[0])} could be {printable(found[0][0])} or "
            f"{printable(others[0][0][0])}. Pass a folder of targets that holds only one of them."
        )
    missing = [path for path, twin in zip(source.paths, found, strict=True) if not twin]
    if missing:
        raise ValueError(
            f"{printable(targets)} has no target for {counted(len(missing), 'file')}: "
            f"{first_few(missing, 20)}. Each needs a file with the same name and subfolder. Only "
            "its extension may differ."
        )
    doubled = [" and ".join(twin) for twin in found if len(twin) > 1]
    if doubled:
        raise ValueError(
            f"Targets differ only in their extension: {first_few(doubled)}. Keep one of each."
        )
    return [twin[0] for twin in found]


def _stem(path: str, root: Any) -> str:
    return os.path.splitext(os.path.relpath(path, root))[0]
