"""The native kernel beside the other routes: its speed, its growth with length, and its start."""

import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from itertools import product

import torch
from torch import nn

from benchmarks.harness import matrix_rate, publish, race
from seqbatch import Padded, run_rnn

KINDS = (nn.LSTM, nn.GRU)
# Rows, their shortest and longest, and the module's inputs, width, layers and directions.
CASES = [
    (128, 440, 1219, 13, 13, 1, 1),
    (32, 40, 46, 13, 64, 1, 2),
    (32, 4, 40, 100, 128, 2, 2),
    (16, 180, 200, 80, 256, 2, 2),
]
START = """
import time, torch, seqbatch, seqbatch.audio
rnn, labels = torch.nn.LSTM(13, 29), seqbatch.Pad()([[1, 2]])
began = time.perf_counter()
output, _ = seqbatch.run_rnn(rnn, seqbatch.Pad()([seqbatch.audio.mfcc(torch.randn(3000))]))
log_probs = output.with_data(output.data.log_softmax(dim=-1))
seqbatch.masked_loss(torch.nn.CTCLoss(), log_probs, labels).backward()
print(time.perf_counter() - began)
"""
MEMORY = """
import re, sys
from benchmarks.recurrent import *
rnn, short = build(nn.LSTM, 32, 9, 9, 13, 64, 1, 2)
step(rnn, short, True, "native")
batch = build(nn.LSTM, 32, *[int(sys.argv[1])] * 2, 13, 64, 1, 2)[1]
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
before = peak()
step(rnn, batch, sys.argv[2] == "True", "native")
print(peak() - before)
"""


def build(kind, rows, shortest, longest, inputs, width, layers, directions):
    lengths = torch.linspace(shortest, longest, rows).long()[torch.randperm(rows)]
    batch = Padded.from_lengths(torch.randn(rows, longest, inputs), lengths)
    return kind(inputs, width, layers, bidirectional=directions == 2), batch


@cache
def gradient_for(shape):
    return torch.randn(shape)


def step(rnn, batch, training, route):
    rnn.zero_grad()
    with torch.set_grad_enabled(training):
        output = run_rnn(rnn, batch, route=route)[0].data
        if training:
            output.backward(gradient_for(output.shape))


def multiply_adds(rnn, batch, training):
    """The backward pass has two products for each weight, but none for the data's gradient."""
    weights = {name: p.numel() for name, p in rnn.named_parameters() if p.ndim == 2}
    first = sum(count for name, count in weights.items() if name.startswith("weight_ih_l0"))
    return int(batch.lengths.sum()) * (
        sum(weights.values()) * (1 + 2 * training) - first * training
    )


def compare(kind, case, training):
    """The seconds of the kernel and of the faster other route, and the multiply-adds."""
    rnn, batch = build(kind, *case)
    calls = [partial(step, rnn, batch, training, route) for route in ("native", "dense", "packed")]
    other = calls[1 + (race(calls[2], rounds=1) < race(calls[1], rounds=1))]
    small = batch.data.numel() < 50_000
    times = race(calls[0], other, rounds=60 if small else 15, calls=3 if small else 1)
    return *times, multiply_adds(rnn, batch, training)


def describe(rows, shortest, longest, inputs, width, layers, directions):
    extras = ", two layers" * (layers == 2) + ", bidirectional" * (directions == 2)
    steps = f"{shortest}–{longest:,}" if shortest < longest else f"{longest:,}"
    return [f"{rows} of {steps}", f"{inputs} → {width}{extras}"]


def speed():
    results = {}
    rate = 0
    for key in product(KINDS, CASES, (True, False)):
        results[key] = compare(*key)
        rate = max(rate, matrix_rate())

    def cell(ours, theirs, work):
        return f"{theirs / ours:.1f}× ({ours * 1e3:.3g} ms, {work / ours / rate:.0%})"

    for name, training in [("kernel", True), ("kernel-inference", False)]:
        table = [
            [*describe(*case), *(cell(*results[kind, case, training]) for kind in KINDS)]
            for case in CASES
        ]
        publish(name, ["rows and steps", "module", "LSTM", "GRU"], table)


def in_a_new_process(code, *arguments, **variables):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return float(subprocess.check_output(command, env=os.environ | variables))


def growth():
    table = []
    for steps in (500, 5000):
        rnn, batch = build(nn.LSTM, 32, steps, steps, 13, 64, 1, 2)
        table.append([f"{steps:,}"])
        for training in (True, False):
            [seconds] = race(partial(step, rnn, batch, training, "native"))
            memory = in_a_new_process(MEMORY, steps, training)
            table[-1].append(f"{seconds * 1e3:,.0f} ms, {memory:,.0f} MiB")
    publish("kernel-growth", ["steps", "training", "inference"], table)


def start():
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (in_a_new_process(START, NUMBA_CACHE_DIR=cache) for _ in range(4))
    publish(
        "kernel-start", ["compiling", "from the cache"], [[f"{cold:.0f} s", f"{min(warm):.1f} s"]]
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    speed()
    growth()
    start()
