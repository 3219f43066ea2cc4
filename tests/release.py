"""What a release promises to keep. Run with that release's code, this freezes it:

python tests/release.py tests/frozen/release-0.5.0

It writes the files that the folder lacks, and never changes one.
"""

import contextlib
import inspect
import io
import json
import os
import pickle
import re
import sys
import tempfile
import warnings
from functools import partial
from itertools import islice, product
from pathlib import Path

import numpy as np
import pickled
import torch
from support import write_noise

import seqbatch
from seqbatch import BinPackSampler, BucketSampler, BucketStream, Pad, PadCollator, Stack
from seqbatch._cli.main import _parser, main

TOKENS = [(index * index * 7 + index) % 61 + 1 for index in range(90)]
LENGTHS = {
    "tokens": TOKENS,
    "ties": [length % 4 + 1 for length in TOKENS],
    "outliers": [length * (20 if index % 31 == 0 else 1) for index, length in enumerate(TOKENS)],
    "seconds": [length / 7 for length in TOKENS],
    "pairs": [[length, (length * 5 + index) % 43 + 1] for index, length in enumerate(TOKENS)],
}
PLANS = [
    *((BucketSampler, name, {"batch_size": 4}) for name in LENGTHS),
    (BucketSampler, "tokens", {"max_tokens": 200}),
    (BucketSampler, "tokens", {"batch_size": 5, "max_tokens": 200, "bucket_size": 20}),
    (BucketSampler, "tokens", {"batch_size": 4, "num_buckets": 1}),
    (BucketSampler, "tokens", {"batch_size": 4, "drop_last": True}),
    (BucketSampler, "tokens", {"batch_size": 4, "shuffle": False}),
    (BucketSampler, "tokens", {"batch_size": 4, "boundaries": [10, 30]}),
    (BucketSampler, "tokens", {"batch_size": 4, "boundaries": [10, 30], "drop_last": True}),
    (BucketSampler, "tokens", {"max_tokens": 200, "boundaries": [10, 30]}),
    (BucketSampler, "tokens", {"batch_size": 1}),
    (BucketSampler, "outliers", {"max_tokens": 100, "oversize": "alone"}),
    (BucketSampler, "outliers", {"max_tokens": 100, "oversize": "skip"}),
    (BucketSampler, "seconds", {"max_tokens": 30.5}),
    (BucketSampler, "pairs", {"max_tokens": 200}),
    (BucketSampler, "pairs", {"max_tokens": [200, None], "shuffle": False}),
    (BinPackSampler, "tokens", {"max_tokens": 150}),
    (BinPackSampler, "tokens", {"max_tokens": 150, "shuffle": False}),
    (BinPackSampler, "seconds", {"max_tokens": 20.5}),
    (BinPackSampler, "outliers", {"max_tokens": 100, "oversize": "alone"}),
]
WEIGHTS = {
    "classes": [length % 3 for length in TOKENS],
    "all different": [1 / (3 + index) for index in range(len(TOKENS))],
}
IDS = [index // 3 for index in range(len(TOKENS))]
STREAMS = [
    ("tokens", {"batch_size": 4, "buffer_size": 30}),
    ("tokens", {"max_tokens": 200, "buffer_size": 30}),
    ("tokens", {"batch_size": 4}),
    ("many", {"batch_size": 2, "buffer_size": 400}),  # more batches in a buffer than buckets
    ("pairs", {"max_tokens": [200, 150], "buffer_size": 30}),
    ("outliers", {"max_tokens": 100, "buffer_size": 30, "oversize": "alone"}),
    ("outliers", {"max_tokens": 100, "buffer_size": 30, "oversize": "skip"}),
]
SAMPLES = [
    {"ids": [5, 6, 7], "tags": [1, 2, 3], "image": np.ones((1, 5, 5)), "name": "a"},
    {"ids": [8], "tags": [4], "image": np.zeros((3, 5, 5)), "name": "b"},
]


def _later_plans():
    """With the options that release 0.1.0 lacked. `_ARGUMENTS` has the values of those named."""
    steps, by_class = seqbatch.StepSampler, {"weights": "classes"}
    return [
        (steps, "tokens", {"step_size": 16}),
        (steps, "tokens", {"step_size": 16, "micro_batches": 2}),
        (steps, "tokens", {"step_size": 16, "micro_batches": 3, "drop_last": True}),
        (steps, "tokens", {"step_size": 16, "micro_batches": 2, "shuffle": False}),
        (steps, "pairs", {"step_size": 20, "micro_batches": 2}),
        (steps, "outliers", {"step_size": 16, "micro_batches": 2, "cost": "quadratic"}),
        (BucketSampler, "tokens", {"batch_size": 4, **by_class}),
        (BucketSampler, "tokens", {"max_tokens": 200, **by_class, "epoch_size": 130}),
        (BucketSampler, "tokens", {"batch_size": 4, **by_class, "boundaries": [10, 30]}),
        (BucketSampler, "seconds", {"max_tokens": 30.5, "weights": "all different"}),
        (BucketSampler, "tokens", {"batch_size": 4, "epoch_size": 40}),
        (BinPackSampler, "tokens", {"max_tokens": 150, **by_class}),
        (BucketSampler, "tokens", {"max_tokens": 600, "cost": "quadratic"}),
        (BucketSampler, "pairs", {"max_tokens": 300, "cost": "sum"}),
        (BinPackSampler, "tokens", {"max_tokens": 400, "cost": "quadratic"}),
        (BucketSampler, "tokens", {"batch_size": 4, "keep_apart": "ids"}),
        (BucketSampler, "ties", {"max_tokens": 20, "keep_apart": "ids", **by_class}),
        (BinPackSampler, "tokens", {"max_tokens": 150, "keep_apart": "ids"}),
        (BucketSampler, "tokens", {"batch_size": 8, "min_batch_size": 3}),
        (BucketSampler, "tokens", {"max_tokens": 300, "min_batch_size": 2}),
        (BucketSampler, "tokens", {"max_tokens": 150, "min_batch_size": 3, "drop_last": True}),
        (BucketSampler, "tokens", {"batch_size": 4, "sort_within_batch": True}),
    ]


PLANS_SINCE_0_3_0 = [
    (BucketSampler, "tokens", {"batch_size": 4, "shapes": 4}),
    (BucketSampler, "tokens", {"max_tokens": 200, "shapes": 3, "drop_last": True}),
    (BucketSampler, "tokens", {"max_tokens": 200, "shapes": 4, "heaviest_first": True}),
    (BucketSampler, "pairs", {"max_tokens": 200, "heaviest_first": True}),
    (BinPackSampler, "tokens", {"max_tokens": 150, "heaviest_first": True}),
]
_ARGUMENTS = {
    **WEIGHTS,
    "ids": IDS,
    "quadratic": lambda lengths: lengths + lengths**2 / 20,
    "sum": lambda pairs: pairs.sum(axis=1),
}


def sampler_cases():
    """By name, a function that makes the samplers of all ranks."""

    def make(kind, lengths, options, world):
        given = {name: _ARGUMENTS.get(str(value), value) for name, value in options.items()}
        return [
            kind(LENGTHS[lengths], seed=3, rank=rank, world_size=world, **given)
            for rank in range(world)
        ]

    cases = product(PLANS + _later_plans() + PLANS_SINCE_0_3_0, (1, 4))
    return {
        f"{kind.__name__} of {lengths}, {options}, on {world}": partial(
            make, kind, lengths, options, world
        )
        for (kind, lengths, options), world in cases
    }


def sampler_states():
    """Both kinds of state after one optimizer step of epoch 5, and the samples still to come."""
    found = {}
    for name, make in sampler_cases().items():
        ranks = make()
        steps = int(re.search(r"'micro_batches': (\d)|$", name)[1] or 1)
        passes = []
        for sampler in ranks:
            sampler.set_epoch(5)
            passes.append(iter(sampler))
            list(islice(passes[-1], steps))
        found[name] = {
            "sampler": ranks[0].state_after(steps),
            "iterator": passes[0].state_dict(),
            "rest": sorted(index for batches in passes for batch in batches for index in batch),
        }
    return found


def make_stream(name, options):
    """Each sample is its own index."""
    lengths = [*np.random.default_rng(0).permutation(600)] if name == "many" else LENGTHS[name]
    lengths = [tuple(length) if name == "pairs" else int(length) for length in lengths]
    return BucketStream(range(len(lengths)), key=lengths.__getitem__, seed=3, **options)


def streams():
    """Each stream's batches in two epochs, and its states in the second: midway and at the end."""
    found = {}
    for name, options in STREAMS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stream = make_stream(name, options)
            first_epoch = list(stream)
            batches = iter(stream)
            start = list(islice(batches, 7))
            midway = stream.state_dict()
            found[f"{name}, {options}"] = {
                "batches": [first_epoch, [*start, *batches]],
                "states": [midway, stream.state_dict()],
            }
    return found


def objects():
    pad, stack = Pad(pad_value=-100, truncate=2), Stack(channels=3, dtype=torch.float64)
    rules = {"tags": pad, "image": stack, "name": list}
    collator = PadCollator(rules, side="left", multiple_of=4, skip_none=True)
    return {"Pad": pad, "Stack": stack, "PadCollator": collator, "Padded": collator(SAMPLES)["ids"]}


def _parameters(value):
    """[name, kind, default] for each parameter, or None for what is not called."""
    if not callable(value) or value is seqbatch.SeqbatchWarning:
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(value).parameters.values()
    ]


