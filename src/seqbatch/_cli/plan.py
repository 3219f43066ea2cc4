"""`seqbatch plan`, and what `bench` shares with it: the caps, and showing a table."""

import os
from argparse import Namespace
from pathlib import Path
from typing import TextIO

import numpy as np

from seqbatch._audio.clips import common_rate, sample_counts, scan_clips
from seqbatch._audio.manifests.table.table import Column
from seqbatch._audio.options import FeatureOptions, framing
from seqbatch._base.arguments import Array, optional_int
from seqbatch._base.atomic import check_writable
from seqbatch._base.messages import first_few, printable, progress
from seqbatch._cli.sources import MFCC_FRAMES, Source
from seqbatch._diagnose.bench.bucket_sizes import choose_sizes, plan_row
from seqbatch._diagnose.bench.table import PlanRow, PlanTable, ResultTable, check_output, describe
from seqbatch._plan.lengths import as_lengths
from seqbatch._plan.options import PlanOptions, make_plan_options
from seqbatch._plan.planner import make_planner

_BINS = 12
_BAR = 40


def run(args: Namespace, out: TextIO) -> int:
    options = table_options(args)
    source = Source(args.source, args)
    column = source.stated_lengths() or _audio_frames(source, args.samplerate)
    lengths = as_lengths(column.lengths)
    # Sorted lengths give the same figures, and memory is then read in order. But a sample over the
    # cap must be named by its place in the source.
    if check_cap(lengths, args) and lengths.shape[1] == 1:
        lengths.sort(axis=0)
    planner = make_planner(lengths, options)
    sizes, default = choose_sizes(planner, args.bucket_sizes)
    planning = progress("Planning", len(sizes), iterable=sizes, unit=" sizes")
    planned = [plan_row(planner, size)[0] for size in planning]
    rows = []
    for row in planned:
        figures = (row.bucket_size, row.batches, row.padding, row.repeat_rate)
        bound = (1 - row.padding) / (1 - planned[-1].padding)
        rows.append(PlanRow(*figures, bound, row.bucket_size == default))
    table = PlanTable(rows=rows, source=args.source, **describe(lengths, options))
    name = f"{column.name} (summed)" if lengths.shape[1] > 1 else column.name
    above = "" if args.json else histogram(lengths.sum(axis=1), name)
    show(table, f"{above}\n{table._heading()}\n\n{table._grid()}", args, out)
    return 0


def table_options(args: Namespace) -> PlanOptions:
    """Checked before any slow work starts."""

    def is_source(output: Path) -> str | None:
        same = os.path.exists(args.source or "") and output.samefile(args.source)
        return "It is the SOURCE, which would be lost. Name another --output" if same else None

    if args.output is not None:
        check_output(args.output)
        check_writable(args.output, is_source)
    size = 32 if args.batch_size is None and args.max_tokens is None else args.batch_size
    return make_plan_options(size, max_tokens=args.max_tokens, oversize=args.oversize)


def check_cap(lengths: Array, args: Namespace) -> bool:
    """Whether every sample is within --max-tokens. The sampler's own error would name no flags."""
    over = np.flatnonzero((lengths > np.float64(args.max_tokens or np.inf)).any(axis=1))
    if len(over) and args.oversize == "error":
        others = f" ({len(over):,} samples are over: {first_few(over)})" if len(over) > 1 else ""
        raise ValueError(
            f"sample {over[0]} has length {lengths[over[0]].max()}, over --max-tokens "
            f"{args.max_tokens}{others}. Raise --max-tokens, or pass --oversize alone to give each "
            "such sample a batch of its own or --oversize skip to leave them out."
        )
    return not len(over)


def show(table: ResultTable, text: str, args: Namespace, out: TextIO) -> None:
    """Saves first, as nobody may be reading the output, and prints even if that fails."""
    try:
        if args.output is not None:
            table.save(args.output)
    finally:
        print(table._as_json() if args.json else text, file=out)
    if args.output is not None and not args.json:
        print(f"\nSaved to {printable(args.output)}", file=out, flush=True)


def _audio_frames(source: Source, samplerate: int | None) -> Column:
    """MFCC frames at the default options, from headers and without torch."""
    audio_list = source.audio()
    assert audio_list is not None
    rate = optional_int("--samplerate", samplerate)
    scan = scan_clips(audio_list)
    clips = scan.clips()
    scan.refuse_contradictions()
    rate = rate or common_rate(clips)
    return Column(framing(FeatureOptions(), rate).count(sample_counts(clips, rate)), MFCC_FRAMES)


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
