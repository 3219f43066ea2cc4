"""An epoch of a bidirectional width-64 model on FSDD, on torch's default threads."""

from itertools import count

import digits
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.data import DataLoader

from benchmarks import peers
from benchmarks.collating import by_hand
from benchmarks.corpora import DATA
from benchmarks.harness import publish, race, without_numba
from seqbatch import BucketSampler, PadCollator, speed_up_rnns


class PackingClassifier(digits.Classifier):
    """The usual recipe, with nothing from seqbatch."""

    def forward(self, batch):
        data, lengths, _ = batch
        packed = pack_padded_sequence(data, lengths, batch_first=True, enforce_sorted=False)
        output, _ = pad_packed_sequence(self.rnn(packed)[0], batch_first=True)
        return self.head(output.sum(dim=1) / lengths[:, None])


def collate_by_hand(samples):
    features, labels = zip(*samples, strict=True)
    return by_hand(features), torch.tensor(labels)


def epoch_of(model, dataset, next_batches, collate_fn):
    optimizer, seeds = torch.optim.Adam(model.parameters()), count()

    def run():
        batches = next_batches(next(seeds))
        for features, labels in DataLoader(dataset, batch_sampler=batches, collate_fn=collate_fn):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(features), labels).backward()
            optimizer.step()

    return run


def recipes(kind, dataset):
    lengths = [len(features) for features, _ in dataset]
    sampler = BucketSampler(lengths, 32)

    def by_torch(model, draw=lambda seed: peers.shuffled(len(lengths), 32, seed)):
        return epoch_of(model, dataset, draw, collate_by_hand)

    def ours(model, collate_fn):
        return epoch_of(model, dataset, lambda _: sampler, collate_fn)

    return {
        "shuffled and packed": by_torch(PackingClassifier(kind)),
        "length-grouped and packed": by_torch(
            PackingClassifier(kind), lambda seed: peers.length_grouped(lengths, 32, seed)
        ),
        "the first, with `speed_up_rnns` alone": by_torch(speed_up_rnns(PackingClassifier(kind))),
        "the first, with `speed_up_rnns` and our loader": ours(
            speed_up_rnns(PackingClassifier(kind)), PadCollator()
        ),
        "our loader and `run_rnn`, without Numba": without_numba(
            ours(digits.Classifier(kind), PadCollator())
        ),
        "our loader and `run_rnn`": ours(digits.Classifier(kind), PadCollator()),
    }


def main():
    dataset = [sample for part in digits.load(DATA / "fsdd") for sample in part]
    columns = []
    for kind in (nn.LSTM, nn.GRU):
        epochs = recipes(kind, dataset)
        times = race(*epochs.values(), rounds=7)
        columns.append([f"{seconds:.2f} s ({times[0] / seconds:.1f}×)" for seconds in times])
    publish("training", ["recipe", "LSTM", "GRU"], zip(epochs, *columns, strict=True))


if __name__ == "__main__":
    main()
