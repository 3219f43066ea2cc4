"""Tag parts of speech with a Transformer encoder that knows nothing of padding.

    python examples/encoder.py FOLDER

FOLDER is as for tagger.py.
"""

import argparse

import tagger
import torch
from torch import nn
from torch.utils.data import DataLoader

from seqbatch import BucketSampler, PadCollator, UnbiasedLoss, map_batches, run_layers

TAGS = 18  # UD's 17, which count from 1


class Tagger(nn.Module):
    """It is written for plain tensors, and knows nothing of padding."""

    def __init__(self, words, width=64):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.neighbours = nn.Conv1d(width, width, 3, padding=1)  # in place of positions
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, TAGS)

    def forward(self, words):
        vectors = self.embed(words)
        vectors = vectors + self.neighbours(vectors.transpose(1, 2)).transpose(1, 2)
        return self.head(self.encoder(vectors))


def load(folder):
    """Training and test lists of (words, tags)."""
    return [[(one["words"], one["tags"]) for one in part] for part in tagger.load(folder)]


def train(training, epochs=6, seed=0, sampler=None, run=run_layers, criterion=None):
    """Yield the model after each epoch."""
    torch.manual_seed(seed)
    sampler = sampler or BucketSampler.from_dataset(training, batch_size=32, seed=seed)
    loader = DataLoader(training, batch_sampler=sampler, collate_fn=PadCollator())
    model = Tagger(1 + max(max(words) for words, _ in training))
    criterion = criterion or UnbiasedLoss(nn.CrossEntropyLoss())
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
    for _ in range(epochs):
        model.train()
        for words, tags in loader:
            optimizer.zero_grad()
            criterion(run(model, words), tags).backward()
            optimizer.step()
            schedule.step()
        yield model.eval()


def accuracy(model, test):
    def are_right(batch):
        words, tags = batch
        return tags.with_data(run_layers(model, words).data.argmax(dim=-1) == tags.data)

    return torch.cat(map_batches(are_right, test, batch_size=128)).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    training, test = load(args.folder)
    for epoch, model in enumerate(train(training, args.epochs)):
        print(f"epoch {epoch}: test accuracy {accuracy(model, test):.1%}")
