"""A training step of decoders that loop over a cell, with and without `speed_up_rnns`.

python -m benchmarks.decoders [steps] [sizes]
"""

import copy
import math
import sys
from functools import partial
from statistics import median

import torch
from torch import nn
from torch.nn import functional

from benchmarks.harness import matrix_rate, publish, race
from seqbatch import speed_up_rnns

MELS = 80


class TacotronDecoder(nn.Module):
    """Tacotron 2's sizes: a prenet, two cells, attention with a history, and a projection."""

    def __init__(self):
        super().__init__()
        self.prenet = nn.Sequential(nn.Linear(MELS, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
        self.attention_cell = nn.LSTMCell(256 + 512, 1024)
        self.query = nn.Linear(1024, 128, bias=False)
        self.key = nn.Linear(512, 128, bias=False)
        self.location_filters = nn.Conv1d(2, 32, 31, padding=15, bias=False)
        self.location = nn.Linear(32, 128, bias=False)
        self.energy = nn.Linear(128, 1, bias=False)
        self.decoder_cell = nn.LSTMCell(1024 + 512, 1024)
        self.projection = nn.Linear(1024 + 512, MELS)

    def forward(self, memory, is_padding, earlier_frames):
        keys = self.key(memory)
        context = memory.new_zeros(len(memory), 512)
        weights = total = memory.new_zeros(memory.shape[:2])
        first = second = None
        frames = []
        for frame in self.prenet(earlier_frames).unbind(1):
            first = self.attention_cell(torch.cat([frame, context], 1), first)
            history = self.location_filters(torch.stack([weights, total], 1)).transpose(1, 2)
            hidden = self.query(first[0])[:, None] + self.location(history) + keys
            energies = self.energy(hidden.tanh()).squeeze(2)
            weights = energies.masked_fill(is_padding, -math.inf).softmax(1)
            total = total + weights
            context = (weights[:, None] @ memory).squeeze(1)
            second = self.decoder_cell(torch.cat([first[0], context], 1), second)
            frames.append(self.projection(torch.cat([second[0], context], 1)))
        return torch.stack(frames, 1)


class WordDecoder(nn.Module):
    """A cell that is fed its attention's result, and scores for the next word at each step."""

    def __init__(self, width, words):
        super().__init__()
        self.embed = nn.Embedding(words, width // 2)
        self.cell = nn.GRUCell(width // 2 + width, width)
        self.head = nn.Linear(width, words)

    def forward(self, memory, is_padding, earlier_words):
        context = state = memory.new_zeros(len(memory), memory.shape[2])
        scores = []
        for word in self.embed(earlier_words).unbind(1):
            state = self.cell(torch.cat([word, context], 1), state)
            energies = (memory @ state[:, :, None]).squeeze(2)
            weights = energies.masked_fill(is_padding, -math.inf).softmax(1)
            context = (weights[:, None] @ memory).squeeze(1)
            scores.append(self.head(state + context))
        return torch.stack(scores, 1)


def source(rows, longest, width):
    lengths = torch.linspace(0.9 * longest, longest, rows).long()
    return torch.randn(rows, longest, width) / 10, torch.arange(longest) >= lengths[:, None]


def speech(rows, steps=60):
    """A model, and a function from it to its loss."""
    memory = source(rows, 40, 512)
    frames = torch.randn(rows, steps + 1, MELS)
    return (
        TacotronDecoder(),
        lambda model: functional.mse_loss(model(*memory, frames[:, :-1]), frames[:, 1:]),
    )


def text(width, words, rows, steps=30):
    memory = source(rows, 30, width)
    tokens = torch.randint(words, (rows, steps + 1))

    def loss_of(model):
        scores = model(*memory, tokens[:, :-1])
        return functional.cross_entropy(scores.flatten(0, 1), tokens[:, 1:].flatten())

    return WordDecoder(width, words), loss_of


def multiply_adds(model, run):
    """Those of the linear layers and cells in training, where each weight has three products."""
    counts = []

    def count(layer, arguments):
        rows = arguments[0].numel() // arguments[0].shape[-1]
        counts.extend(3 * rows * p.numel() for p in layer.parameters() if p.ndim == 2)

    layers = [one for one in model.modules() if isinstance(one, nn.Linear | nn.RNNCellBase)]
    hooks = [layer.register_forward_pre_hook(count) for layer in layers]
    run()
    for hook in hooks:
        hook.remove()
    return sum(counts)


def compare(model, make_call, **options):
    """The seconds without and with `speed_up_rnns`, and the median of the rounds' own ratios."""
    calls = map(make_call, (model, speed_up_rnns(copy.deepcopy(model))))
    slow, fast = race(*calls, summary=list, **options)
    return median(slow), median(fast), median(a / b for a, b in zip(slow, fast, strict=True))


def training_step(loss_of, model):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()

    return step


DECODERS = [
    ("like Tacotron 2's", 8, speech, 5),
    ("like Tacotron 2's", 32, speech, 3),
    ("a `GRUCell` of 512, with 6,000 outputs", 32, partial(text, 512, 6000), 7),
    ("a `GRUCell` of 256, with 50 outputs", 32, partial(text, 256, 50), 25),
]


def steps():
    table = []
    for name, rows, build, rounds in DECODERS:
        model, loss_of = build(rows)
        torch.testing.assert_close(loss_of(speed_up_rnns(copy.deepcopy(model))), loss_of(model))
        *times, gain = compare(model, partial(training_step, loss_of), rounds=rounds)
        least = multiply_adds(model, partial(loss_of, model)) / matrix_rate()
        cells = [f"{seconds * 1e3:,.0f} ms ({least / seconds:.0%})" for seconds in times]
        table.append([name, rows, *cells, f"{gain:.1f}×"])
    publish("decoders", ["decoder", "rows", "torch", "`speed_up_rnns`", "gain"], table)


LAYERS = [
    *((kind, width) for kind in (nn.LSTMCell, nn.GRUCell) for width in (64, 256, 512, 1024)),
    *((nn.RNNCell, 768), (nn.Linear, 1024), (nn.Linear, 2048)),
]


def loop(rows, training, model):
    """Ten steps of a cell, or of a linear layer that has an idle cell beside it."""
    layer = model[0]
    is_linear = isinstance(layer, nn.Linear)
    data = torch.randn(10, rows, layer.in_features if is_linear else layer.input_size)

    def call():
        layer.zero_grad()
        state = None
        outputs = []
        with torch.set_grad_enabled(training):
            for x in data.requires_grad_().unbind():
                state = layer(x) if is_linear else layer(x, state)
                outputs.append(state[0] if isinstance(state, tuple) else state)
            if training:
                torch.stack(outputs).square().sum().backward()

    return call


def sizes():
    """Each kind of layer alone: its gain in training, and in inference."""
    counts = (1, 4, 16, 32, 64)
    table = []
    for kind, width in LAYERS:
        model = nn.ModuleList([kind(width, width), nn.RNNCell(1, 1)])
        table.append([f"`{kind.__name__}`", f"{width:,}"])
        for rows in counts:
            calls = [partial(loop, rows, training) for training in (True, False)]
            gains = [compare(model, call, rounds=5)[2] for call in calls]
            table[-1].append(", ".join(f"{gain:.1f}×" for gain in gains))
    publish("decoder-sizes", ["layer", "width", "1 row", *(f"{n} rows" for n in counts[1:])], table)


if __name__ == "__main__":
    torch.manual_seed(0)
    for part in (steps, sizes):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
