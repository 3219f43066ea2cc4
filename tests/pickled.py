"""An object of every public class, in each state that matters, and what each goes on to do.

release.py runs this with a release's own code, so it uses only what that release had.
"""

import dataclasses
import inspect
import json
import os
import warnings
from functools import partial
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from support import write_noise
from torch import nn

import seqbatch
from seqbatch import (
    BatchPlan,
    BinPackSampler,
    BucketSampler,
    BucketStream,
    Pad,
    PadCollator,
    Padded,
    Stack,
    audio,
    hf,
)
from seqbatch.bench import Result, Row

IS_FIRST_RELEASE = seqbatch.__version__ == "0.1.0"
LENGTHS = [(index * index * 7 + index) % 61 + 1 for index in range(40)]
PAIRS = [[length, length * 5 % 43 + 1] for length in LENGTHS]
SOURCE = [{"index": index, "ids": [1] * (length % 9 + 1)} for index, length in enumerate(LENGTHS)]
TOKENS = [{"input_ids": [5, 6, 7], "labels": [1, 2, 3]}, {"input_ids": [8], "labels": [4]}]


class NamedSampler(BucketSampler):
    """A user's subclass, with attributes of its own."""

    def __init__(self, name):
        super().__init__(LENGTHS, 4)
        self.name = name
        self._capitals = name.upper()


class NamedDataset(audio.MFCCDataset):
    """One that keeps an attribute out of its pickles in the usual way."""

    def __init__(self, name):
        super().__init__("noisy")
        self.name = name
        self._capitals = name.upper()
        self.handle = lambda: None

    def __getstate__(self):
        return {**vars(self), "handle": None}


def _public():
    modules = (seqbatch, audio, seqbatch.bench, hf)
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def public_classes():
    return [
        value
        for value in _public().values()
        if isinstance(value, type) and not issubclass(value, Warning)
    ]


def write_audio(folder):
    for number in range(3):
        write_noise(folder / "noisy" / f"{number}.wav", 500 + 160 * number, channels=2)
        write_noise(folder / "clean" / f"{number}.wav", 501 + 160 * number)
    (folder / "clips.csv").write_text("path,start,end\nnoisy/2.wav,0.01,0.05\n")


def halve(signal, samplerate):
    return signal / 2


def _after(steps, iterable, epoch=2):
    iterable.set_epoch(epoch)
    list(islice(iterable, steps))
    return iterable


def _resumed(make):
    sampler = make()
    sampler.resume(_after(3, make()).state_after(3))
    return sampler


