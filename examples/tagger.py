"""Tag parts of speech with a BiLSTM, on Universal Dependencies' English sentences.

    python examples/tagger.py FOLDER

FOLDER holds dev.tsv, to train on, and test.tsv: a word and its tag on each line, and an empty line
after each sentence.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from seqbatch import BucketSampler, PadCollator, masked_loss, run_rnn

CLUES = {  # what the model is told of each word
    "word": str.lower,
    "ending": lambda word: word[-3:].lower(),
    "start": lambda word: word[0],
}


class Tagger(nn.Module):
    def __init__(self, samples):
        super().__init__()
        sizes = {name: 1 + max(max(sample[name]) for sample in samples) for name in samples[0]}
        self.embed = nn.ModuleDict({name: nn.Embedding(sizes[name], 32) for name in CLUES})
        self.dropout = nn.Dropout(0.3)
        self.lstm = nn.LSTM(32 * len(CLUES), 64, bidirectional=True)
        self.head = nn.Linear(128, sizes["tags"])

    def forward(self, batch):
        vectors = torch.cat([self.embed[name](batch[name].data) for name in CLUES], dim=-1)
        output, _ = run_rnn(self.lstm, batch["word"].with_data(self.dropout(vectors)))
        return output.with_data(self.head(output.data))


def read_sentences(path):
    blocks = Path(path).read_text(encoding="utf-8").strip().split("\n\n")
    return [[line.split("\t") for line in block.splitlines()] for block in blocks]


def load(folder):
    """Training and test lists of dicts of integer lists. Rare and unseen values are 0."""
    training, test = (
        [
            {"tags": [tag for _, tag in sentence]}
            | {name: [clue(word) for word, _ in sentence] for name, clue in CLUES.items()}
            for sentence in read_sentences(Path(folder) / file)
        ]
        for file in ("dev.tsv", "test.tsv")
    )
    for name in training[0]:
        counts = Counter(value for sample in training for value in sample[name])
        known = [value for value, count in counts.items() if count > 1 or name == "tags"]
        numbers = {value: number for number, value in enumerate(known, 1)}
        for sample in training + test:
            sample[name] = [numbers.get(value, 0) for value in sample[name]]
    return training, test


def train(training, epochs=10, seed=0, **dial):
    """Yield the model after each epoch."""
    torch.manual_seed(seed)
    sampler = BucketSampler.from_dataset(training, batch_size=32, seed=seed, **dial)
    loader = DataLoader(training, batch_sampler=sampler, collate_fn=PadCollator())
    model = Tagger(training)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # Divide by the mean number of words in a batch. Each batch's own mean would give the words of
    # short sentences more weight, now that they share batches.
    words = sum(len(sample["tags"]) for sample in training) / len(sampler)
    loss_fn = nn.CrossEntropyLoss(reduction="sum")
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - epoch / epochs)
        model.train()
        for batch in loader:
            optimizer.zero_grad()
            (masked_loss(loss_fn, model(batch), batch["tags"]) / words).backward()
            optimizer.step()
        yield model.eval()


@torch.no_grad()
def accuracy(model, test):
    sampler = BucketSampler.from_dataset(test, batch_size=128, shuffle=False)
    right = 0
    for batch in DataLoader(test, batch_sampler=sampler, collate_fn=PadCollator()):
        tags = batch["tags"]
        right += int((model(batch).data.argmax(dim=-1) == tags.data)[tags.mask].sum())
    return right / sum(len(sample["tags"]) for sample in test)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    training, test = load(args.folder)
    for epoch, model in enumerate(train(training, args.epochs)):
        print(f"epoch {epoch}: test accuracy {accuracy(model, test):.1%}")
