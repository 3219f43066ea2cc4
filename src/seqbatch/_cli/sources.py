"""What SOURCE names: audio, bare lengths, or a dataset in the user's code."""

from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from seqbatch._audio.clips import common_rate, sample_counts, scan_clips
from seqbatch._audio.files import list_files, manifest_at, refuse_unused
from seqbatch._audio.manifests.npy import is_npy, read_npy
from seqbatch._audio.manifests.open import open_manifest
from seqbatch._audio.manifests.record import AudioList, Manifest
from seqbatch._audio.manifests.table.table import Column
from seqbatch._audio.options import FeatureOptions, framing
from seqbatch._base.arguments import Array, optional_int
from seqbatch._base.messages import printable
from seqbatch._cli.users_code import explaining, import_name, is_name
from seqbatch._samples.scan.scan import scan_lengths

MFCC_FRAMES = "MFCC frames"


@dataclass(frozen=True)
class Source:
    """One of `dataset`, `folder` and `manifest` is set, or for a .npy file none of them."""

    path: Path
    dataset: Any = None
    folder: bool = False
    manifest: Manifest | None = None

    def audio(self) -> AudioList | None:
        if self.manifest is not None:
            return self.manifest.audio_list()
        return list_files(self.path) if self.folder else None

    def stated_lengths(self, args: Namespace) -> Column | None:
        """The lengths, unless they have to come from audio headers."""
        if self.dataset is not None:
            key = args.column and tuple(args.column.split(","))
            found = scan_lengths(
                self.dataset, key=key, axis=args.axis or 0, num_workers=args.workers
            )
            return Column(found, args.column or "")
        if self.folder:
            if args.column is not None:
                raise ValueError("--column is for tables and datasets. A folder of audio has none.")
            return None
        if self.manifest is None:
            return read_npy(self.path, args.column)
        if args.column is None and self.manifest.audio and not self.manifest.has_lengths:
            return None
        return self.manifest.table.lengths(args.column)


def open_source(text: str, args: Namespace) -> Source:
    path = Path(text)
    columns = args.columns and dict(args.columns)
    of_manifest = {"format": args.format, "root": args.root, "columns": columns}
    file = manifest_at(path, args.format) if text and path.exists() else None
    if file is not None and not is_npy(file):
        column = getattr(args, "column", None)
        return Source(file, manifest=open_manifest(file, column, **of_manifest))
    source = _other_source(text, is_file=file is not None)
    refuse_unused({f"--{name}": value for name, value in of_manifest.items()}, text)
    return source


def _other_source(text: str, is_file: bool) -> Source:
    path = Path(text)
    if not text or not path.exists():
        if is_name(text):
            return Source(path, dataset=_import_dataset(text))
        raise FileNotFoundError(
            f"{printable(text) or 'SOURCE'} does not exist. Give a folder of audio, a manifest, a "
            "file of lengths, or module:name for a dataset."
        )
    return Source(path, folder=not is_file)


def _import_dataset(text: str) -> Any:
    with explaining(text, "a dataset, or a function without arguments that returns one"):
        found = import_name(text)
        is_factory = isinstance(found, type) or not hasattr(found, "__getitem__")
        dataset = found() if is_factory and callable(found) else found
    if dataset is None:
        raise ValueError(f"{printable(text)} gives None instead of a dataset.")
    return dataset


def audio_frames(audio_list: AudioList, samplerate: int | None) -> Array:
    """MFCC frames at the default options, from headers and without torch."""
    rate = optional_int("--samplerate", samplerate)
    scan = scan_clips(audio_list)
    clips = scan.clips()
    scan.warn_of_contradictions()
    rate = rate or common_rate(clips)
    frames: Array = framing(FeatureOptions(), rate).count(sample_counts(clips, rate))
    return frames
