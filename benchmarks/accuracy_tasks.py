"""The models of accuracy.py that are not among the examples."""

import math
import tempfile

import tagger
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader
from transformers import (
    BertConfig,
    BertForSequenceClassification,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

from benchmarks.encoders import with_mask
from seqbatch import BucketSampler, PadCollator, hf, masked_loss

MAX_TOKENS = 400  # as many words as 32 sentences have


def encoder_with_mask(model, words):
    """The encoder example as it is run without `run_layers`, so that padding costs time."""
    vectors = model.embed(words.data) * words.mask[..., None]
    vectors = vectors + model.neighbours(vectors.transpose(1, 2)).transpose(1, 2)
    return model.head(with_mask(model.encoder, words.with_data(vectors)).data)


def next_words(folder):
    """Training and test lists of (words, next words). One more word begins and ends a sentence."""
    parts = tagger.load(folder)
    edge = 1 + max(max(sample["words"]) for sample in parts[0])
    return [[([edge, *one["words"]], [*one["words"], edge]) for one in part] for part in parts]


class LanguageModel(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed = nn.Embedding(words, 64)
        self.lstm = nn.LSTM(64, 128, batch_first=True)
        self.dropout = nn.Dropout(0.4)
        self.head = nn.Linear(128, words)

    def forward(self, words):
        steps, _ = self.lstm(self.dropout(self.embed(words.data)))
        return self.head(self.dropout(steps))


def train_language_model(training, seed, sampler, criterion, epochs=8):
    torch.manual_seed(seed)
    loader = DataLoader(training, batch_sampler=sampler, collate_fn=PadCollator())
    model = LanguageModel(1 + training[0][0][0])
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
    for _ in range(epochs):
        model.train()
        for words, following in loader:
            optimizer.zero_grad()
            criterion(model(words), following).backward()
            optimizer.step()
            schedule.step()
        yield model.eval()


@torch.no_grad()
def perplexity(model, test):
    sampler = BucketSampler.from_dataset(test, max_tokens=2000, shuffle=False)
    summed = nn.CrossEntropyLoss(reduction="sum")
    loader = DataLoader(test, batch_sampler=sampler, collate_fn=PadCollator())
    total = sum(masked_loss(summed, model(words), following) for words, following in loader)
    return math.exp(total / sum(len(words) for words, _ in test))


def with_adjectives(folder):
    """Sentences, labelled by whether they have an adjective, as most long ones do."""
    training, _ = tagger.load(folder)
    sentences = tagger.read_sentences(folder / "dev.tsv")
    return [
        {"input_ids": sample["words"], "labels": int(any(tag == "ADJ" for _, tag in sentence))}
        for sample, sentence in zip(training, sentences, strict=True)
    ]


class FirstWord(nn.Module):
    """It reads one word, so it cannot see the length that the label is tied to."""

    def __init__(self, words):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(words, 8), nn.Linear(8, 2))

    def forward(self, input_ids, attention_mask, labels):
        logits = self.layers(input_ids[:, 0])
        return {"loss": functional.cross_entropy(logits, labels), "logits": logits}


def small_bert(words):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return BertForSequenceClassification(
        BertConfig(vocab_size=words, intermediate_size=64, **sizes)
    )


def classify_in_a_loop(model, samples, sampler, criterion, epochs=4):
    loader = DataLoader(samples, batch_sampler=sampler, collate_fn=hf.TokenCollator(0))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            criterion(model(**batch)["logits"], batch["labels"]).backward()
            optimizer.step()
            schedule.step()


def classify_under_trainer(model, samples, sampler, is_weighted, epochs=4):
    """With Trainer's default optimizer, schedule and gradient clipping."""
    collator = hf.TokenCollator(0)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(
            folder, num_train_epochs=epochs, learning_rate=0.005, seed=torch.initial_seed(), **quiet
        )
        trainer = Trainer(model, arguments, collator, samples)
        trainer.remove_callback(PrinterCallback)
        if is_weighted:
            hf.batch_by_length(trainer, MAX_TOKENS)
        else:
            loader = DataLoader(samples, batch_sampler=sampler, collate_fn=collator)
            trainer.get_train_dataloader = lambda: loader
        trainer.train()


@torch.no_grad()
def mean_probability(model, samples):
    logits = model.eval()(**hf.TokenCollator(0)(samples))["logits"]
    return logits.softmax(dim=1)[:, 1].mean().item()
