"""`seqbatch plan`."""

from argparse import Namespace

import numpy as np

from seqbatch._audio.manifests.table.table import Column
from seqbatch._base.arguments import Array
from seqbatch._base.messages import printable, progress
from seqbatch._cli.output import show, table_options
from seqbatch._cli.sources import MFCC_FRAMES, audio_frames, open_source
from seqbatch._diagnose.bench.bucket_sizes import BucketSizes, check_oversize
from seqbatch._diagnose.bench.table import PlanRow, PlanTable, describe
from seqbatch._plan.lengths import as_lengths

_BINS = 12
_BAR = 40


def run(args: Namespace) -> int:
    options = table_options(args)
    source = open_source(args.source, args)
    column = source.stated_lengths(args)
    if column is None:
        audio_list = source.audio()
        assert audio_list is not None
        column = Column(audio_frames(audio_list, args.samplerate), MFCC_FRAMES)
    lengths = as_lengths(column.lengths)
    check_oversize(lengths, options)  # names an oversize sample by its place in the source
    if lengths.shape[1] == 1:
        lengths.sort(axis=0)  # the figures stay the same, and memory is then read in order
    bucket_plans = BucketSizes(lengths, options, args.bucket_sizes)
    figures = [
        (found.bucket_size, len(found.plans[0]), found.padding, found.repeat_rate)
        for found in progress("Planning", len(bucket_plans), iterable=bucket_plans, unit=" sizes")
    ]
    shuffled = figures[-1][2]
    rows = [
        PlanRow(
            size,
            count,
            padding,
            repeats,
            (1 - padding) / (1 - shuffled),
            size == bucket_plans.default,
        )
        for size, count, padding, repeats in figures
    ]
    name = f"{column.name} (summed)" if lengths.shape[1] > 1 else column.name
    above = "" if args.json else histogram(lengths.sum(axis=1), name) + "\n"
    show(PlanTable(rows=rows, source=args.source, **describe(lengths, options)), args, above)
    return 0


def histogram(lengths: Array, name: str) -> str:
    """Equal bins up to the 99th percentile, and one for the tail beyond it."""
    low, middle, top, high = np.quantile(lengths, [0, 0.5, 0.99, 1], method="nearest").tolist()
    is_whole = lengths.dtype.kind != "f"
    if is_whole:
        step = -(-(top + 1 - low) // _BINS)
        starts = np.arange(low, min(top + step, high) + 1, step)
        ends = [*(starts[1:] - 1), high]
        form = ",.0f"
    else:
        starts = np.unique(np.linspace(low, top, _BINS + 1))
        ends = [*starts[1:], high]
        form = ",.2f" if top >= 1 else ".3g"
    counts = np.bincount(np.searchsorted(starts, lengths, "right") - 1, minlength=len(starts))
    spans = [f"{start:{form}} - {end:{form}}" for start, end in zip(starts, ends, strict=True)]
    width = max(map(len, spans))
    title = f"Lengths ({printable(name.strip())})" if name.strip(" 0123456789") else "Lengths"
    lines = [f"{title}: from {low:{form}} to {high:{form}}, median {middle:{form}}", ""]
    for span, number in zip(spans, counts.tolist(), strict=True):
        bar = "#" * int(-(-number * _BAR // counts.max()))
        lines.append(f"  {span:>{width}}  {bar:<{_BAR}}  {number:,}")
    return "\n".join([*lines, ""])
