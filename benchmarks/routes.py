"""How well "auto" chooses its route, and the fit of PACKING_COSTS in seqbatch/_nn/rnn/choose.py.

python -m benchmarks.routes [large] [small]
"""

import sys
import time
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn

from benchmarks.harness import publish, race
from benchmarks.recurrent import KINDS, build, gradient_for, step
from seqbatch import Padded
from seqbatch._nn.rnn.choose import PACKING_COSTS, ROUTES, choose, padding_is_cheaper
from seqbatch._nn.rnn.route import Call

GRID = list(product((16, 96, 512), (12, 48, 200), (0.05, 0.45, 0.85)))
# Rows and steps, and the module's width.
SMALL = list(product([(1, 1), (32, 1), (1, 16), (4, 4), (3, 32), (1, 100)], (32, 128, 256, 512)))
FIXED = (0, 1e5, 2e5, 5e5, 1e6, 2e6, 5e6)
CANDIDATES = list(product(FIXED, FIXED, (0, 5, 10, 20, 50, 100)))


def measure(kind, training, width, steps, padding):
    """The time of "auto" over the fastest route's; and that of each candidate's choice, were
    there no native route."""
    lengths = (steps * torch.linspace(0, 1, 32) ** (padding / (1 - padding))).ceil().clamp(min=1)
    batch = Padded.from_lengths(torch.randn(32, steps, width), lengths[torch.randperm(32)])
    rnn = kind(width, width)
    calls = {route: partial(step, rnn, batch, training, route) for route in ROUTES}
    began = time.perf_counter()
    race(*calls.values(), rounds=1)
    rounds = int(np.clip(2 / (time.perf_counter() - began), 2, 25))
    times = dict(zip(calls, race(*calls.values(), rounds=rounds), strict=True))
    gradient_for.cache_clear()
    with torch.set_grad_enabled(training):
        call = Call(rnn, batch.data, batch.lengths, None, True)
        taken = choose(call, "auto")
        dense = np.array([padding_is_cheaper(call, costs) for costs in CANDIDATES])
    without = np.where(dense, times["dense"], times["packed"]) / min(
        times["dense"], times["packed"]
    )
    return times[taken] / min(times.values()), taken == "native", without


def summary(ratios):
    return f"{(ratios <= 1.15).sum()} of {len(ratios)}; worst {ratios.max():.2f}×"


def measure_small(kind, training, shape, width):
    """The time of the route that "auto" takes over the fastest route's, and whether it is ours."""
    rows, steps = shape
    rnn, batch = build(kind, rows, steps, steps, width, width, 1, 1)
    calls = [partial(step, rnn, batch, training, route) for route in ROUTES]
    times = dict(zip(ROUTES, race(*calls, rounds=2048 // width), strict=True))
    with torch.set_grad_enabled(training):
        taken = choose(Call(rnn, batch.data, batch.lengths, None, True), "auto")
    return times[taken] / min(times.values()), taken == "native"


def small():
    table = []
    for threads, kind in product((1, 2), KINDS):
        torch.set_num_threads(threads)
        points = [measure_small(kind, training, *at) for training in (True, False) for at in SMALL]
        ratios, native = map(np.array, zip(*points, strict=True))
        table.append([kind.__name__, threads, native.sum(), summary(ratios)])
    publish("routes-small", ["module", "threads", "native", "within 1.15×"], table)


def large():
    table, everywhere = [], []
    for threads, kind in product((1, 2), (nn.LSTM, nn.GRU, nn.RNN)):
        torch.set_num_threads(threads)
        points = [measure(kind, training, *point) for training in (True, False) for point in GRID]
        ratios, native, without = map(np.array, zip(*points, strict=True))
        now = without[:, CANDIDATES.index(PACKING_COSTS)]
        table.append([kind.__name__, threads, native.sum(), summary(ratios), summary(now)])
        everywhere.extend(without)
    header = ["module", "threads", "native", "within 1.15×", "within 1.15×, without Numba"]
    publish("routes", header, table)
    losses = dict(zip(CANDIDATES, np.exp(np.log(everywhere).mean(axis=0)), strict=True))
    best = min(losses, key=losses.get)
    print(f"Mean ratio: {losses[PACKING_COSTS]:.3f} now, and {losses[best]:.3f} with {best}")


if __name__ == "__main__":
    torch.manual_seed(0)
    parts = {"large": large, "small": small}
    for name in sys.argv[1:] or parts:
        parts[name]()
