"""Join the windows' results into one for each sample, at whatever rate a model gave them."""

from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from seqbatch._base.arguments import Array, require_int, require_positive
from seqbatch._base.messages import first_few
from seqbatch._samples.scan.glimpse import size_on
from seqbatch._samples.structure import (
    FieldPath,
    Kind,
    fields_of,
    kind_in_batch,
    kind_of,
    label,
    with_fields,
)
from seqbatch._samples.values import shape_of
from seqbatch._samples.windows.cutter import along
from seqbatch._samples.windows.rates import Rate, find_rate

_kind_at = partial(kind_in_batch, whole=(list,))
_close = partial(torch.allclose, rtol=1e-4, atol=1e-6)
_SEAMS_COMPARED = 8
_POOLING = "To combine one value for each window, group the values by windows.sources."


class Grid(NamedTuple):
    """Where the windows are."""

    size: int
    hop: int  # from one window's start to the next one's
    lengths: Array  # of each window
    bounds: Array  # the windows of sample i are those from bounds[i] up to bounds[i + 1]


def join(grid: Grid, results: Any, axis: int, stride: float | None) -> list[Any]:
    axis = require_int("axis", axis, least=None)
    stride = None if stride is None else require_positive("stride", stride)
    results = results.unbind() if hasattr(results, "unbind") else list(results)
    if len(results) != len(grid.lengths):
        raise ValueError(
            f"join needs one result for each of the {len(grid.lengths):,} windows, but got "
            f"{len(results):,}. Pass them in the windows' order, as map_batches(fn, windows) does."
        )
    rows = [fields_of(result, _kind_at) for result in results]
    if any(row.keys() != rows[0].keys() for row in rows):
        raise ValueError("join got results of different structures. Give each the same fields.")
    columns = [
        _join_field(grid, [row[path] for row in rows], axis, stride, path) for path in rows[0]
    ]
    return [with_fields(results[0], fields, _kind_at) for fields in zip(*columns, strict=True)]


def _join_field(
    grid: Grid, parts: list[Any], axis: int, stride: float | None, path: FieldPath
) -> list[Any]:
    # The windows that another one of the same sample follows.
    seams = np.delete(np.arange(len(parts)), grid.bounds[1:] - 1)
    if not len(seams) or all(part is None for part in parts):
        return [parts[first] for first in grid.bounds[:-1]]
    name = f"{label(path)} of the results" if path else "the results"
    shapes = [None if isinstance(part, str) else shape_of(part) for part in parts]
    counts = np.array([size_on(shape, axis) for shape in shapes])
    full = int(counts[seams[0]])
    if not full:
        raise ValueError(
            f"join finds no steps on axis={axis} of {name}, such as {parts[seams[0]]!r:.40}. "
            + _POOLING
        )
    axis %= len(shapes[seams[0]] or ())
    some = [parts[at : at + 2] for at in seams[:: 1 + len(seams) // _SEAMS_COMPARED]]
    lengths, counts = _evidence(grid, counts)
    rate = find_rate(lengths, counts, grid.hop, stride, partial(_overlaps_agree, some, axis))
    if rate is None:
        pairs = [*zip(lengths.tolist(), counts.tolist(), strict=True)][::-1]
        raise ValueError(
            f"The lengths of {name} fit no single stride. On axis={axis}, the (window, result) "
            f"lengths are {first_few(pairs)}. If results have padding, let the model return a "
            f"Padded, as from run_layers. Otherwise check axis, or pass stride. {_POOLING}"
        )
    shift = _checked_shift(grid, rate, full, name)
    middle = (full - shift + 1) // 2  # of the overlap
    return [_stitch(parts[a:b], axis, shift, middle) for a, b in pairwise(grid.bounds.tolist())]


def _evidence(grid: Grid, counts: Array) -> tuple[Array, Array]:
    """The distinct pairs of lengths. A tiny sample's result may have been clamped to 0 or 1."""
    is_alone = np.repeat(np.diff(grid.bounds) == 1, np.diff(grid.bounds))
    is_tiny = is_alone & ((counts <= 1) | (grid.lengths == 0))
    lengths, counts = np.unique(np.stack([grid.lengths, counts])[:, ~is_tiny], axis=1)
    return lengths, counts


def _overlaps_agree(neighbours: list[Any], axis: int, shift: int) -> bool:
    """A convolution gives the same values twice, which proves a shift if they vary."""
    varies = False
    for pair in neighbours:
        if kind_of(pair[0]) is not Kind.SEQUENCE:
            return False
        earlier, later = (_as_steps(part, axis) for part in pair)
        shared = len(earlier) - shift
        # Padding may have changed all but the middle, but a single label agrees by chance.
        at = [shared // 2] if earlier.is_floating_point() else [*range(shared)]
        if not 0 < shared <= len(later) or not _close(earlier[shift:][at], later[at]):
            return False
        varies |= not _close(earlier[shift - 1 :][at], later[at])
    return varies


def _as_steps(part: Any, axis: int) -> torch.Tensor:
    steps = part if torch.is_tensor(part) else torch.from_numpy(np.array(part))
    return steps.movedim(axis, 0)


def _checked_shift(grid: Grid, rate: Rate, full: int, name: str) -> int:
    shift = rate.shift(grid.hop)
    if shift is None:
        raise ValueError(
            f"The lengths of {name} show a stride of {rate.down}, which does not divide size - "
            f"overlap = {grid.hop}, so the windows' steps do not line up. Choose size and overlap "
            f"whose difference is a multiple of {rate.down}. If that is not the model's stride, "
            "pass the right one as stride."
        )
    if shift > full:
        raise ValueError(
            f"A window gives {full} steps of {name}, but the next one starts {shift} such steps "
            "later, so some are missing. For a convolution without padding, raise overlap by at "
            f"least {-((full - shift) * rate.down // rate.up)}."
        )
    return shift


def _stitch(parts: list[Any], axis: int, shift: int, middle: int) -> Any:
    if len(parts) == 1:
        return parts[0]
    starts = [0] + [middle] * (len(parts) - 1)
    stops = [shift + middle] * (len(parts) - 1) + [None]
    steps = map(slice, starts, stops)
    return _concatenate([along(*pair, axis) for pair in zip(parts, steps, strict=True)], axis)


def _concatenate(parts: Any, axis: int) -> Any:
    if isinstance(parts[0], list) and axis:
        return [_concatenate(rows, axis - 1) for rows in zip(*parts, strict=True)]
    if isinstance(parts[0], list):
        return [*chain.from_iterable(parts)]
    return torch.cat(parts, axis) if torch.is_tensor(parts[0]) else np.concatenate(parts, axis)
