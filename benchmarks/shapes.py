"""Fixed shapes: their padding, the time to plan them, and what they are worth when compiling.

python -m benchmarks.shapes [padding] [planning] [compiling]
"""

import os
import sys
import tempfile
import time
from functools import partial

import encoder as example
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import BucketSampler, PadCollator, masked_loss, masked_mean, plan_batches, run_layers

SHAPES = 8


def padding_at_quantiles(lengths, count):
    widths = np.quantile(lengths, np.arange(1, count + 1) / count, method="higher")
    return 1 - lengths.sum() / widths[np.searchsorted(widths, lengths)].sum()


def padding():
    rows = []
    for name, lengths in corpora.shared().items():
        both_caps = [{"batch_size": 32}, {"max_tokens": corpora.budget(lengths)}]
        free = [plan_batches(lengths, **caps) for caps in both_caps]
        counts = [len({(len(batch), lengths[batch].max()) for batch in plan}) for plan in free]
        rows.append([name, f"{counts[0]:,}; {counts[1]:,}"])
        for shapes in (8, 16):
            plans = [plan_batches(lengths, shapes=shapes, **caps) for caps in both_caps]
            rows[-1].append(f"{plans[0].padding:.1%}; {plans[1].padding:.1%}")
            rows[-1].append(f"{padding_at_quantiles(lengths, shapes - 1):.1%}")
    header = ["`shapes=8`", "quantiles", "`shapes=16`", "quantiles"]
    publish("shapes", ["lengths", "shapes without it", *header], rows)


def planning():
    rows = []
    for name, cap in [("batch_size", 32), ("max_tokens", 8192)]:
        for count in (10**4, 10**6, 10**7):
            lengths = np.random.default_rng(0).choice(corpora.shared()["IMDB"], count)
            plan = partial(plan_batches, lengths, **{name: cap})
            free, fixed = race(plan, partial(plan, shapes=16), rounds=3)
            times = [f"{1000 * seconds:,.0f} ms" for seconds in (free, fixed)]
            rows.append([f"`{name}={cap}`", f"{count:,}", *times, f"{fixed / free:.2f}×"])
    publish("shapes-time", ["cap", "samples", "without", "`shapes=16`", "ratio"], rows)


class TaggerWithSummary(nn.Module):
    """Tags each word, and from the mean of all words gives the sentence a class."""

    def __init__(self, words):
        super().__init__()
        self.tagger = example.Tagger(words)
        self.summary = nn.Linear(example.TAGS, 2)

    def forward(self, words, tags, classes):
        scores = run_layers(self.tagger, words)
        of_sentences = nn.functional.cross_entropy(self.summary(masked_mean(scores)), classes)
        return of_sentences + masked_loss(nn.functional.cross_entropy, scores, tags)


def three_epochs(dataset, shapes, compiles):
    """Each epoch's seconds, and the number of steps that compiled anything."""
    torch.manual_seed(0)
    model = TaggerWithSummary(1 + max(max(words) for words, _, _ in dataset))
    optimizer = torch.optim.Adam(model.parameters())
    sampler = BucketSampler.from_dataset(dataset, max_tokens=512, shapes=shapes)
    loader = DataLoader(
        dataset, batch_sampler=sampler, collate_fn=PadCollator(shapes=sampler.shapes)
    )
    graphs = []

    def inductor(graph, inputs):
        graphs.append(graph)
        return torch._inductor.compile(graph, inputs)

    forward = torch.compile(model, dynamic=False, backend=inductor) if compiles else model
    seconds = []
    compilations = 0
    for _ in range(3):
        began = time.perf_counter()
        for batch in loader:
            known = len(graphs)
            optimizer.zero_grad()
            forward(*batch).backward()
            optimizer.step()
            compilations += len(graphs) > known
        seconds.append(time.perf_counter() - began)
    return seconds, compilations


def compiling():
    training, _ = example.load(corpora.DATA / "ud")
    dataset = [(words, tags, len(set(tags)) % 2) for words, tags in training]
    ways = {
        "eager, any shapes": (None, False),
        f"eager, `shapes={SHAPES}`": (SHAPES, False),
        f"compiled, `shapes={SHAPES}`": (SHAPES, True),
    }
    rows = []
    with tempfile.TemporaryDirectory() as empty:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        for way, options in ways.items():
            seconds, compilations = three_epochs(dataset, *options)
            rows.append([way, compilations, f"{sum(seconds):.1f} s", f"{min(seconds[1:]):.2f} s"])
    publish("compiling", ["model", "compilations", "three epochs", "a later epoch"], rows)


if __name__ == "__main__":
    for part in (padding, planning, compiling):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
