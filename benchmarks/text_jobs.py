"""Text jobs that spend little of their time in a recurrent layer over whole sequences."""

import math
from functools import partial

import numpy as np
import torch
from tagger import read_sentences
from torch import nn
from torch.nn import functional

from benchmarks.corpora import DATA
from benchmarks.script import (
    Job,
    Script,
    mask_by_hand,
    our_loading,
    pad_by_hand,
    run_packed,
    usual_loading,
)
from seqbatch import PadCollator, masked_loss, run_layers, run_rnn, speed_up_rnns

WORDS = 20_000
VOCABULARY = 6_000  # holds the words of the sentences that the encoder tags
TAGS = 18  # UD's 17, and 0 for the start
IGNORED = -100

our_cross_entropy = partial(masked_loss, functional.cross_entropy)


def numbered_sentences(count):
    """The words and tags of UD's first sentences, as numbers after a 0 that marks the start."""
    words, tags = {}, {}
    return [
        (
            np.array([0] + [words.setdefault(word, len(words) + 1) for word, _ in sentence]),
            np.array([0] + [tags.setdefault(tag, len(tags) + 1) for _, tag in sentence]),
        )
        for sentence in read_sentences(DATA / "ud" / "dev.tsv")[:count]
    ]


def cross_entropy_by_hand(scores, targets):
    return functional.cross_entropy(scores.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)


class AttentionDecoder(nn.Module):
    """From words to tags: a BiGRU encodes, and a GRU that is fed its attention's result decodes."""

    def __init__(self, with_unpack=False):
        super().__init__()
        self.with_unpack = with_unpack
        self.embed_word = nn.Embedding(WORDS, 128)
        self.embed_tag = nn.Embedding(TAGS, 128)
        self.encoder = nn.GRU(128, 128, bidirectional=True)
        self.decoder = nn.GRU(128 + 256, 256, batch_first=True)
        self.head = nn.Linear(512, TAGS)

    def forward(self, inputs):
        (words, lengths, *_), (earlier_tags, *_) = inputs
        memory = run_packed(self.encoder, self.embed_word(words), lengths, self.with_unpack)[0]
        is_padding = ~mask_by_hand(lengths, memory)[:, None]
        context = memory.new_zeros(len(memory), 1, 256)
        state = None
        outputs = []
        for tag in self.embed_tag(earlier_tags).split(1, dim=1):
            query, state = self.decoder(torch.cat([tag, context], dim=-1), state)
            scores = (query @ memory.transpose(1, 2)).masked_fill(is_padding, -math.inf)
            context = scores.softmax(dim=-1) @ memory
            outputs.append(torch.cat([query, context], dim=-1))
        return self.head(torch.cat(outputs, dim=1))


def pad_translations_by_hand(samples):
    inputs, tags = zip(*samples, strict=True)
    return [pad_by_hand(part) for part in zip(*inputs, strict=True)], pad_by_hand(tags, IGNORED)[0]


def attention_decoder():
    dataset = [((words[1:], tags[:-1]), tags[1:]) for words, tags in numbered_sentences(1024)]
    usual = usual_loading(dataset, 32, pad_translations_by_hand)
    model = speed_up_rnns(AttentionDecoder(with_unpack=True))
    changes = "our loader, `speed_up_rnns`, `unpack`, `masked_loss`"
    return Job(
        "attention decoder",
        Script(AttentionDecoder(), cross_entropy_by_hand, *usual),
        {changes: Script(model, our_cross_entropy, *our_loading(dataset, 32))},
    )


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 256)
        self.lstm = nn.LSTM(256, 256, batch_first=True)
        self.head = nn.Linear(256, WORDS)

    def forward(self, words):
        return self.head(self.lstm(self.embed(words))[0])


class OurLanguageModel(LanguageModel):
    def forward(self, words):
        output, _ = run_rnn(self.lstm, words.with_data(self.embed(words.data)))
        return self.head(output.data)


def pad_next_words_by_hand(samples):
    words, next_words = zip(*samples, strict=True)
    return pad_by_hand(words).data, pad_by_hand(next_words, IGNORED).data


def language_model():
    dataset = [(words[:-1], words[1:]) for words, _ in numbered_sentences(512)]
    usual = usual_loading(dataset, 32, pad_next_words_by_hand)
    ours = Script(OurLanguageModel(), our_cross_entropy, *our_loading(dataset, 32))
    return Job(
        "language model",
        Script(LanguageModel(), cross_entropy_by_hand, *usual),
        {"our loader, `run_rnn`, `masked_loss`": ours},
    )


class EncoderTagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 128)
        self.positions = nn.Parameter(torch.randn(512, 128))
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(128, TAGS)

    def forward(self, words, is_padding=None):
        vectors = self.embed(words) + self.positions[: words.size(1)]
        return self.head(self.encoder(vectors, src_key_padding_mask=is_padding))


class WithMask(nn.Module):
    def __init__(self):
        super().__init__()
        self.tagger = EncoderTagger()

    def forward(self, words):
        return self.tagger(words.data, ~mask_by_hand(words.lengths, words.data))


class WithRunLayers(WithMask):
    def forward(self, words):
        return run_layers(self.tagger, words).data


def pad_words_and_tags_by_hand(samples):
    words, tags = zip(*samples, strict=True)
    return pad_by_hand(words), pad_by_hand(tags, IGNORED).data


def transformer_encoder():
    dataset = [(words[1:], tags[1:]) for words, tags in numbered_sentences(1024)]
    usual = usual_loading(dataset, 32, pad_words_and_tags_by_hand)
    shuffled = usual_loading(dataset, 32, PadCollator())
    return Job(
        "Transformer encoder",
        Script(WithMask(), cross_entropy_by_hand, *usual),
        {
            "`run_layers`, `masked_loss`; still shuffled": Script(
                WithRunLayers(), our_cross_entropy, *shuffled
            ),
            "our loader, `run_layers`, `masked_loss`": Script(
                WithRunLayers(), our_cross_entropy, *our_loading(dataset, 32)
            ),
        },
    )
