"""What SOURCE names: audio, bare lengths, or a dataset in the user's code."""

from argparse import Namespace
from pathlib import Path

from seqbatch._audio.files import list_files, manifest_at, refuse_unused
from seqbatch._audio.manifests.npy import is_npy, read_npy
from seqbatch._audio.manifests.open import open_manifest
from seqbatch._audio.manifests.record import AudioList
from seqbatch._audio.manifests.table.table import Column
from seqbatch._base.messages import printable
from seqbatch._cli.users_code import is_name, load_dataset
from seqbatch._samples.scan.scan import scan_lengths

MFCC_FRAMES = "MFCC frames"


class Source:
    """A manifest, a folder of audio, a .npy file, or else a `dataset` with its `key` and `axis`."""

    def __init__(self, text: str, args: Namespace) -> None:
        self._args = args
        self._path = Path(text)
        exists = bool(text) and self._path.exists()
        if not exists and not is_name(text):
            raise FileNotFoundError(
                f"{printable(text) or 'SOURCE'} does not exist. Give a folder of audio, a "
                "manifest, a file of lengths, or module:name for a dataset."
            )
        self.dataset = None if exists else load_dataset(text)
        self.key = tuple(args.column.split(",")) if args.column and not exists else None
        self.axis = 0 if exists else args.axis
        file = manifest_at(self._path, args.format) if exists else None
        self._is_folder = exists and file is None
        self._manifest = None
        columns = args.columns and dict(args.columns)
        of_manifest = {"format": args.format, "root": args.root, "columns": columns}
        if file is None or is_npy(file):
            refuse_unused({f"--{name}": value for name, value in of_manifest.items()}, text)
        else:
            self._manifest = open_manifest(file, args.column, **of_manifest)

    def audio(self) -> AudioList | None:
        if self._manifest is not None:
            return self._manifest.audio_list()
        return list_files(self._path) if self._is_folder else None

    def stated_lengths(self) -> Column | None:
        """The lengths, unless they have to come from audio headers."""
        column = self._args.column
        if self.dataset is not None:
            workers = self._args.workers
            found = scan_lengths(self.dataset, key=self.key, axis=self.axis, num_workers=workers)
            return Column(found, column or "")
        if self._is_folder:
            if column is not None:
                raise ValueError("--column is for tables and datasets. A folder of audio has none.")
            return None
        if self._manifest is None:
            return read_npy(self._path, column)
        if column is None and self._manifest.audio and not self._manifest.has_lengths:
            return None
        return self._manifest.table.lengths(column)
