"""Notice where float32 would lose what float64 values mean, as with Unix times."""

from typing import Any

import numpy as np
import torch

from seqbatch._base.arguments import Array

_STEPS = 16  # that are looked at, so that the cost does not grow with a sample
_OFFSET = 8  # under this, steps too small for float32 are those of a signal that has settled
_LARGE = 2**24  # from here on, float32 cannot hold every integer


def loses_steps(array: Array) -> bool:
    """Whether float32 would distort most differences between neighbours, on an outer axis.

    >>> loses_steps(1.7e9 + np.arange(5) * 0.4), loses_steps(np.arange(5) * 1e9 / 3)
    (True, False)
    """
    if not array.ndim or not array.size:
        return False
    start = array[:_STEPS]
    return _along_rows(start) or (array.ndim > 1 and _along_rows(start[..., :_STEPS].T))


def _along_rows(values: Array) -> bool:
    # A quick exit: in ordinary data, the last difference is not tiny beside its values.
    last = zip(*(row.ravel().tolist() for row in values[-2:]), strict=True)
    if len(values) < 2 or not any(abs(b) >= _OFFSET and abs(b - a) < abs(b) / 1e3 for a, b in last):
        return False
    with np.errstate(all="ignore"):
        sizes = abs(values[1:])
        steps = abs(values[1:] - values[:-1])
        errors = values.astype(np.float32) - values
        errors = abs(errors[1:] - errors[:-1])
        is_large = sizes >= _LARGE
        moves = steps > np.where(is_large, 0, sizes * 1e-13)  # more than float64's own rounding
        wrong = moves & (sizes >= _OFFSET) & (errors > steps * np.where(is_large, 1e-4, 1e-2))
    if not wrong.any():
        return False
    count = wrong.sum(axis=0)
    is_ruined = (wrong & is_large & (4 * errors > steps)).any(axis=0)
    return bool(((2 * count >= moves.sum(axis=0)) & ((count > 1) | is_ruined)).any())


def first_changed(integers: Any, dtype: torch.dtype) -> int | None:
    """Of integers that NumPy has made floats, the first that would not arrive as it was."""
    if not len(integers):
        return None
    floats = torch.from_numpy(np.array(integers, np.float64))
    if dtype.is_floating_point or dtype.is_complex:
        floats = floats.to(dtype).real.double()
    pairs = zip(integers.tolist(), floats.tolist(), strict=True)
    return next((whole for whole, held in pairs if whole != held or abs(whole) >= 2**63), None)
