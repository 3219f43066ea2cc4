import math

import numpy as np
import pytest
import torch
from recurrent import batch_of, misaligned
from torch import nn

from seqbatch import Padded, run_rnn
from seqbatch._kernels import arrays
from seqbatch._nn.rnn.native import buffers


@pytest.mark.parametrize(
    ("rnn", "change", "reason"),
    [
        (nn.LSTM(3, 4, proj_size=2), torch.float32, "a projection"),
        (nn.GRU(3, 4).double(), torch.float64, "only float32, but a tensor is torch.float64"),
        (nn.GRU(3, 4, device="meta"), "cpu", "only on the CPU, but a tensor is on meta"),
    ],
)
def test_forcing_it_where_it_does_not_apply_says_why(rnn, change, reason):
    with pytest.raises(ValueError, match=f'route="native" .*{reason}'):
        run_rnn(rnn, batch_of([2, 1]).to(change), route="native")


def test_it_refuses_to_be_traced_or_transformed():
    rnn, batch = nn.GRU(3, 4).requires_grad_(False), batch_of([2, 1])

    def run(data):
        return run_rnn(rnn, batch.with_data(data), route="native")[1].sum()

    if hasattr(torch.jit, "trace"):
        with pytest.raises(ValueError, match="cannot be traced"):
            torch.jit.trace(run, batch.data)
    with pytest.raises(ValueError, match=r"torch\.func"):
        torch.func.grad(run)(batch.data)


@pytest.mark.parametrize(
    ("lengths", "mask"),
    [
        ([4, 1], [[1, 1, 1], [1, 0, 0]]),
        ([3, -1], [[1, 1, 1], [0, 0, 0]]),
        ([3, 2], [[1, 1, 1], [1, 0, 0]]),
        ([3], [[1, 1, 1]]),
        ([3, 1, 1], [[1, 1, 1], [1, 0, 0]]),
        ([4, 4], [[1, 1, 1, 1]] * 2),
        ([[3], [1]], [[1, 1, 1], [1, 0, 0]]),
    ],
)
def test_an_inconsistent_padded_is_refused(lengths, mask):
    batch = Padded(torch.ones(2, 3, 3), torch.tensor(lengths), torch.tensor(mask).bool())
    with pytest.raises(ValueError, match=r"lengths?"):
        run_rnn(nn.LSTM(3, 4), batch, route="native")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda weight: setattr(weight, "data", torch.ones(2, 2)),
        lambda weight: setattr(weight, "data", weight.data.half()),
        lambda weight: weight.untyped_storage().resize_(0),
    ],
)
def test_a_weight_that_changes_before_the_backward_pass_is_refused(spoil):
    rnn = nn.LSTM(3, 4)
    output = run_rnn(rnn, batch_of([2, 1]), route="native")[0].data
    spoil(rnn.weight_hh_l0)
    with pytest.raises(ValueError, match="native kernel"):
        output.sum().backward()


def test_weights_of_any_strides_or_alignment_are_read_right():
    rnn, batch = nn.LSTM(3, 4), batch_of([2, 1])
    expected = run_rnn(rnn, batch, route="native")
    rnn.weight_hh_l0.data = rnn.weight_hh_l0.data.T.contiguous().T
    rnn.bias_ih_l0.data = misaligned(rnn.bias_ih_l0.data)
    torch.testing.assert_close(run_rnn(rnn, batch, route="native"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("lengths", [[1], [30, 20]])
def test_weights_that_change_between_two_calls_are_never_stale(lengths):
    rnn, batch = nn.LSTM(32, 32), batch_of(lengths, 32)
    state = torch.randn(2, 1, len(lengths), 32).unbind()
    run_rnn(rnn, batch, state, route="native")
    for weight in rnn.parameters():
        weight.data.neg_()
    rnn.weight_hh_l0.data = torch.randn(128, 32) / 8
    found = run_rnn(rnn, batch, state, route="native")
    torch.testing.assert_close(found, run_rnn(rnn, batch, state, route="packed"))


def test_a_few_steps_need_no_copy_of_the_weights():
    rnn = nn.LSTM(256, 256)
    sizes = []

    def allocate(shape):
        sizes.append(math.prod(shape))
        return np.empty(shape, np.float32)

    batch = batch_of([3, 2], 256)
    run_rnn(rnn, batch, route="native")  # a new kernel's own check allocates too
    with arrays.allocating_by(allocate):
        run_rnn(rnn, batch, route="native")
    assert 0 < sum(sizes) < rnn.weight_hh_l0.numel() / 4


def test_a_weight_without_storage_is_refused():
    rnn = nn.LSTM(32, 32)
    rnn.weight_hh_l0.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        run_rnn(rnn, batch_of([1], 32), route="native")


def test_memory_follows_the_real_steps_and_inference_keeps_no_gates(monkeypatch):
    rnn, sizes, allocate = nn.LSTM(3, 16), [], buffers.allocate_private
    monkeypatch.setattr(buffers, "allocate_private", lambda n: sizes.append(n) or allocate(n))
    with torch.no_grad():
        run_rnn(rnn, batch_of([500, 1, 1]), route="native")
    assert sizes == []
    run_rnn(rnn, batch_of([500, 1, 1]), route="native")
    assert sizes == [502 * 6 * 16]


def test_other_defaults_of_torch_change_nothing():
    rnn, batch = nn.GRU(3, 4), batch_of([2, 1])
    expected = run_rnn(rnn, batch, route="native")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            torch.testing.assert_close(run_rnn(rnn, batch, route="native"), expected)
    finally:
        torch.set_default_dtype(torch.float32)
