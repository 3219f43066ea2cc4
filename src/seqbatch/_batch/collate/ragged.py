"""Pad lists of lists, such as words of characters: all the words first, then the sentences."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from seqbatch._batch.collate.errors import SampleError
from seqbatch._batch.collate.fill import BatchSpec, allocate, allocate_data
from seqbatch._batch.padded.layout import layout_of
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import send
from seqbatch._samples.values import has_parts, is_nested, shape_of


def nested_depth(values: Sequence[Any], axes: tuple[int, ...]) -> int:
    """How many axes to pad list by list: 0 unless `axes` are the first two or more of lists."""
    if len(axes) < 2 or not any(map(is_nested, values)):
        return 0
    if not all(map(has_parts, values)):
        return 0
    rank = 0
    for value in values:
        shape = shape_of(value) or ()
        rank = max(rank, len(shape))
        if all(shape):
            break
    else:
        rank = max(rank, len(axes))  # empty lists fit any rank
    first = sorted(at + rank if at < 0 else at for at in axes) == list(range(len(axes)))
    return len(axes) if first and rank >= len(axes) else 0


def pad_parts(values: Sequence[Any], pad: Callable[[list[Any]], Padded]) -> Padded:
    """All samples' parts as one batch. Errors name the sample that a part came from."""
    # A loop over a DataFrame would give its columns' names.
    parts = [*chain(*(v.to_numpy(object) if hasattr(v, "columns") else v for v in values))]
    try:
        padded = pad(parts or [[]])
    except SampleError as error:
        places: list[Sequence[str | int]] = [
            (f"part {part} of ", sample)
            for sample, value in enumerate(values)
            for part in range(len(value))
        ]
        words = ([word] if isinstance(word, str) else places[word] for word in error.words)
        raise type(error)(*chain(*words)) from None
    return padded if parts else Padded(*(tensor[:0] for tensor in padded))


def group_parts(parts: Padded, spec: BatchSpec) -> Padded:
    """`spec` has the number of parts in each sample. Its shape ends in that of a padded part."""
    counts = spec.lengths[:, 0]
    width = spec.shape[0]
    device = parts.data.device
    real = (np.arange(width)[:: -1 if spec.left else 1] < counts[:, None]).ravel()
    places = torch.from_numpy(np.flatnonzero(real))
    data = allocate_data(spec, device).fill_(spec.pad_value)
    data.flatten(0, 1).index_copy_(0, send(places, device), parts.data)
    layout = layout_of(*parts)
    mask = allocate((len(counts), width, *parts.mask.shape[1:]), torch.bool).fill_(False)
    mask.flatten(0, 1).index_copy_(0, places, layout.mask)
    inner = layout.lengths.numpy().reshape(len(places), parts.mask.ndim - 1)
    longest = np.zeros((len(counts), inner.shape[1]), np.int64)
    if len(inner):
        longest[counts > 0] = np.maximum.reduceat(inner, (counts.cumsum() - counts)[counts > 0])
    return Padded(data, torch.from_numpy(np.column_stack([counts, longest])), mask).to(device)