def _samplers():
    replanned = BucketSampler(LENGTHS, 3, rank=1, world_size=2)
    replanned.resume(_after(3, BucketSampler(LENGTHS, 4)).state_after(3))
    list(islice(replanned, 2))
    found = {
        "new sampler": BucketSampler(LENGTHS, 4, seed=5),
        "sampler in mid-epoch": _after(3, BucketSampler(LENGTHS, max_tokens=200)),
        "sampler after an epoch": _after(None, BucketSampler(LENGTHS, 4, drop_last=True)),
        "resumed sampler": _resumed(lambda: BucketSampler(LENGTHS, 4, boundaries=[10, 30])),
        "sampler resumed on other ranks": replanned,
        "sampler of pairs": _after(1, BucketSampler(PAIRS, max_tokens=[200, 150])),
        "sampler for evaluation": BucketSampler(LENGTHS, 4, shuffle=False),
        "sampler that skips": _after(1, BucketSampler(LENGTHS, max_tokens=50, oversize="skip")),
        "bins": _after(2, BinPackSampler([n / 7 for n in LENGTHS], max_tokens=20.5)),
        "subclass of a sampler": _after(2, NamedSampler("mine")),
        "plan": seqbatch.plan_batches(LENGTHS, 4),
    }
    if IS_FIRST_RELEASE:
        return found
    weights = [length % 3 for length in LENGTHS]
    ids = [index // 2 for index in range(len(LENGTHS))]
    return found | {
        "resumed sampler with weights": _resumed(
            lambda: BucketSampler(LENGTHS, 4, weights=weights, epoch_size=50, boundaries=[20])
        ),
        "sampler with a cost": _after(
            2, BucketSampler(LENGTHS, max_tokens=900, cost=lambda n: 3 * n, min_batch_size=2)
        ),
        "sampler that keeps apart": BucketSampler(
            LENGTHS, 4, keep_apart=ids, sort_within_batch=True
        ),
        "bins with weights": _after(2, BinPackSampler(LENGTHS, max_tokens=150, weights=weights)),
        "steps": _after(2, seqbatch.StepSampler(LENGTHS, 8, micro_batches=2)),
    }


def _streams():
    def stream():
        return BucketStream(SOURCE, 3, key="ids", buffer_size=12, seed=4)

    found = {"new stream": stream(), "stream in mid-epoch": _after(3, stream())}
    if not IS_FIRST_RELEASE:
        found["resumed stream"] = stream()
        found["resumed stream"].load_state_dict(_after(3, stream()).state_dict())
    return found


def _since_0_2_0():
    if not hasattr(seqbatch, "BinPackStream"):
        return {}

    def stream():
        return seqbatch.BinPackStream(
            SOURCE, max_tokens=8, key="ids", buffer_size=12, oversize="split"
        )

    resumed = stream()
    resumed.load_state_dict(_after(7, stream()).state_dict())
    fixed = BucketSampler(LENGTHS, max_tokens=200, shapes=3, heaviest_first=True)
    return {
        "resumed packing stream": resumed,
        "sampler with shapes": _after(2, fixed),
        "collator with shapes": PadCollator(shapes=[(2, 5)]),
    }


def _since_0_3_0():
    if not hasattr(seqbatch, "UnbiasedLoss"):
        return {}
    criterion = seqbatch.UnbiasedLoss(nn.L1Loss())
    criterion(torch.zeros(5), torch.ones(5))
    torch.manual_seed(0)
    layers = [nn.LSTMCell(2, 2), nn.GRUCell(2, 2), nn.RNNCell(2, 2), nn.Linear(2048, 2048)]
    sped_up = seqbatch.speed_up_rnns(nn.ModuleList(layers))
    tokenizer = SimpleNamespace(model_input_names=["input_ids"], eos_token_id=9)
    samples = [{"static": [7] * 5, "steps": np.arange(2 * n).reshape(2, n)} for n in (5, 9, 2)]
    with mock.patch.object(os, "getcwd", str):
        recordings = audio.AudioDataset("noisy")
    return {
        "UnbiasedLoss": criterion,
        "sped-up decoder": nn.ModuleList(type(layer)(2, 2) for layer in sped_up),
        "collator of a tokenizer": seqbatch.hf.TokenCollator(tokenizer),
        "windows": seqbatch.Windows(samples, 4, overlap=1),
        "windows of audio": seqbatch.Windows(recordings, 300),
    }


def _even_steps():
    from torchdata.stateful_dataloader import StatefulDataLoader

    def over_stream(**options):
        stream = BucketStream(SOURCE, 3, key="ids", buffer_size=12, seed=4)
        return seqbatch.even_steps(stream, **options)

    resumed = over_stream(prefetched=1)
    resumed.load_state_dict(_after(3, over_stream()).state_dict())
    sampler = BucketSampler(LENGTHS, 4)
    loader = StatefulDataLoader(SOURCE, batch_sampler=sampler, collate_fn=list)
    return {
        "new even_steps": seqbatch.even_steps([SOURCE[:2], SOURCE[2:5]], end="stop"),
        "even_steps over a loader": _after(0, seqbatch.even_steps(loader)),
        "even_steps in mid-epoch": _after(3, over_stream(prefetched=1)),
        "even_steps after an epoch": _after(None, over_stream()),
        "resumed even_steps": resumed,
    }


def _without_a_public_class():
    """What public functions return, and the functions themselves."""
    if seqbatch.__version__ < "0.3":
        return {}
    torch.manual_seed(0)
    layers = [nn.LSTM(2, 2), nn.GRU(2, 2, bidirectional=True), nn.RNN(2, 2, 2)]
    samples = [np.ones(length, np.float32) for length in LENGTHS]
    budget = seqbatch.bench.find_budget(samples, lambda x: x.data.repeat(1, 250), memory=2e5)
    return _even_steps() | {
        "sped-up model": seqbatch.speed_up_rnns(nn.ModuleList(layers)),
        "budget": budget,
        "partials": {
            name: partial(value) for name, value in _public().items() if inspect.isfunction(value)
        },
    }


def _datasets():
    with mock.patch.object(os, "getcwd", str):  # so that their paths stay relative
        found = {
            "MFCCs": audio.MFCCDataset(
                "noisy", targets="clean", labels=[7, 8, 9], numcep=5, winfunc=np.hamming
            ),
            "cached MFCCs": audio.MFCCDataset("clips.csv", samplerate=8000, cache="features"),
            "subclass of a dataset": NamedDataset("mine"),
        }
        if not IS_FIRST_RELEASE:
            found["waveforms"] = audio.AudioDataset("noisy", channel=1, augment=halve)
            found["log-mel"] = audio.AudioDataset("clean", features="logmel", dtype=np.float64)
    return found


def _collators():
    found = {
        "Pad": Pad(pad_value=-1, truncate=2),
        "Stack": Stack(dtype=torch.float64),
        "PadCollator": PadCollator({"labels": Pad(pad_value=-100)}, side="left", multiple_of=2),
        "TokenCollator": hf.TokenCollator(9, multiple_of=2),
        "FlatCollator": hf.FlatCollator(),
    }
    if not IS_FIRST_RELEASE:
        found["PadCollator of tensors"] = PadCollator(
            optional=["tags"], output="tensor", batch_first=False
        )
        found["TokenCollator with rules"] = hf.TokenCollator(9, fields={"labels": list})
        found["FlatCollator with rules"] = hf.FlatCollator(fields={"weight": list})
    for collator in found.values():
        behaviour(collator)  # some remember what they have seen
    found["TokenCollator"]([{"input_ids": [5], "labels": 1}])
    return found


def _reports():
    rows = [
        Row(4, 10, 0.05, 0.9, 200.0, 1.0, 2.0, 900.0, 0.1),
        Row(12, 10, 0.2, 0.2, 150.0, 1.0, 1.5, 700.0, 0.1),
        Row(40, 10, 0.5, 0.1, out_of_memory=True),
    ]
    sizes = {"samples": 40, "total_length": 999, "batch_size": 4, "max_tokens": None}
    found = {
        "Row": rows[0],
        "Result": Result(rows=rows, **sizes),
        "report of a dataset": seqbatch.check_dataset([*TOKENS, None]),
        "Padded": Pad(side="left")([[1, 2, 3], [4]]),
    }
    if not IS_FIRST_RELEASE:
        torch.manual_seed(0)
        samples = [torch.randn(length, 2) for length in (5, 2)]
        gru = nn.GRU(2, 2, bidirectional=True, batch_first=True)
        name = "fallback" if hasattr(Result, "fallback") else "_fallback"
        found["Result with lengths"] = Result(
            rows=rows, notes=["A note."], lengths=np.array(LENGTHS), **{name: 4}, **sizes
        )
        found["report of padding"] = seqbatch.check_padding(
            gru, samples, forward=lambda batch: gru(batch.data)[0]
        )
        found["sped-up module"] = seqbatch.speed_up_rnns(nn.GRU(2, 2))
    return found


def objects():
    """The working folder must be one that `write_audio` has filled."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        first = _samplers() | _streams() | _datasets() | _collators() | _reports()
        return first | _since_0_2_0() | _without_a_public_class() | _since_0_3_0()


def _use_sampler(sampler):
    found = [sampler.epoch, len(sampler), sampler.state_after(2), list(sampler), list(sampler)]
    sampler.sampler.set_epoch(7)
    return [*found, list(sampler), sampler.epoch]


def _use_result(result):
    result.save("result.json")
    saved = json.loads(Path("result.json").read_text())
    assert f"bucket_size={saved['recommended']}" in repr(result)
    return [result.recommended, saved["samples"], [row["padding"] for row in saved["rows"]]]


def _indices_of_two_passes(batches):
    return [[[sample["index"] for sample in batch] for batch in batches] for _ in range(2)]


def _use(value):
    if isinstance(value, dict):
        return {name: one.func is _public()[name] for name, one in value.items()}
    if type(value).__name__ == "Budget":
        return [value.lengths, value.max_tokens, value.cost(np.array([3, 50])), repr(value)]
    if isinstance(value, nn.ModuleList):
        return [_use(layer) for layer in value]
    if type(value).__name__.endswith("EvenSteps"):
        epoch = value.state_dict()["epoch"] if hasattr(value, "state_dict") else None
        return [epoch, _indices_of_two_passes(value)]
    if hasattr(value, "state_after"):
        return _use_sampler(value)
    if isinstance(value, BatchPlan):
        return [list(value), value.padding, value.restore(value.indices.tolist())]
    if isinstance(value, torch.utils.data.IterableDataset):
        return _indices_of_two_passes(value)
    if hasattr(value, "sources"):
        return [
            value.lengths,
            value.sources,
            list(value),
            value.join(map(np.arange, value.lengths)),
        ]
    if isinstance(value, torch.utils.data.Dataset):
        items = [value[index] for index in range(len(value))]
        return [value.lengths, [path.as_posix() for path in value.paths], items]
    if isinstance(value, Result):
        return _use_result(value)
    if hasattr(value, "problems"):
        assert "1 problem" in repr(value)
        return [value.ok, value.problems[0].indices, value.lengths, repr(value.collator())]
    if hasattr(value, "difference"):
        return [value.ok, value.module, value.difference, "run_rnn" in repr(value)]
    if hasattr(value, "scale"):
        return [value.scale, value(torch.zeros(3), torch.ones(3))]
    if isinstance(value, nn.RNNCellBase | nn.Linear):
        return value(torch.ones(3, 2))
    if isinstance(value, nn.Module):
        return value(Pad()([torch.ones(3, 2), torch.ones(1, 2)]))
    if isinstance(value, Pad):
        return value([[1, 2, 3], [4]])
    if isinstance(value, Stack):
        return value([1, 2])
    if isinstance(value, Row | Padded):
        return value
    return value(TOKENS)


def _as_json(value):
    if dataclasses.is_dataclass(value):
        return dataclasses.astuple(value)[:11]  # later releases may add fields
    if isinstance(value, np.ndarray) and value.dtype.kind == "f":
        return [value.shape, str(value.dtype), value.ravel()[:: 1 + value.size // 9].tolist()]
    return value.tolist()


def behaviour(value):
    """What a user sees of the object from here on, as JSON holds it. This may advance it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        own = [getattr(value, name, None) for name in ("name", "_capitals")]
        return json.loads(json.dumps([type(value).__name__, own, _use(value)], default=_as_json))
