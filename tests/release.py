"""What a release promises to keep. Run with that release's code, this freezes it:

python tests/release.py tests/frozen/release-0.1.0
"""

import contextlib
import inspect
import io
import json
import pickle
import sys
import tempfile
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import torch
from support import write_noise

import seqbatch
from seqbatch import BinPackSampler, BucketSampler, Pad, PadCollator, Stack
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
SAMPLES = [
    {"ids": [5, 6, 7], "tags": [1, 2, 3], "image": np.ones((1, 5, 5)), "name": "a"},
    {"ids": [8], "tags": [4], "image": np.zeros((3, 5, 5)), "name": "b"},
]


def plans():
    """Each rank's batches in two epochs, and the CRC by which an iterator's state knows them."""
    found = {}
    for (kind, lengths, options), world in product(PLANS, (1, 4)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ranks = [
                kind(LENGTHS[lengths], seed=3, rank=rank, world_size=world, **options)
                for rank in range(world)
            ]
            found[f"{kind.__name__} of {lengths}, {options}, on {world}"] = {
                "batches": [[list(rank.plan(epoch)) for rank in ranks] for epoch in (0, 5)],
                "crc": iter(ranks[0]).state_dict()["plan"],
            }
    return found


def objects():
    pad, stack = Pad(pad_value=-100, truncate=2), Stack(channels=3, dtype=torch.float64)
    rules = {"tags": pad, "image": stack, "name": list}
    collator = PadCollator(rules, side="left", multiple_of=4, skip_none=True)
    return {"Pad": pad, "Stack": stack, "PadCollator": collator, "Padded": collator(SAMPLES)["ids"]}


def _parameters(value):
    """[name, kind, default] for each parameter, or None for what is not called."""
    if not callable(value):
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


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        keys = json_keys(Path(scratch))
    tables = {"plans": plans(), "signatures": signatures(), "flags": flags(), "json-keys": keys}
    for name, table in tables.items():
        lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (target / "objects.pickle").write_bytes(pickle.dumps(objects(), protocol=4))
