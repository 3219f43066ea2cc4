"""What Hugging Face's `datasets` keeps to itself."""

from typing import Any

import numpy as np

from seqbatch._base.arguments import Array


def stored_rows(dataset: Any) -> Array | None:
    """For each sample, its row in `dataset.data`, which `shuffle` and `select` leave as it was.

    None if this version does not tell.
    """
    if not hasattr(dataset, "_indices"):
        return None
    chosen = dataset._indices
    return np.arange(len(dataset)) if chosen is None else chosen.column(0).to_numpy()
