"""`seqbatch bench`, and the data that it trains on."""

import logging
import os
import tempfile
import textwrap
from argparse import Namespace
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import soundfile
import torch

from seqbatch._audio.dataset import MFCCDataset
from seqbatch._audio.manifests.paths import ROOT_ADVICE
from seqbatch._audio.manifests.record import NoPlainAudioError
from seqbatch._audio.manifests.table.names import unit_of, unit_word
from seqbatch._audio.manifests.table.table import Column
from seqbatch._base.arguments import require_positive
from seqbatch._base.messages import printable, progress
from seqbatch._batch.collate.collator import PadCollator
from seqbatch._cli.plan import check_cap, show, table_options
from seqbatch._cli.sources import MFCC_FRAMES, Source
from seqbatch._cli.stand_in import Training, closing_line
from seqbatch._cli.users_code import load_step
from seqbatch._diagnose.bench.benchmark import benchmark
from seqbatch._diagnose.bench.table import PAGE_WIDTH
from seqbatch._diagnose.bench.timing import Runner
from seqbatch._plan.lengths import as_lengths
from seqbatch._samples.scan.measure import Measurer
from seqbatch._samples.structure import Kind, kind_of

_RECORDINGS = 1000
_RATE = 8000
_FEATURES = 13
_MAX_STEPS = 1_000_000
_STEPS_PER_UNIT = {"seconds": 100, "milliseconds": 0.1, "samples": 1 / 160}  # 10 ms, at 16 kHz


def run(args: Namespace, out: TextIO) -> int:
    options = table_options(args)
    require_positive("--seconds", args.seconds)
    step = _step(args)
    is_stand_in = isinstance(step, Training)
    trained = f"a stand-in, {step}" if is_stand_in else printable(args.step)
    with tempfile.TemporaryDirectory() as folder:
        if args.source is None:
            print(f"No SOURCE given: using {_RECORDINGS:,} synthetic, speech-like recordings.")
            _synthesise_speech(Path(folder))
        source = Source(folder if args.source is None else args.source, args)
        dataset, column = _data(source, args)
        check_cap(as_lengths(column.lengths), args)
        collator = PadCollator(axis=source.axis)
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
        unit = _unit(column) or result.unit
        result = replace(result, source=args.source or "synthetic speech", unit=unit)
        above = result._heading()
        if is_stand_in:
            caption = f"This is {trained}. To time your own model, pass --step file.py:name."
            above += f"\n{textwrap.fill(caption, PAGE_WIDTH)}"
        footer = result._footer(_call(source, column))
        show(result, f"{above}\n\n{result._grid()}\n\n{footer}", args, out)
        if is_stand_in and step.is_recurrent_on_cpu and not (args.json or args.route):
            runner = partial(Runner, dataset, collate_fn=collator, workers=args.workers)
            line = closing_line(result, options, step.kind, args.seconds / 5, runner)
            print(f"\n{line}", file=out)
    return 0


def _step(args: Namespace) -> Any:
    """The user's own, or the stand-in."""
    if args.step is not None:
        for flag in ("model", "route", "device"):
            if getattr(args, flag) is not None:
                raise ValueError(
                    f"--{flag} is for the stand-in, which --step replaces. Leave it out."
                )
        return load_step(args.step)
    if args.route and args.model == "transformer":
        raise ValueError("--route is for --model lstm and gru. Leave it out for a transformer.")
    return Training(args.model or "lstm", _device(args.device), args.route)


def _call(source: Source, column: Column) -> str:
    """How the user's script starts a sampler whose lengths, and so caps, are in our unit."""
    if source.dataset is None and column.name != MFCC_FRAMES:
        return "BucketSampler(lengths"
    call = "BucketSampler.from_dataset(dataset"
    if key := source.key:
        call += f", key={key if len(key) > 1 else key[0]!r}"
    if source.axis:
        call += f", axis={source.axis}"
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
    column = source.stated_lengths()
    if source.dataset is not None and column is not None:
        if args.step is not None:
            return source.dataset, column
        return _Sequences(source.dataset, Measurer(source.key, 0)), column
    if column is None and obstacle is not None:
        raise obstacle
    if column is not None and (
        audio_list is None or not any(map(os.path.exists, audio_list.paths))
    ):
        if audio_list or obstacle:
            cause = obstacle or f"None of this manifest's audio files exists. {ROOT_ADVICE}"
            logging.getLogger("seqbatch").info("%s Only its lengths are used.", cause)
        features = _RandomFeatures(column)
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


def _synthesise_speech(folder: Path) -> None:
    """Voiced sounds with a wandering pitch and a rhythm of syllables, 0.3 to 8 seconds long."""
    rng = np.random.default_rng(0)
    for number, seconds in enumerate(rng.lognormal(0.3, 0.6, _RECORDINGS).clip(0.3, 8)):
        time = np.arange(int(seconds * _RATE)) / _RATE
        pitch = rng.uniform(90, 240) * (1 + 0.1 * np.sin(rng.uniform(2, 8) * time))
        voice = np.cumsum(pitch / _RATE) % 1 - 0.5
        syllables = np.sin(np.pi * rng.uniform(3, 5) * time) ** 2
        signal = 0.6 * syllables * voice + rng.normal(0, 0.01, len(time))
        soundfile.write(folder / f"{number:04}.wav", signal, _RATE)


class _RandomFeatures:
    """Noise of the given lengths: one array for each sample, or a tuple for pairs."""

    def __init__(self, column: Column) -> None:
        unit = unit_of(column.name) or ("seconds" if column.lengths.dtype.kind == "f" else "")
        self.scale = _STEPS_PER_UNIT.get(unit, 1)
        self._steps = np.ceil(np.round(column.lengths * self.scale, 6)).astype(np.int64)
        longest = int(self._steps.max())
        if longest > _MAX_STEPS:
            raise ValueError(
                f"The longest sample would have {longest:,} steps, and bench stops at "
                f"{_MAX_STEPS:,}. Give lengths in frames or tokens, or name the unit in the header."
            )
        self._noise = np.random.default_rng(0).standard_normal((longest, _FEATURES), np.float32)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Any:
        steps = self._steps[index]
        return tuple(self._noise[:count] for count in steps) if steps.ndim else self._noise[:steps]
