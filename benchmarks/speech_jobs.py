"""Speech jobs, as people write them with torch alone, and on seqbatch."""

from functools import partial

import digits
import numpy as np
import python_speech_features
import soundfile
import soxr
import torch
from torch import nn
from torch.nn import functional

from benchmarks import peers
from benchmarks.corpora import DATA
from benchmarks.decoders import MELS, TacotronDecoder
from benchmarks.harness import without_numba
from benchmarks.script import (
    Job,
    Script,
    mask_by_hand,
    our_loading,
    pad_both_by_hand,
    pad_by_hand,
    run_packed,
    usual_loading,
)
from seqbatch import masked_loss, run_layers, run_rnn, speed_up_rnns
from seqbatch.audio import MFCCDataset

RATE = 16_000
CLASSES = 29  # the blank, 26 letters, the space and the apostrophe
LETTERS_PER_SECOND = 15
DECODER_STEPS_PER_SECOND = 8  # a tenth of Tacotron 2's, so that an epoch takes seconds


def record(folder):
    """Each of the 32 LJ Speech clips at four speeds, as 16-bit WAV: clean, and with noise."""
    rng = np.random.default_rng(0)
    for kind in ("clean", "noisy"):
        (folder / kind).mkdir()
    for path in sorted((DATA / "ljspeech").iterdir()):
        signal, rate = soundfile.read(path)
        for speed in (0.94, 0.98, 1.02, 1.06):
            clean = 0.9 * soxr.resample(signal, rate * speed, RATE)
            name = f"{path.stem}-{speed}.wav"
            soundfile.write(folder / "clean" / name, clean, RATE)
            soundfile.write(folder / "noisy" / name, clean + rng.normal(0, 0.01, len(clean)), RATE)


def read_features(path):
    return python_speech_features.mfcc(*soundfile.read(path)).astype(np.float32)


class UsualDataset(torch.utils.data.Dataset):
    """A file's features, and `target_of(index)`."""

    def __init__(self, paths, target_of):
        self.paths = paths
        self.target_of = target_of

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return read_features(self.paths[index]), self.target_of(index)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(13, 13, batch_first=True)

    def forward(self, noisy):
        return self.lstm(noisy[0])[0]


class OurDenoiser(Denoiser):
    def forward(self, noisy):
        return run_rnn(self.lstm, noisy)[0]


def squared_error_by_hand(prediction, clean):
    data, lengths = clean
    mask = mask_by_hand(lengths, data)
    return ((prediction - data).square() * mask[..., None]).sum() / (mask.sum() * data.shape[2])


def denoising(folder):
    ours = MFCCDataset(folder / "noisy", targets=folder / "clean")
    clean = [folder / "clean" / path.name for path in ours.paths]
    usual = UsualDataset(ours.paths, lambda index: read_features(clean[index]))
    our_loss = partial(masked_loss, functional.mse_loss)
    return Job(
        "denoising",
        Script(Denoiser(), squared_error_by_hand, *usual_loading(usual, 32)),
        {
            "our loader, `run_rnn`, `masked_loss`": Script(
                OurDenoiser(), our_loss, *our_loading(ours, 32)
            )
        },
    )


class Recogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(13, 64, num_layers=2, bidirectional=True)
        self.head = nn.Linear(128, CLASSES)

    def forward(self, features):
        output, lengths = run_packed(self.lstm, *features)
        return self.head(output).log_softmax(dim=-1), lengths


class OurRecogniser(Recogniser):
    def forward(self, features):
        output = run_packed(self.lstm, features.data, features.lengths, with_unpack=True)
        return output.with_data(self.head(output.data).log_softmax(dim=-1))


