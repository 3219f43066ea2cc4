"""Lengths in a NumPy file."""

from pathlib import Path

import numpy as np

from seqbatch._audio.manifests.table.table import Column
from seqbatch._audio.manifests.text import file_error
from seqbatch._plan.lengths import as_lengths


def is_npy(path: Path) -> bool:
    if not path.is_file():
        return False  # a pipe can be read only once
    with path.open("rb") as file:
        return file.read(6) == b"\x93NUMPY"


def read_npy(path: Path, column: str | None) -> Column:
    try:
        # Mapped, so that a header that claims too much fails before anything is allocated.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        as_lengths(array)
    except Exception as error:  # NumPy parses the header with Python's own parser
        raise file_error(path, f"it must hold a plain array of lengths: {error}") from None
    if column is not None:
        count = array[0].size
        if not all(
            part.strip().isdecimal() and 1 <= int(part) <= count for part in column.split(",")
        ):
            raise file_error(
                path, f"its columns have no names. Give --column a number from 1 to {count}."
            )
        array = array.reshape(len(array), -1)[:, [int(part) - 1 for part in column.split(",")]]
    array = array[:, 0] if array.shape[1:] == (1,) else array
    return Column(np.array(array, np.float64 if array.dtype.kind == "f" else np.int64), "")
