"""Classify spoken digits with convolutions, a BiLSTM and attention. Padding changes no answer.

    python examples/digits_attention.py FOLDER

FOLDER is as for digits.py.
"""

import argparse

import digits
import torch
from torch import nn

from seqbatch import check_padding, masked_max, masked_softmax, run_layers, run_rnn


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            *(nn.Conv1d(13, 64, 5, padding=2), nn.BatchNorm1d(64), nn.ReLU()),
            *(nn.Conv1d(64, 64, 3, stride=2, padding=1), nn.GroupNorm(8, 64), nn.ReLU()),
        )
        self.lstm = nn.LSTM(64, 48, bidirectional=True)
        self.score = nn.Linear(96, 1)
        self.head = nn.Linear(2 * 96, 10)

    def forward(self, features):
        shorter = run_layers(self.front, features.transpose(1, 2)).transpose(1, 2)
        steps, _ = run_rnn(self.lstm, shorter)
        weights = masked_softmax(run_layers(self.score, steps))
        attended = (weights.data * steps.data).sum(dim=1)
        return self.head(torch.cat([attended, masked_max(steps)], dim=-1))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()
    training, test = digits.load(args.folder)
    for epoch, model in enumerate(digits.train(training, args.epochs, kind=Classifier)):
        print(f"epoch {epoch}: test accuracy {digits.accuracy(model, test):.1%}")
    print(check_padding(model, [features for features, _ in test[::40]]))
