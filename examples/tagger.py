"""Tag parts of speech with a BiLSTM over words and one over their characters, on
Universal Dependencies' English sentences.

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

from seqbatch import BucketSampler, Pad, PadCollator, UnbiasedLoss, last_step, map_batches, run_rnn

# "chars" is ragged: it has a list of characters for each word.
collate = PadCollator({"chars": Pad(axis=(0, 1))})
LONGEST_WORD = 12  # of a web address, only the end is read


class Tagger(nn.Module):
    def __init__(self, samples):
        super().__init__()
        batch = collate(samples)
        sizes = {name: 1 + int(field.data.max()) for name, field in batch.items()}
        self.embed_word = nn.Embedding(sizes["words"], 32)
        self.embed_char = nn.Embedding(sizes["chars"], 24)
        self.speller = nn.LSTM(24, 32, bidirectional=True)
        self.dropout = nn.Dropout(0.3)
        self.lstm = nn.LSTM(32 + 64, 64, bidirectional=True)
        self.head = nn.Linear(128, sizes["tags"])

    def forward(self, batch):
        chars = batch["chars"].inner()  # (all real words, characters)
        spelled, _ = run_rnn(self.speller, chars.with_data(self.embed_char(chars.data)))
        spelled = batch["chars"].regroup(last_step(spelled, bidirectional=True))  # (B, words, 64)
        vectors = torch.cat([self.embed_word(batch["words"].data), spelled.data], dim=-1)
        output, _ = run_rnn(self.lstm, spelled.with_data(self.dropout(vectors)))
        return output.with_data(self.head(output.data))


def read_sentences(path):
    blocks = Path(path).read_text(encoding="utf-8").strip().split("\n\n")
    return [[line.split("\t") for line in block.splitlines()] for block in blocks]


def numbering(values, least):
    """A number from 1 for each value that is seen that often, and 0 for any other."""
    common = [value for value, count in Counter(values).items() if count >= least]
    return Counter({value: number for number, value in enumerate(common, 1)})


def load(folder):
    """Training and test lists of samples."""
    training, test = (read_sentences(Path(folder) / file) for file in ("dev.tsv", "test.tsv"))
    pairs = [pair for sentence in training for pair in sentence]
    words = numbering((word.lower() for word, _ in pairs), least=2)
    chars = numbering((char for word, _ in pairs for char in word), least=2)
    tags = numbering((tag for _, tag in pairs), least=1)

    def sample(sentence):
        return {
            "words": [words[word.lower()] for word, _ in sentence],
            "chars": [[chars[char] for char in word[-LONGEST_WORD:]] for word, _ in sentence],
            "tags": [tags[tag] for _, tag in sentence],
        }

    return [*map(sample, training)], [*map(sample, test)]


def train(training, epochs=10, seed=0, sampler=None, accumulate=1, criterion=None):
    """Yield the model after each epoch."""
    torch.manual_seed(seed)
    sampler = sampler or BucketSampler.from_dataset(training, batch_size=32, seed=seed)
    loader = DataLoader(training, batch_sampler=sampler, collate_fn=collate)
    model = Tagger(training)
    # Each word counts the same, in a batch of short sentences as in a batch of long ones.
    criterion = criterion or UnbiasedLoss(nn.CrossEntropyLoss())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(epochs):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - epoch / epochs)
        model.train()
        for number, batch in enumerate(loader, 1):
            loss = criterion(model(batch), batch["tags"])
            (loss / accumulate).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        yield model.eval()


def accuracy(model, test):
    def are_right(batch):
        return batch["tags"].with_data(model(batch).data.argmax(dim=-1) == batch["tags"].data)

    rows = map_batches(are_right, test, batch_size=128, collate_fn=collate)
    return torch.cat(rows).float().mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    training, test = load(args.folder)
    for epoch, model in enumerate(train(training, args.epochs)):
        print(f"epoch {epoch}: test accuracy {accuracy(model, test):.1%}")
