"""A Transformer encoder under `run_layers`, beside torch's with its mask: speed and accuracy."""

import sys
import time
from functools import partial
from unittest import mock

import encoder as example
import numpy as np
import torch
from tagger import read_sentences
from torch import nn

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import BucketSampler, Pad, run_layers
from seqbatch._nn import attention

WIDTH = 128
SEEDS = 8


def corpora_and_batches():
    """A name, the lengths, the batch size, and how many batches are timed."""
    sentences = read_sentences(corpora.DATA / "ud" / "dev.tsv")
    yield "32 UD sentences", np.array([len(sentence) for sentence in sentences]), 32, 8
    yield "8 IMDB reviews, cut at 512", corpora.shared()["IMDB"].clip(max=512), 8, 4


def some_batches(lengths, batch_size, count, **options):
    """Spread evenly over an epoch's widths."""
    epoch = sorted(BucketSampler(lengths, batch_size, **options), key=lambda b: lengths[b].max())
    chosen = [epoch[(2 * number + 1) * len(epoch) // (2 * count)] for number in range(count)]
    return [Pad()([torch.randn(length, WIDTH) for length in lengths[some]]) for some in chosen]


def make_encoder(dropout):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def with_mask(encoder, batch):
    return batch.with_data(encoder(batch.data, src_key_padding_mask=batch.padding_mask))


def train_on(batches, run, encoder):
    for batch in batches:
        run(encoder, batch).data.square().sum().backward()


def speed():
    rows = []
    for name, lengths, batch_size, count in corpora_and_batches():
        for dropout in (0.1, 0.0):
            encoder = make_encoder(dropout)
            rows.append([name, dropout])
            for options in ({"num_buckets": 1}, {}):
                batches = some_batches(lengths, batch_size, count, **options)
                tokens = sum(int(batch.lengths.sum()) for batch in batches)
                ways = [partial(train_on, batches, run, encoder) for run in (with_mask, run_layers)]
                theirs, ours = race(*ways, rounds=9)
                rows[-1] += [
                    f"{tokens / theirs:,.0f}",
                    f"{tokens / ours:,.0f} ({theirs / ours:.2f}×)",
                ]
    header = ["shuffled: torch", "run_layers", "bucketed: torch", "run_layers"]
    publish("encoder", ["batch", "dropout", *header], rows)


def call_costs():
    """Print the time with other values of `attention.CALL_COST`, over that with today's."""
    costs = [attention.CALL_COST * factor for factor in (1, 1 / 16, 1 / 4, 4, 16)]
    encoder = make_encoder(0.0)
    for name, lengths, batch_size, count in corpora_and_batches():
        step = partial(train_on, some_batches(lengths, batch_size, count, num_buckets=1))
        ways = [mock.patch.object(attention, "CALL_COST", cost)(step) for cost in costs]
        times = race(*(partial(way, run_layers, encoder) for way in ways), rounds=5)
        print(name, {cost: f"{t / times[0]:.2f}" for cost, t in zip(costs, times, strict=True)})


def tagger_by_hand(model, words):
    vectors = model.embed(words.data) * words.mask[..., None]
    vectors = vectors + model.neighbours(vectors.transpose(1, 2)).transpose(1, 2)
    return model.head(with_mask(model.encoder, words.with_data(vectors)).data)


def accuracy():
    training, test = example.load(corpora.DATA / "ud")
    lengths = [len(words) for words, _ in training]
    ways = {
        "shuffled, with torch's mask": ({"num_buckets": 1}, tagger_by_hand),
        "bucketed, with torch's mask": ({}, tagger_by_hand),
        "shuffled, with `run_layers`": ({"num_buckets": 1}, run_layers),
    }
    results = {way: [] for way in ways}
    for seed in range(SEEDS):
        for way, (options, run) in ways.items():
            sampler = BucketSampler(lengths, 32, seed=seed, **options)
            began = time.perf_counter()
            *_, model = example.train(training, seed=seed, sampler=sampler, run=run)
            seconds = time.perf_counter() - began
            results[way].append((example.accuracy(model, test), seconds))
    rows = []
    for way, trials in results.items():
        accuracies, times = np.array(trials).T
        spread = f"{accuracies.mean():.2%} ± {100 * accuracies.std(ddof=1):.2f}"
        rows.append([way, spread, f"{np.median(times):.1f} s"])
    publish("accuracy-encoder", ["batches", "test accuracy", "median training time"], rows)


if __name__ == "__main__":
    for part in (speed, call_costs, accuracy):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
