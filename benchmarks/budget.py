"""Batches under max_tokens, from the sampler and the stream, against Lhotse's bucketing."""

import numpy as np

from benchmarks import corpora, figures, peers
from benchmarks.harness import publish
from seqbatch import BucketSampler, BucketStream


def summary(lengths, epochs, budget):
    over = sum(len(batch) * lengths[batch].max() > budget for e in epochs for batch in e)
    batches = np.mean([len(epoch) for epoch in epochs])
    padding, repeats = figures.describe(lengths, epochs)
    fill = lengths.sum() / (batches * budget)
    return [f"{batches:,.0f}", f"{fill:.1%}", f"{padding:.1%}", f"{repeats:.1%}", over]


def main():
    rows = []
    for name, lengths in corpora.shared().items():
        budget = corpora.budget(lengths)
        ours = {
            "BucketSampler": BucketSampler(lengths, max_tokens=budget),
            "BucketSampler, 30 buckets": BucketSampler(lengths, max_tokens=budget, num_buckets=30),
            "BucketStream": BucketStream(range(len(lengths)), max_tokens=budget, key=lengths.item),
        }
        epochs = {"Lhotse, 30 buckets": peers.lhotse_epochs(lengths, 3, max_duration=budget)}
        epochs |= {label: [list(sampler) for _ in range(3)] for label, sampler in ours.items()}
        for place, (label, found) in enumerate(epochs.items()):
            rows.append(["" if place else name, label, *summary(lengths, found, budget)])
    header = ["lengths", "sampler", "batches", "real data", "padding", "repeat rate", "over"]
    publish("budget", header, rows)


if __name__ == "__main__":
    main()
