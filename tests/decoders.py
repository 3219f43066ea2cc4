"""A small decoder, and what lets the kernel for one step take it."""

import copy

import pytest
import torch
from torch import nn

from seqbatch import speed_up_rnns
from seqbatch._nn.rnn.steps import launch, layers

WIDTH = 32


@pytest.fixture
def kernel_calls(monkeypatch, needs_numba):
    """The kernel takes layers of any size. This lists the mode of each step that it has run."""
    for name in ("_ROWS_WITH_GATES", "_ROWS_WITHOUT_GATES"):
        monkeypatch.setattr(layers, name, [(1, range(1, 65), range(1, 65))])
    monkeypatch.setattr(launch, "_LEAST_PRODUCTS", 1)
    launch._shares.cache_clear()
    for kernel in launch.KERNELS.values():
        assert kernel.why_not() is None
    calls = []
    forward = launch.forward

    def counted(worker, mode, step):
        done = forward(worker, mode, step)
        calls.append(mode)
        return done

    monkeypatch.setattr(launch, "forward", counted)
    yield calls
    launch._shares.cache_clear()


class Decoder(nn.Module):
    """From (rows, steps, WIDTH) to the same, fed its own last result."""

    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH)

    def step(self, x: torch.Tensor, state: torch.Tensor):
        state = self.cell(x, state)
        return self.head(state).relu_(), state

    def forward(self, data):
        result = state = torch.zeros_like(data[:, 0])
        results = []
        for x in data.unbind(1):
            result, state = self.step(x + result, state)
            results.append(result)
        return torch.stack(results, 1)


def batch(rows=3, steps=4):
    return torch.randn(rows, steps, WIDTH)


def assert_as_torchs(run, model=None):
    """`run(model)` and the gradients that it leaves are the same after `speed_up_rnns`."""
    model = Decoder() if model is None else model
    found = []
    for one in (speed_up_rnns(copy.deepcopy(model)), model):
        torch.manual_seed(1)
        found.append([run(one), [weight.grad for weight in one.parameters()]])
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3)
