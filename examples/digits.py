"""Classify spoken digits with a BiLSTM, on the Free Spoken Digit Dataset.

    python examples/digits.py FOLDER

FOLDER holds {digit}_{speaker}_{take}.wav. Takes 0 to 4 are the test set.
"""

import argparse

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss, map_batches, masked_mean, run_rnn
from seqbatch.audio import MFCCDataset


class Classifier(nn.Module):
    def __init__(self, kind=nn.LSTM):
        super().__init__()
        self.rnn = kind(13, 64, bidirectional=True)
        self.head = nn.Linear(128, 10)

    def forward(self, features):
        output, _ = run_rnn(self.rnn, features)
        return self.head(masked_mean(output))


def load(folder):
    """Training and test lists of (features, digit), standardised by the training set."""
    dataset = MFCCDataset(folder, labels=lambda path: int(path.name[0]))
    training = []
    test = []
    for index, path in enumerate(dataset.paths):
        (test if int(path.stem.rpartition("_")[2]) < 5 else training).append(dataset[index])
    frames = np.concatenate([features for features, _ in training])
    mean = frames.mean(axis=0)
    deviation = frames.std(axis=0)
    return [[((x - mean) / deviation, digit) for x, digit in part] for part in (training, test)]


def train(training, epochs=10, seed=0, kind=Classifier, sampler=None):
    """Yield the model after each epoch."""
    torch.manual_seed(seed)
    sampler = sampler or BucketSampler.from_dataset(training, batch_size=32, seed=seed)
    loader = DataLoader(training, batch_sampler=sampler, collate_fn=PadCollator())
    model = kind()
    # Each clip counts the same, also if you cap the batches by max_tokens.
    criterion = UnbiasedLoss(nn.CrossEntropyLoss())
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
    for _ in range(epochs):
        model.train()
        for features, digits in loader:
            optimizer.zero_grad()
            criterion(model(features), digits).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0 * criterion.scale)
            optimizer.step()
            schedule.step()
        yield model.eval()


def accuracy(model, test):
    are_right = map_batches(lambda batch: model(batch[0]).argmax(dim=1) == batch[1], test)
    return int(sum(are_right)) / len(test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    training, test = load(args.folder)
    for epoch, model in enumerate(train(training, args.epochs)):
        print(f"epoch {epoch}: test accuracy {accuracy(model, test):.1%}")
