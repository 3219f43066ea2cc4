"""How far the user's collator pads each sample, found by trying it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._samples.structure import tensors_in

_SPACING = math.log(1.01)  # the lengths that are tried are a hundredth apart


def padded_lengths(lengths: Array, batch_of: Callable[[Array], Any]) -> Array:
    """For one column of lengths, the width of a batch in which each sample is the longest.

    It is more than the length where the collator rounds widths up, and is in the lengths' unit.
    Any axis of the batch counts as its width if it grows with the length, and never shrinks.

    >>> import torch
    >>> def batch_of(indices):
    ...     return torch.empty(len(indices), [4, 4, 8, 8][indices[0]])
    >>> padded_lengths(np.array([1, 4, 5, 8]), batch_of).tolist()
    [4.0, 4.0, 8.0, 8.0]
    """
    distinct, firsts = np.unique(lengths.astype(float), return_index=True)
    places = np.flatnonzero(distinct)
    places = places[np.unique(np.log(distinct[places]) // _SPACING, return_index=True)[1]]
    tried = distinct[places]
    # Each sample is given twice, as some collators need a second one.
    shapes = [_axes(batch_of(np.array([index, index]))) for index in firsts[places]]
    widths = tried
    for axis in map(np.array, zip(*shapes, strict=False)):
        if 0 < axis[0] < axis[-1] and (np.diff(axis) >= 0).all():
            widths = np.maximum(widths, axis / (axis / tried).min())
    at_least = np.append(0, widths)[np.searchsorted(tried, lengths, "right")]
    return np.asarray(np.maximum(lengths, at_least))


def _axes(batch: Any) -> list[int]:
    return [size for tensor in tensors_in(batch) if not tensor.is_nested for size in tensor.shape]
