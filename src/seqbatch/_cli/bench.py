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

from seqbatch._audio.dataset import MFCCDataset
from seqbatch._audio.manifests.paths import ROOT_ADVICE
from seqbatch._audio.manifests.record import NoPlainAudioError
from seqbatch._audio.manifests.table.names import unit_word
from seqbatch._audio.manifests.table.table import Column
from seqbatch._base.arguments import require_positive
from seqbatch._base.messages import printable, progress, warn
from seqbatch._batch.collate.collator import PadCollator
from seqbatch._cli.closing_line import closing_line
from seqbatch._cli.models import DESCRIPTIONS, Training
from seqbatch._cli.output import show, table_options
from seqbatch._cli.sources import MFCC_FRAMES, Source, open_source
from seqbatch._cli.step import load_step
from seqbatch._cli.synthetic import RECORDINGS, RandomFeatures, synthesise_speech
from seqbatch._diagnose.bench.benchmark import benchmark
from seqbatch._samples.scan.measure import Measurer
from seqbatch._samples.structure import Kind, kind_of


def run(args: Namespace) -> int:
    options = table_options(args)
    require_positive("--seconds", args.seconds)
    model = args.model or "lstm"
    if args.route and model == "transformer":
        raise ValueError("--route is for --model lstm and gru. Leave it out for a transformer.")
    if args.step is None:
        device = _device(args.device)
        step: Any = Training(model, device, args.route)
        trained = f"a stand-in, {DESCRIPTIONS[model]} on {device}"
        caption = f"This is {trained}. To time your own model, pass --step file.py:name."
        compares = model != "transformer" and device.type == "cpu" and not (args.json or args.route)
    else:
        step = load_step(args)
        trained = printable(args.step)
        caption = None
        compares = False
    with tempfile.TemporaryDirectory() as folder:
        with contextlib.redirect_stdout(sys.stderr):
            if args.source is None:
                print(f"No SOURCE given: using {RECORDINGS:,} synthetic, speech-like recordings.")
                synthesise_speech(Path(folder))
            source = open_source(folder if args.source is None else args.source, args)
            dataset, column = _data(source, args)
            collator = PadCollator(axis=_axis(source, args))
            print(f"Timing {trained}, for {args.seconds:g} seconds.")
            result = benchmark(
                dataset,
                step,
                lengths=column.lengths,
                batch_size=options.batch_size,
                max_tokens=args.max_tokens,
                oversize=args.oversize,
                bucket_sizes=args.bucket_sizes,
                collate_fn=collator,
                num_workers=args.workers,
                seconds=args.seconds,
            )
        shown = replace(
            result,
            source=args.source or "synthetic speech",
            unit=_unit(column) or result.unit,
            _call=_call(source, column, args),
            _caption=caption,
        )
        show(shown, args)
        if compares:
            loading = {"dataset": dataset, "collate_fn": collator, "workers": args.workers}
            with contextlib.redirect_stdout(sys.stderr):
                line = closing_line(result, options, model, args.seconds / 5, **loading)
            print(f"\n{line}")
    return 0


def _axis(source: Source, args: Namespace) -> int:
    """The samples' length axis. `--axis` applies only to a user's own dataset."""
    return args.axis if source.dataset is not None and args.axis else 0


def _call(source: Source, column: Column, args: Namespace) -> str:
    """How the user's script starts a sampler whose lengths, and so caps, are in our unit."""
    if source.dataset is None and column.name != MFCC_FRAMES:
        return "BucketSampler(lengths"
    call = "BucketSampler.from_dataset(dataset"
    if source.dataset is not None and args.column:
        key = tuple(args.column.split(","))
        call += f", key={key if len(key) > 1 else key[0]!r}"
    if axis := _axis(source, args):
        call += f", axis={axis}"
    return call


def _unit(column: Column) -> str | None:
    unit = unit_word(column.name)
    return "audio samples" if unit == "samples" else unit


def _device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend has its own way to be missing
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"--device {name} cannot be used ({reason}). Try --device cpu.") from None
    return device


def _data(source: Source, args: Namespace) -> tuple[Any, Column]:
    """A dataset, of bare sequences for the stand-in, and its lengths in the source's own unit."""
    audio_list = None
    obstacle = None
    try:
        audio_list = source.audio()  # first, so that a manifest is parsed once
    except NoPlainAudioError as error:
        obstacle = error
    column = source.stated_lengths(args)
    if source.dataset is not None and column is not None:
        if args.step is not None:
            return source.dataset, column
        key = args.column and tuple(args.column.split(","))
        return _Sequences(source.dataset, Measurer(key, 0)), column
    if column is None and obstacle is not None:
        raise obstacle
    if column is not None and (
        audio_list is None or not any(map(os.path.exists, audio_list.paths))
    ):
        if audio_list or obstacle:
            cause = obstacle or f"None of this manifest's audio files exists. {ROOT_ADVICE}"
            warn(f"{cause} Only its lengths are used.")
        features = RandomFeatures(column)
        scale = "" if features.scale == 1 else f", at {features.scale:g} steps for each unit"
        print(f"Using random features of these lengths{scale}.")
        return features, column
    dataset = MFCCDataset(audio_list, samplerate=args.samplerate, cache=args.cache)  # type: ignore[arg-type]
    if args.cache is not None:
        for index in progress("Caching", len(dataset), iterable=range(len(dataset)), unit=" files"):
            dataset[index]
    return dataset, column or Column(dataset.lengths, MFCC_FRAMES)


class _Sequences:
    """The measured fields of a user's dataset. The built-in models have no use for the others."""

    def __init__(self, dataset: Any, measurer: Measurer) -> None:
        self._dataset = dataset
        self._measurer = measurer

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        fields = tuple(self._measurer.fields(self._dataset[index], f"sample {index}"))
        if any(kind_of(field) not in (Kind.SEQUENCE, Kind.EMPTY) for field in fields):
            raise ValueError(
                "For bench, --column must name fields that are arrays or lists of numbers."
            )
        return fields
