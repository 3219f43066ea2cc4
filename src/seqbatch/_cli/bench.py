"""`seqbatch bench`."""

import contextlib
import os
import sys
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seqbatch._arguments import positive
from seqbatch._audio.dataset import MFCCDataset
from seqbatch._bench.benchmark import benchmark
from seqbatch._cli.models import DESCRIPTIONS, Training
from seqbatch._cli.output import show, table_options
from seqbatch._cli.sources import Source, open_source
from seqbatch._cli.standins import RECORDINGS, RandomFeatures, synthesise_speech
from seqbatch._collate.collator import PadCollator
from seqbatch._messages import progress, warn
from seqbatch._samples.structure import Kind, kind_of
from seqbatch._scan.measure import Measurer


def run(args: Namespace) -> int:
    options, device = table_options(args), _device(args.device)
    positive("--seconds", args.seconds)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        if args.source is None:
            print(f"No SOURCE given: using {RECORDINGS:,} synthetic, speech-like recordings.")
            synthesise_speech(Path(folder))
        source = open_source(folder if args.source is None else args.source, args.column)
        dataset, lengths = _data(source, args)
        print(f"Training {DESCRIPTIONS[args.model]} on {device} for {args.seconds:g} seconds.")
        result = benchmark(
            dataset,
            Training(args.model, device),
            lengths=lengths,
            batch_size=options.batch_size,
            max_tokens=args.max_tokens,
            bucket_sizes=args.bucket_sizes,
            collate_fn=PadCollator(axis=(args.axis if source.dataset is not None else 0) or 0),
            num_workers=args.workers,
            seconds=args.seconds,
        )
    show(replace(result, source=args.source or "synthetic speech"), args)
    return 0


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend has its own way to be missing
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"--device {name} cannot be used ({reason}). Try --device cpu.") from None
    return device


def _data(source: Source, args: Namespace) -> tuple[Any, Any]:
    """A dataset of bare sequences, and its lengths in the source's own unit."""
    column = source.stated_lengths(args)
    if source.dataset is not None and column is not None:
        key = args.column and tuple(args.column.split(","))
        return _Sequences(source.dataset, Measurer(key, 0)), column.lengths
    listing = source.audio()
    if column is not None and (listing is None or not any(map(os.path.exists, listing.paths))):
        if listing is not None:
            warn("None of this manifest's audio files exists, so only its lengths are used.")
        features = RandomFeatures(column)
        scale = "" if features.scale == 1 else f", at {features.scale:g} steps for each unit"
        print(f"Using random features of these lengths{scale}.")
        return features, column.lengths
    dataset = MFCCDataset(listing, samplerate=args.samplerate, cache=args.cache)  # type: ignore[arg-type]
    if args.cache is not None:
        for index in progress("Caching", len(dataset), iterable=range(len(dataset)), unit=" files"):
            dataset[index]
    return dataset, dataset.lengths if column is None else column.lengths


class _Sequences:
    """The measured fields of a user's dataset. The built-in models have no use for the others."""

    def __init__(self, dataset: Any, measurer: Measurer) -> None:
        self._dataset, self._measurer = dataset, measurer

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        fields = tuple(self._measurer.fields(self._dataset[index], f"sample {index}"))
        if any(kind_of(field) not in (Kind.SEQUENCE, Kind.EMPTY) for field in fields):
            raise ValueError(
                "For bench, --column must name fields that are arrays or lists of numbers."
            )
        return fields
