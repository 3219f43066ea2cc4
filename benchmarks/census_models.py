"""Small models of public architectures, with random weights, and two of our own.

Each entry makes the module, and a function from the lengths to the arguments of `run_layers`.
"""

import sys
from unittest import mock

import torch
import transformers as hf
from torch import nn

from seqbatch import Pad, Padded

# torchaudio's compiled library needs a torch with CUDA, and these models do not use it.
sys.modules["torchaudio._extension"] = mock.MagicMock(_IS_TORCHAUDIO_EXT_AVAILABLE=False)
from speechbrain.lobes.models import ECAPA_TDNN, Xvector  # noqa: E402
from torchaudio import models  # noqa: E402

SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SIZES, "intermediate_size": 256, "vocab_size": 500}
WAVES = {**TEXT, "conv_dim": [32] * 7, "layerdrop": 0.0, "apply_spec_augment": False}


def frames(features, axis=0):
    return lambda lengths: [
        Pad(axis=axis)([torch.randn(n, features).movedim(0, axis) for n in lengths])
    ]


def with_lengths(features):
    return lambda lengths: [*frames(features)(lengths), torch.tensor(lengths)]


def tokens(lengths):
    return [Pad()([torch.randint(3, 500, (n,)) for n in lengths])]


def waves(rate, *channels):
    return lambda lengths: [Pad(axis=-1)([torch.randn(*channels, n * rate) for n in lengths])]


def teacher_forced(lengths):
    [source], [target] = tokens(lengths), tokens([n // 2 for n in lengths])
    return [source, source.with_data(source.mask), target]


def with_mask(lengths):
    [words] = tokens(lengths)
    return [words, words.with_data(words.mask)]


class Decoder(nn.Module):
    """It attends to its input, and loops over a cell until it gives the end token."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(64, 64)
        self.head = nn.Linear(64, 8)

    def forward(self, x):
        self.memory = x
        state = self.cell(x.mean(dim=1))
        scores = []
        has_ended = torch.zeros(len(x), dtype=torch.bool)
        while len(scores) < 30 and not has_ended.all():
            weights = (self.memory @ state[0][..., None]).softmax(dim=1)
            state = self.cell((weights * self.memory).sum(dim=1), state)
            scores.append(self.head(state[0]))
            has_ended = has_ended | (scores[-1].argmax(dim=1) == 0)
        return Padded.from_lengths(torch.stack(scores, dim=1), [len(scores)] * len(x))


class Crf(nn.Module):
    """A BiLSTM, and the logarithm of a linear chain's partition function."""

    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(64, 64, batch_first=True, bidirectional=True)
        self.head = nn.Linear(128, 9)
        self.transitions = nn.Parameter(torch.randn(9, 9))

    def forward(self, x):
        total, *steps = self.head(self.rnn(x)[0]).unbind(1)
        for step in steps:
            total = (total[..., None] + self.transitions).logsumexp(dim=1) + step
        return total.logsumexp(dim=1)


def hifi_gan():
    sizes = {"upsample_rates": [4, 4], "upsample_kernel_sizes": [8, 8], "initializer_range": 0.1}
    config = hf.SpeechT5HifiGanConfig(model_in_dim=40, upsample_initial_channel=32, **sizes)
    return hf.SpeechT5HifiGan(config)


def t5():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 256, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=500, use_cache=False, **sizes))


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2}
    config = hf.GPT2Config(vocab_size=500, use_cache=False, **sizes)
    return hf.GPT2Model(config)


def ecapa():
    sizes = {"attention_channels": 32, "se_channels": 32, "res2net_scale": 4}
    return ECAPA_TDNN.ECAPA_TDNN(40, lin_neurons=32, channels=[64, 64, 64, 64, 192], **sizes)


def conv_tasnet():
    sizes = {"msk_num_feats": 32, "msk_num_hidden_feats": 64, "msk_num_layers": 3}
    return models.ConvTasNet(enc_num_feats=64, msk_num_stacks=1, **sizes)


def squim():
    return models.squim_objective_model(32, 64, 32, 2, 32, 2, "LSTM", 20)


def demucs():
    return models.HDemucs(["one", "other"], audio_channels=1, channels=8, nfft=256, depth=3)


MODELS = {
    "BERT (transformers)": (lambda: hf.BertModel(hf.BertConfig(**TEXT)), with_mask),
    "ConvBERT (transformers)": (
        lambda: hf.ConvBertModel(hf.ConvBertConfig(embedding_size=64, **TEXT)),
        with_mask,
    ),
    "FNet (transformers)": (lambda: hf.FNetModel(hf.FNetConfig(**TEXT)), tokens),
    "GPT-2 (transformers)": (gpt2, tokens),
    "T5, teacher forced (transformers)": (t5, teacher_forced),
    "wav2vec2 (transformers)": (lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**WAVES)), waves(160)),
    "WavLM (transformers)": (lambda: hf.WavLMModel(hf.WavLMConfig(**WAVES)), waves(160)),
    "wav2vec2-Conformer (transformers)": (
        lambda: hf.Wav2Vec2ConformerModel(hf.Wav2Vec2ConformerConfig(**WAVES)),
        waves(160),
    ),
    "HiFi-GAN (transformers)": (hifi_gan, frames(40)),
    "Conformer (torchaudio)": (lambda: models.Conformer(64, 4, 256, 2, 15), with_lengths(64)),
    "ConvTasNet (torchaudio)": (conv_tasnet, waves(40, 1)),
    "DeepSpeech (torchaudio)": (
        lambda: models.DeepSpeech(40, 128),
        lambda lengths: [Pad(axis=1)([torch.randn(1, n, 40) for n in lengths])],
    ),
    "Hybrid Demucs (torchaudio)": (demucs, waves(40, 1)),
    "SQUIM (torchaudio)": (squim, waves(40)),
    "ECAPA-TDNN (SpeechBrain)": (ecapa, frames(40)),
    "x-vector (SpeechBrain)": (
        lambda: Xvector.Xvector(in_channels=40, tdnn_channels=[64] * 5, lin_neurons=32),
        frames(40),
    ),
    "a looping decoder": (Decoder, frames(64)),
    "a BiLSTM with a CRF": (Crf, frames(64)),
}
FULL_SIZE = {
    "a Conformer layer of 512": (lambda: models.Conformer(512, 8, 2048, 1, 31), with_lengths(512)),
    "a BERT layer of 768": (
        lambda: hf.BertModel(hf.BertConfig(num_hidden_layers=1)).encoder.layer[0],
        frames(768),
    ),
}
