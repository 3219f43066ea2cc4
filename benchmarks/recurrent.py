"""run_rnn against packed and plain padded calls, and how well "auto" chooses its route."""

from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.harness import publish, race
from seqbatch import Padded, run_rnn


def run_packed(rnn, batch):
    packed = pack_padded_sequence(batch.data, batch.lengths, True, enforce_sorted=False)
    return pad_packed_sequence(rnn(packed)[0], batch_first=True)[0]


def long_sequences():
    lengths = torch.linspace(440, 1219, 128).long()[torch.randperm(128)]
    batch = Padded.from_lengths(torch.randn(128, 1219, 13), lengths)
    lstm = nn.LSTM(13, 13, batch_first=True)
    [packed] = race(lambda: run_packed(lstm, batch).square().mean().backward(), rounds=3)
    plain, ours = race(
        lambda: lstm(batch.data)[0].square().mean().backward(),
        lambda: run_rnn(lstm, batch)[0].data.square().mean().backward(),
        rounds=21,
    )
    contenders = {"packed": packed, "padded, which is inexact": plain, "run_rnn": ours}
    rows = [[name, f"{s * 1e3:,.0f} ms", f"{s / ours:.2f}×"] for name, s in contenders.items()]
    publish("recurrent", ["nn.LSTM(13, 13)", "forward and backward", "over run_rnn"], rows)


def call(rnn, batch, training, route):
    with torch.set_grad_enabled(training):
        output = run_rnn(rnn, batch, route=route)[0].data
        if training:
            output.square().sum().backward()


def regret(kind, training, width, steps, padding):
    """The time of "auto" over that of the faster route."""
    lengths = (steps * torch.linspace(0, 1, 32) ** (padding / (1 - padding))).ceil().clamp(min=1)
    batch = Padded.from_lengths(torch.randn(32, steps, width), lengths[torch.randperm(32)])
    rnn = kind(width, width)
    calls = [partial(call, rnn, batch, training, route) for route in ("auto", "packed", "dense")]
    auto, *routes = race(*calls, rounds=5 if width * steps > 10_000 else 25)
    return auto / min(routes)


def routes():
    rows = []
    for kind, training in product((nn.LSTM, nn.GRU, nn.RNN), (True, False)):
        grid = list(product((16, 96, 512), (12, 48, 200), (0.05, 0.45, 0.85)))
        regrets = np.array([regret(kind, training, *point) for point in grid])
        width, steps, padding = grid[regrets.argmax()]
        worst = f"{regrets.max():.2f}× (width {width}, {steps} steps, {padding:.0%} padding)"
        use = "training" if training else "inference"
        within = f"{(regrets <= 1.15).sum()} of {len(grid)}"
        rows.append([f"{kind.__name__}, {use}", f"{np.median(regrets):.2f}×", within, worst])
    publish("routes", ["module", "median", "within 1.15×", "worst"], rows)


if __name__ == "__main__":
    torch.manual_seed(0)
    long_sequences()
    routes()
