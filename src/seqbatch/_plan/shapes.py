"""Choose a few shapes, (count, width), that hold every sample with the least padding."""

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.arithmetic import PORTABLE, Arithmetic
from seqbatch._plan.cost import Cost, sample_caps
from seqbatch._plan.lengths import MAX_SAMPLES

Shapes = list[tuple[int, int]]

_CANDIDATES = 100  # widths of each of three kinds, and four more for each shape


def choose_shapes(
    lengths: Array, cost: Cost, eligible: Array | None, arithmetic: Arithmetic
) -> Shapes:
    """Narrowest first. Without `drop_last`, one of `options.shapes` is kept for the short step."""
    options = cost.options
    assert options.shapes is not None
    _check_lengths(lengths)
    column = lengths[:, 0] if eligible is None else lengths[eligible, 0]
    if not len(column):
        return []
    distinct, counts = _tally(column)
    most = options.shapes - (0 if options.drop_last else 1)
    widths = best_widths(distinct, counts, most, arithmetic)
    if options.max_tokens is None:
        return [(options.batch_size or 1, width) for width in widths]
    if cost.table is lengths:
        costs = np.array(widths)[:, None]
    else:  # each width is some sample's length
        costs = cost.table[[int((lengths[:, 0] == width).argmax()) for width in widths]]
    if costs[-1, 0] > np.float64(options.max_tokens[0]):
        raise ValueError(
            'shapes cannot be used with oversize="alone", as other samples would be padded past '
            'max_tokens too. Use oversize="skip", or raise max_tokens.'
        )
    caps = sample_caps(costs, options, options.batch_size or MAX_SAMPLES)
    return list(zip(caps.tolist(), widths, strict=True))


def _check_lengths(lengths: Array) -> None:
    if lengths.shape[1] > 1:
        raise ValueError(
            f"shapes needs one length for each sample, but lengths has shape {lengths.shape}. All "
            "fields are padded to one width, so pass the longer: numpy.max(lengths, axis=1)."
        )
    if lengths.dtype.kind == "f" and (are_fractional := lengths[:, 0] % 1 != 0).any():
        index = int(are_fractional.argmax())
        raise ValueError(
            f"shapes needs whole lengths, but sample {index} has length {lengths[index, 0]}. Pass "
            "each sample's number of steps, such as its frames in place of its seconds."
        )


def _tally(column: Array) -> tuple[Array, Array]:
    """The distinct lengths, and how many samples have each."""
    if column.dtype != np.uint16:
        distinct, counts = np.unique(column, return_counts=True)
        return distinct.astype(np.int64), counts
    counts = np.bincount(column)
    return np.flatnonzero(counts), counts[counts > 0]


def best_widths(
    distinct: Array, counts: Array, most: int, arithmetic: Arithmetic = PORTABLE
) -> list[int]:
    """Up to `most` of the rising `distinct` lengths, by dynamic programming on the padded size.

    >>> best_widths(np.array([1, 2, 3, 9]), np.array([5, 5, 1, 1]), 2)
    [2, 9]
    """
    totals = counts.cumsum()
    kept = _candidates(distinct, totals, _CANDIDATES + 4 * most, arithmetic)
    widths = distinct[kept].astype(np.float64)
    totals = totals[kept]
    least = totals * widths  # of the samples up to each width, if that is the widest so far
    narrower = []
    for _ in range(min(most, len(kept)) - 1):
        choices = _best_narrower(least, totals, widths)
        least = least[choices] + (totals - totals[choices]) * widths
        least[0] = np.inf  # nothing is narrower
        narrower.append(choices)
    chosen = [len(kept) - 1]
    for choices in reversed(narrower):
        chosen.append(int(choices[chosen[-1]]))
    return [int(distinct[kept[place]]) for place in reversed(chosen)]


def _best_narrower(least: Array, totals: Array, widths: Array) -> Array:
    """For each width but the first, the place of the width before it that pads least.

    That place never falls as the width rises. So every other width is solved first, and each of the
    rest is searched only between its neighbours' answers.
    """
    count = len(widths)
    best = np.zeros(count + 1, np.int64)
    best[count] = count
    for power in reversed(range((count - 1).bit_length())):
        stride = 1 << power
        places = np.arange(stride, count, 2 * stride)
        lows = best[places - stride]
        spans = np.minimum(best[np.minimum(places + stride, count)] + 1, places) - lows
        starts = spans.cumsum() - spans
        before = np.arange(spans.sum()) + (lows - starts).repeat(spans)
        own = places.repeat(spans)
        sizes = least[before] + (totals[own] - totals[before]) * widths[own]
        minima = np.flatnonzero(sizes == np.minimum.reduceat(sizes, starts).repeat(spans))
        best[places] = before[minima[np.searchsorted(minima, starts)]]
    return best[:count]


def _candidates(distinct: Array, totals: Array, count: int, arithmetic: Arithmetic) -> Array:
    """Places among the lengths: all but 0, or if those are many, some spread in three ways."""
    first = int(distinct[0] == 0 and len(distinct) > 1)
    if len(distinct) <= 3 * count:
        return np.arange(first, len(distinct))
    ends = float(distinct[first]), float(distinct[-1])
    spread = np.concatenate([np.linspace(*ends, count), arithmetic.geomspace(*ends, count)])
    by_length = np.searchsorted(distinct, spread, "right") - 1
    by_rank = np.searchsorted(totals, np.linspace(0, totals[-1], count))
    return np.unique(np.concatenate([by_length, by_rank]).clip(first))
