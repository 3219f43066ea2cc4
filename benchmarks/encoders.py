"""A Transformer encoder under `run_layers`, beside torch's with its mask."""

import sys
from functools import partial
from unittest import mock

import numpy as np
import torch
from tagger import read_sentences
from torch import nn

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import BucketSampler, Pad, run_layers
from seqbatch._nn import attention

WIDTH = 128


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


if __name__ == "__main__":
    for part in (speed, call_costs):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
