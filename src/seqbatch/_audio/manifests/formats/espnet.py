"""ESPnet: shape files, as in `utt1 1000,80`, whose first number is the length; else Kaldi's."""

import re

from seqbatch._audio.manifests.file import ManifestFile
from seqbatch._audio.manifests.formats import kaldi
from seqbatch._audio.manifests.record import Manifest
from seqbatch._audio.manifests.table.layout import SPACE, TableLayout

EXPECTS = f"lines like 'utt1 1000,80', or {kaldi.EXPECTS}"
_SHAPE = re.compile(r"\S+\s+(\d+)((?:,\d+)*)")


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


def recognises(file: ManifestFile) -> bool:
    return _is_shapes(file) or (file.is_declared and kaldi.recognises(file))


def read(file: ManifestFile) -> Manifest:
    if not _is_shapes(file):
        return kaldi.read(file, takes_first_channel=False)  # ESPnet reads all channels
    sizes = file.head[0].split()[1].partition(",")[2]
    file.data = (file.data + b"\n").replace(f",{sizes}\n".encode(), b"\n")  # as in most rows
    if b"," in file.data:
        file.data = re.sub(rb"(,\d+)+[ \t]*\n", b"\n", file.data)
    return Manifest(
        file.laid_out(TableLayout(SPACE, ["id", "frames" if sizes else "length"], 0)), None
    )