def signatures():
    modules = (seqbatch, seqbatch.audio, seqbatch.bench, seqbatch.hf)
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in modules for name in m.__all__}
    report = seqbatch.check_dataset([[1.0], None])
    public |= {"report": type(report), "problem": type(report.problems[0])}
    if not pickled.IS_FIRST_RELEASE:
        model, samples = torch.nn.Identity(), [torch.ones(2), torch.ones(3)]
        public["padding report"] = type(seqbatch.check_padding(model, samples))
    found = {}
    for name, value in public.items():
        found[name] = _parameters(value) if "." in name else None
        for base in reversed(getattr(value, "__mro__", ())):
            if base.__module__.startswith("seqbatch"):
                for member in [*vars(base), *getattr(base, "__dataclass_fields__", ())]:
                    if not member.startswith("_") or member == "__call__":
                        found[f"{name}.{member}"] = _parameters(getattr(value, member, None))
    return found


def flags():
    [commands] = _parser()._subparsers._group_actions
    return {name: sorted(sub._option_string_actions) for name, sub in commands.choices.items()}


def _keys(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in _keys(item, f"{path}[]")}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in _keys(item, f"{path}.{name}")}
    return {f"{path}: {type(value).__name__}"}


def json_keys(folder):
    """The path and type of every value that `plan` and `check` print."""
    for number in range(6):
        write_noise(folder / f"{number}.wav", 400 + 160 * number)
    found = {}
    for command in ("plan", "check"):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            main([command, str(folder), "--json"])
        found[command] = sorted(_keys(json.loads(printed.getvalue())))
        (folder / "broken.wav").write_bytes(b"RIFF")
    return found


def _as_lines(table):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def frozen_files():
    """Their contents, by name. It writes to the working folder."""
    Path("commands").mkdir()
    pickled.write_audio(Path())
    pickles = {name: pickle.dumps(value, protocol=4) for name, value in pickled.objects().items()}
    tables = {
        "sampler-states": sampler_states(),
        "streams": streams(),
        "signatures": signatures(),
        "flags": flags(),
        "json-keys": json_keys(Path("commands")),
        "behaviour": {name: pickled.behaviour(pickle.loads(p)) for name, p in pickles.items()},
    }
    return {
        **{f"{name}.json": _as_lines(table) for name, table in tables.items()},
        "objects.pickle": pickle.dumps(objects(), protocol=4),
        "pickles.pickle": pickle.dumps(pickles, protocol=4),
    }


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    target.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name, contents in frozen_files().items():
            if not (target / name).exists():
                (target / name).write_bytes(contents)