class ConvolutionalRecogniser(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(13, 256, 5, stride=2), nn.ReLU(), nn.Conv1d(256, 256, 5), nn.ReLU()
        )
        self.lstm = nn.LSTM(256, 256, bidirectional=True)
        self.head = nn.Linear(512, CLASSES)

    def forward(self, features):
        data, lengths = features
        hidden = self.front(data.transpose(1, 2)).transpose(1, 2)
        output, lengths = run_packed(self.lstm, hidden, (lengths - 5) // 2 + 1 - 4)
        return self.head(output).log_softmax(dim=-1), lengths


class OurConvolutionalRecogniser(ConvolutionalRecogniser):
    def forward(self, features):
        hidden = run_layers(self.front, features.transpose(1, 2)).transpose(1, 2)
        output, _ = run_rnn(self.lstm, hidden)
        return output.with_data(self.head(output.data).log_softmax(dim=-1))


def ctc_by_hand(prediction, labels):
    log_probs, lengths = prediction
    return functional.ctc_loss(log_probs.transpose(0, 1), labels[0], lengths, labels[1])


def recognition(folder, name, usual_model, our_model, changes):
    """The transcripts are random letters, as many as speech has."""
    rng = np.random.default_rng(0)
    seconds = MFCCDataset(folder / "clean").durations
    texts = [rng.integers(1, CLASSES, int(LETTERS_PER_SECOND * each)) for each in seconds]
    ours = MFCCDataset(folder / "clean", labels=texts)
    usual = UsualDataset(ours.paths, texts.__getitem__)
    return Job(
        name,
        Script(usual_model, ctc_by_hand, *usual_loading(usual, 16)),
        {changes: Script(our_model, partial(masked_loss, nn.CTCLoss()), *our_loading(ours, 16))},
    )


def small_recogniser(folder):
    changes = "our loader, `speed_up_rnns`, `unpack`, `masked_loss`"
    return recognition(
        folder, "BiLSTM with CTC", Recogniser(), speed_up_rnns(OurRecogniser()), changes
    )


def convolutional_recogniser(folder):
    models = ConvolutionalRecogniser(), OurConvolutionalRecogniser()
    changes = "our loader, `run_layers`, `run_rnn`, `masked_loss`"
    return recognition(folder, "convolutions before a BiLSTM", *models, changes)


class Synthesiser(nn.Module):
    """From letters and the frames so far to the next frames."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(CLASSES, 512)
        self.decoder = TacotronDecoder()

    def forward(self, inputs):
        (letters, lengths, *_), (earlier_frames, *_) = inputs
        return self.decoder(self.embed(letters), ~mask_by_hand(lengths, letters), earlier_frames)


def pad_inputs_and_frames_by_hand(samples):
    inputs, frames = zip(*samples, strict=True)
    return pad_both_by_hand(inputs), pad_by_hand(frames)


def synthesis():
    """Random letters and frames, in the numbers that each LJ Speech clip's duration gives."""
    dataset = []
    for path in sorted((DATA / "ljspeech").iterdir()):
        seconds = soundfile.info(path).duration
        letters = torch.randint(1, CLASSES, (int(LETTERS_PER_SECOND * seconds),))
        frames = torch.randn(1 + int(DECODER_STEPS_PER_SECOND * seconds), MELS)
        dataset.append(((letters, frames[:-1]), frames[1:]))
    usual = usual_loading(dataset, 8, pad_inputs_and_frames_by_hand)
    our_loss = partial(masked_loss, functional.mse_loss)
    ours = Script(speed_up_rnns(Synthesiser()), our_loss, *our_loading(dataset, 8))
    return Job(
        "decoder like Tacotron 2's",
        Script(Synthesiser(), squared_error_by_hand, *usual),
        {"our loader, `speed_up_rnns`, `masked_loss`": ours},
    )


class PackingClassifier(digits.Classifier):
    def __init__(self, kind, with_unpack=False):
        super().__init__(kind)
        self.with_unpack = with_unpack

    def forward(self, features):
        data, lengths = features
        output = run_packed(self.rnn, data, lengths, self.with_unpack)[0]
        return self.head(output.sum(dim=1) / lengths.to(output.device, non_blocking=True)[:, None])


class ClassifierWithoutNumba(digits.Classifier):
    forward = without_numba(digits.Classifier.forward)


def pad_and_label_by_hand(samples):
    features, labels = zip(*samples, strict=True)
    return pad_by_hand(features), torch.tensor(labels)


def spoken_digits(kind):
    dataset = [sample for part in digits.load(DATA / "fsdd") for sample in part]
    lengths = [len(features) for features, _ in dataset]
    usual = usual_loading(dataset, 32, pad_and_label_by_hand)
    grouped = dataset, peers.length_grouped(lengths, 32, seed=0), pad_and_label_by_hand

    def script(model, loading):
        return Script(model, functional.cross_entropy, *loading)

    changed = {
        "transformers' length grouping, without seqbatch": script(PackingClassifier(kind), grouped),
        "`speed_up_rnns`": script(speed_up_rnns(PackingClassifier(kind)), usual),
        "`speed_up_rnns`, `unpack`": script(
            speed_up_rnns(PackingClassifier(kind, with_unpack=True)), usual
        ),
        "our loader, `run_rnn`, without Numba": script(
            ClassifierWithoutNumba(kind), our_loading(dataset, 32)
        ),
        "our loader, `run_rnn`": script(digits.Classifier(kind), our_loading(dataset, 32)),
    }
    return Job(f"digits, {kind.__name__}", script(PackingClassifier(kind), usual), changed)
