"""An epoch of a BiLSTM(64) on FSDD: seqbatch against shuffling or grouping, with packing."""

from itertools import count

import digits
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.collating import by_hand
from benchmarks.corpora import DATA
from benchmarks.harness import publish, race
from benchmarks.recurrent import run_packed
from seqbatch import BucketSampler, PadCollator, Padded


class PackedClassifier(digits.Classifier):
    def forward(self, batch):
        return self.head(run_packed(self.lstm, batch).sum(dim=1) / batch.lengths[:, None])


def collate_by_hand(samples):
    features, labels = zip(*samples, strict=True)
    return Padded(*by_hand(features)), torch.tensor(labels)


def epoch_of(model, dataset, next_batches, collate_fn):
    optimizer, seeds = torch.optim.Adam(model.parameters()), count()

    def run():
        batches = next_batches(next(seeds))
        for features, labels in DataLoader(dataset, batch_sampler=batches, collate_fn=collate_fn):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()

    return run


def main():
    dataset = [sample for part in digits.load(DATA / "fsdd") for sample in part]
    lengths = [len(features) for features, _ in dataset]
    sampler = BucketSampler(lengths, 32)
    theirs = {
        "shuffled and packed": lambda seed: peers.shuffled(len(lengths), 32, seed),
        "length-grouped and packed": lambda seed: peers.length_grouped(lengths, 32, seed),
    }
    times = race(
        *(epoch_of(PackedClassifier(), dataset, draw, collate_by_hand) for draw in theirs.values()),
        epoch_of(digits.Classifier(), dataset, lambda _: sampler, PadCollator()),
    )
    named = zip([*theirs, "seqbatch"], times, strict=True)
    rows = [[name, f"{seconds:.2f} s", f"{seconds / times[-1]:.1f}×"] for name, seconds in named]
    publish("training", ["batches", "epoch", "over seqbatch"], rows)


if __name__ == "__main__":
    main()
