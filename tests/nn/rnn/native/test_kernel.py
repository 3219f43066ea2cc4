"""The kernel's results and its use of memory. test_set_ups.py runs it at other vector widths."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from recurrent import KINDS, Case, batch_of, cases, compare_with_each_alone
from torch import nn

from seqbatch import Pad, Padded, run_rnn
from seqbatch._nn.rnn.native import sizes

NATIVE_KINDS = tuple(kind for kind in KINDS if kind != "projected")


def weights_packed(packed):
    """Whatever the number of steps. It needs the `threads` fixture, under which no size is kept."""
    most = 0 if packed else math.inf
    return mock.patch.multiple(sizes, _UNITS_FOR_A_STEP=1e-9, _MOST_UNPACKED_STEPS=most)


@pytest.mark.parametrize("kind", NATIVE_KINDS)
@settings(max_examples=settings().max_examples // 5)
@given(case=cases(most_rows=15), packed=st.booleans())
# Past the blocks of the product: of real steps, of depth, of rows, and of columns.
@example(Case("lstm", [40, 70, 3, 0, 55], inputs=260, hidden=70, bidirectional=True), True)
@example(Case("lstm", [2, 1] * 110, inputs=128, hidden=257, given_state=True), True)
@example(Case("lstm", [300], inputs=1, hidden=128, loss_on="last"), True)
@example(Case("lstm", [3, 2], inputs=47, hidden=259, given_state=True, weights="shifted"), False)
# Each height of the widest tile.
@example(Case("lstm", [*range(1, 10)], inputs=64, hidden=64, weights="shifted"), True)
def test_it_equals_each_sequence_alone_and_stays_in_its_buffers(
    threads, guards, kind, case, packed
):
    with weights_packed(packed):
        compare_with_each_alone(replace(case, kind=kind), "native")
    guards()


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("threads", [1], indirect=True)
def test_an_infinite_weight_or_input_reaches_only_its_own_results(threads, packed):
    rnn = nn.RNN(19, 21, nonlinearity="relu")
    rnn.weight_ih_l0.data.abs_()[7, 5] = math.inf
    batch = Padded.from_lengths(torch.rand(2, 1, 19), [1, 1])
    batch.data[1, 0, 4] = math.inf
    with weights_packed(packed):
        found = run_rnn(rnn, batch, route="native")
    torch.testing.assert_close(found, run_rnn(rnn, batch, route="packed"))


@pytest.mark.parametrize("threads", [2, 5], indirect=True)
@pytest.mark.parametrize("pool", ["openmp", "python"])
def test_two_runs_give_the_same_bits(threads, pool, monkeypatch):
    if pool == "python":
        monkeypatch.setattr("seqbatch._kernels.threads._openmp_pool", lambda: None)
    case = Case("gru", [9, 30, 2, 17, 30, 0, 5] * 3, 20, 40, layers=2, bidirectional=True)
    rnn, batch = case.module(), batch_of(case.lengths, 20)

    def run():
        output, final = run_rnn(rnn, batch, route="native")
        inputs = [batch.data, *rnn.parameters()]
        return output.data, final, *torch.autograd.grad(output.data.sin().sum(), inputs)

    batch.data.requires_grad_()
    first = run()
    for _ in range(5):
        torch.testing.assert_close(run(), first, atol=0, rtol=0)
    compare_with_each_alone(case, "native")


def test_tanh_is_accurate_from_tiny_to_infinite():
    rnn = nn.RNN(1, 1, bias=False)
    rnn.weight_ih_l0.data.fill_(1)
    values = torch.cat([torch.logspace(-30, 30, 2000), torch.linspace(0, 9, 2000)])
    values = torch.cat([values, -values, torch.tensor([math.inf, -math.inf, math.nan])])
    found = run_rnn(rnn, Pad()(list(values.view(-1, 1, 1))), route="native")[1].flatten()
    expected = values.double().tanh().float()
    torch.testing.assert_close(found, expected, atol=0, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("kind", NATIVE_KINDS)
@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e30])
def test_extreme_inputs_give_what_torch_gives(kind, value):
    rnn, batch = Case(kind, [], hidden=5).module(), batch_of([3, 2])
    batch.data[1, 1, 0] = value
    batch.data.requires_grad_()

    def run(route):
        output = run_rnn(rnn, batch, route=route)[0].data
        return output, torch.autograd.grad(output.sum(), batch.data)

    torch.testing.assert_close(run("native"), run("packed"), equal_nan=True)


def test_it_leaves_the_threads_float_mode_as_it_was(threads):
    run_rnn(nn.GRU(3, 4), batch_of([9] * 4), route="native")
    assert (torch.full((200_000,), 1e-30) * 1e-10).all()


def test_gradients_stay_accurate_over_many_steps():
    rnn, batch = nn.RNN(1, 1), Padded.from_lengths(torch.ones(100, 5000, 1), [5000] * 100)
    found = torch.autograd.grad(
        run_rnn(rnn, batch, route="native")[0].data.sum(), [*rnn.parameters()]
    )
    exact = torch.autograd.grad(rnn.double()(batch.data[0].double())[0].sum(), [*rnn.parameters()])
    torch.testing.assert_close(found, [100 * part.float() for part in exact], atol=0, rtol=1e-4)
