"""Whether epochs stay within `find_budget`'s memory, by the resident size that Linux reports.

python -m benchmarks.memory [WORD ...]

With words, only the models that have one in their name are run, and the docs stay as they are.
"""

import ctypes
import re
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from benchmarks import corpora
from benchmarks.harness import publish
from seqbatch import BucketSampler, PadCollator, masked_loss, masked_mean, run_rnn
from seqbatch.bench import find_budget

MIB = 2**20
MEMORY = 256 * MIB
SAMPLES = 400
WORDS = 1000
M_MMAP_THRESHOLD = -3
LIBC = ctypes.CDLL(None)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_of(step, batch):
    LIBC.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    step(batch)
    return resident("VmHWM") - before


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, words):
        steps = self.encoder(self.embed(words.data), src_key_padding_mask=words.padding_mask)
        return masked_mean(words.with_data(steps)).square().mean()


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 32)
        self.lstm = nn.LSTM(32, 32, batch_first=True)
        self.head = nn.Linear(32, 10_000)

    def forward(self, words):
        scores = self.head(self.lstm(self.embed(words.data))[0])
        return masked_loss(nn.functional.cross_entropy, scores, words)


class Native(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 32)
        self.lstm = nn.LSTM(32, 128, num_layers=2, bidirectional=True)

    def forward(self, words):
        steps, _ = run_rnn(self.lstm, words.with_data(self.embed(words.data)), route="native")
        return masked_mean(steps).square().mean()


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 64)
        self.transformer = nn.Transformer(64, 4, 2, 2, 256, batch_first=True)
        self.head = nn.Linear(64, WORDS)

    def forward(self, pair):
        source, target = pair
        width = target.data.shape[1]
        steps = self.transformer(
            self.embed(source.data),
            self.embed(target.data),
            tgt_mask=torch.ones(width, width, dtype=torch.bool).triu(1),
            src_key_padding_mask=source.padding_mask,
            memory_key_padding_mask=source.padding_mask,
        )
        return masked_loss(nn.functional.cross_entropy, self.head(steps), target)


class Training:
    def __init__(self, model):
        self.model = model
        self.optimizer = torch.optim.Adam(model.parameters())
        self.steps = 0

    def __call__(self, batch):
        self.steps += 1
        self.optimizer.zero_grad()
        self.model(batch).backward()
        self.optimizer.step()


def random_words(lengths):
    rng = np.random.default_rng(0)
    if lengths.ndim == 1:
        return [rng.integers(WORDS, size=length) for length in lengths]
    return [tuple(rng.integers(WORDS, size=length) for length in pair) for pair in lengths]


def epochs(name, model, lengths):
    dataset = random_words(lengths)
    step = Training(model)
    budget = find_budget(dataset, step, memory=MEMORY, lengths=lengths)
    print(budget)
    search_steps = step.steps
    sampler = BucketSampler(lengths, max_tokens=budget.max_tokens, cost=budget.cost)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
    peak = max(peak_of(step, batch) for _ in range(3) for batch in loader)
    return [name, search_steps, f"{budget.peak_memory / MEMORY:.0%}", f"{peak / MEMORY:.0%}"]


def against_plain_cap(lengths):
    """The best plain cap is the greatest whose batches of the longest samples fit."""
    step = Training(Encoder())
    budget = find_budget(random_words(lengths), step, memory=MEMORY, lengths=lengths)
    longest = int(lengths.max())
    count = 1
    while peak_of(step, PadCollator()(random_words(np.full(count + 1, longest)))) <= MEMORY:
        count += 1
    cap = (count + 1) * longest - 1
    while (
        peak_of(step, PadCollator()(random_words(np.full(count + 1, cap // (count + 1))))) > MEMORY
    ):
        cap -= 16
    plain = len(BucketSampler(lengths, max_tokens=max(cap, count * longest)))
    ours = len(BucketSampler(lengths, max_tokens=budget.max_tokens, cost=budget.cost))
    header = ["the best plain `max_tokens`", "`find_budget`", "ratio"]
    publish("memory-steps", header, [[f"{plain:,}", f"{ours:,}", f"{ours / plain:.2f}"]])


def main():
    LIBC.mallopt(M_MMAP_THRESHOLD, 2**14)  # so that freed tensors go back to the system at once
    rng = np.random.default_rng(0)
    reviews = np.minimum(corpora.shared()["IMDB"], 1024)
    some_reviews = rng.choice(reviews, SAMPLES)
    jobs = {
        "an encoder with dropout, on IMDB": (Encoder, some_reviews),
        "an LSTM with 10,000 outputs, on IMDB": (LanguageModel, some_reviews),
        "a BiLSTM on the native route, on IMDB": (Native, reviews[: 10 * SAMPLES]),
        "an encoder-decoder, on GSM8K's pairs": (
            EncoderDecoder,
            rng.choice(corpora.table("GSM8K"), SAMPLES),
        ),
    }
    words = sys.argv[1:]
    rows = [
        epochs(name, kind(), lengths)
        for name, (kind, lengths) in jobs.items()
        if not words or any(word in name for word in words)
    ]
    header = ["model", "steps to find it", "its `peak_memory`", "the heaviest step of three epochs"]
    publish("some memory" if words else "memory", header, rows)
    if not words:
        against_plain_cap(reviews)


if __name__ == "__main__":
    main()
