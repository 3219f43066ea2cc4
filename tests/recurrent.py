"""The plain twin of every recurrent route: torch's module on each sequence alone."""

import copy
import math
from dataclasses import dataclass
from functools import partial

import torch
from hypothesis import strategies as st
from torch import nn

from seqbatch import Pad, run_rnn

KINDS = {
    "lstm": nn.LSTM,
    "projected": partial(nn.LSTM, proj_size=1),
    "gru": nn.GRU,
    "tanh": nn.RNN,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}


@dataclass
class Case:
    kind: str
    lengths: list
    inputs: int = 3
    hidden: int = 4
    layers: int = 1
    bidirectional: bool = False
    batch_first: bool = False
    bias: bool = True
    given_state: bool = False
    side: str = "right"
    pad_value: float = math.nan
    strided: bool = False
    loss_on: str = "all"  # or the "output" alone, or the "last" part of the state alone
    frozen: str = ""  # "data" or "weights" need no gradient
    weights: str = "contiguous"  # or another of the LAYOUTS

    def module(self):
        hidden = self.hidden + (self.kind == "projected")
        options = {name: getattr(self, name) for name in ("bidirectional", "batch_first", "bias")}
        return KINDS[self.kind](self.inputs, hidden, self.layers, **options)


def cases(kinds=tuple(KINDS), most_rows=4):
    sizes = st.sampled_from([1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33])  # around each vector width
    flags = ("bidirectional", "batch_first", "bias", "given_state", "strided")
    return st.builds(
        Case,
        st.sampled_from(kinds),
        st.lists(st.integers(0, 6), min_size=1, max_size=most_rows),
        inputs=sizes,
        hidden=sizes,
        layers=st.integers(1, 3),
        side=st.sampled_from(["right", "left"]),
        pad_value=st.sampled_from([0, math.nan, 1e30]),
        loss_on=st.sampled_from(["all", "output", "last"]),
        frozen=st.sampled_from(["", "", "data", "weights"]),
        weights=st.sampled_from(list(LAYOUTS)),
        **dict.fromkeys(flags, st.booleans()),
    )


def batch_of(lengths, features=3, **options):
    return Pad(**options)([torch.randn(length, features) for length in lengths])


def as_tuple(state):
    return state if isinstance(state, tuple) else (state,)


def run_each_alone(rnn, rows, state):
    outputs, finals = [], []
    for index, row in enumerate(rows):
        own = tuple(part[:, index].contiguous() for part in state)
        output = row.new_zeros(0, own[0].shape[1] * (1 + rnn.bidirectional))
        if len(row):
            output, own = rnn(row, own if len(own) == 2 else own[0])
        outputs.append(output)
        finals.append(as_tuple(own))
    return outputs, [torch.stack(parts, dim=1) for parts in zip(*finals, strict=True)]


def gradients(results, inputs):
    loss = sum((part * part.detach().cos()).sum() for part in results)
    return torch.autograd.grad(loss + 0 * sum(x.sum() for x in inputs), inputs)


def strided(tensor):
    """The same values, with a gap after each."""
    return torch.stack([tensor, torch.full_like(tensor, math.nan)], dim=-1)[..., 0]


def shifted(tensor):
    """The same values, between NaNs, where no vector is aligned."""
    return nn.functional.pad(tensor.flatten(), (17, 16), value=math.nan)[17:-16].view_as(tensor)


def misaligned(tensor):
    """The same values, where not even a float is aligned."""
    raw = bytearray(b"-" + tensor.numpy().tobytes())
    return torch.frombuffer(raw, dtype=tensor.dtype, offset=1).view_as(tensor)


LAYOUTS = {"contiguous": torch.clone, "strided": strided, "shifted": shifted, "odd": misaligned}


def compare_with_each_alone(case, route, device="cpu"):
    torch.manual_seed(0)
    rnn = case.module().to(device).requires_grad_(case.frozen != "weights")
    rows = [torch.randn(length, case.inputs, device=device) for length in case.lengths]
    rows = [row.requires_grad_(case.frozen != "data") for row in rows]
    shapes = [part.shape for part in as_tuple(rnn(torch.zeros(1, case.inputs, device=device))[1])]
    fill = torch.randn if case.given_state else torch.zeros
    state = [fill(n, len(rows), size, device=device) for n, size in shapes]
    state = [part.requires_grad_(case.given_state) for part in state]
    batch, start = Pad(side=case.side, pad_value=case.pad_value, multiple_of=2)(rows), state
    if case.strided and rows[0].is_cpu:  # cuDNN wants its state contiguous
        batch, start = batch.with_data(strided(batch.data)), [strided(part) for part in state]
    start = (tuple(start) if len(start) == 2 else start[0]) if case.given_state else None

    twin = rnn
    if route == "native":  # the other routes hand the weights to torch
        twin = copy.deepcopy(rnn)
        for weight in rnn.parameters():
            weight.data = LAYOUTS[case.weights](weight.data)

    output, final = run_rnn(rnn, batch, start, route=route)
    with torch.no_grad():
        inferred = run_rnn(rnn, batch, start, route=route)
    outputs, finals = run_each_alone(twin, rows, state)
    found, expected = [*output.unbind(), *as_tuple(final)], [*outputs, *finals]
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(inferred, (output, final), atol=1e-5, rtol=1e-4)
    assert torch.equal(output.mask, batch.mask)
    assert not output.data[output.padding_mask].any()

    used = {"all": slice(None), "output": slice(len(rows)), "last": slice(-1, None)}[case.loss_on]
    found, expected = (
        gradients(results[used], [x for x in (*rows, *one.parameters(), *state) if x.requires_grad])
        for results, one in ((found, rnn), (expected, twin))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)
