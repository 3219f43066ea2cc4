import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from seqbatch import Pad, last_step, masked_mean, run_rnn

SIDES = pytest.mark.parametrize("side", ["right", "left"])


@SIDES
@pytest.mark.parametrize("axis", [0, 1])
def test_pooling_sees_only_real_steps(side, axis, device):
    rows = [torch.randn(length, 4, device=device) for length in (3, 0, 1)]
    batch = Pad(side=side, pad_value=math.nan, axis=axis)([row.movedim(0, axis) for row in rows])
    zeros = rows[0].new_zeros(4)
    torch.testing.assert_close(last_step(batch), torch.stack([rows[0][-1], zeros, rows[2][0]]))
    torch.testing.assert_close(
        masked_mean(batch), torch.stack([rows[0].mean(0), zeros, rows[2][0]])
    )


@SIDES
def test_a_bidirectional_last_step_is_the_final_state(side):
    batch = Pad(side=side)([torch.randn(length, 2) for length in (2, 0, 4)])
    output, state = run_rnn(nn.GRU(2, 3, bidirectional=True), batch)
    torch.testing.assert_close(last_step(output, bidirectional=True), torch.cat([*state], dim=1))


@given(
    st.lists(st.integers(0, 20), min_size=1, max_size=4),
    st.sampled_from([0, 7, math.nan, math.inf]),
    st.sampled_from(["right", "left"]),
)
def test_the_mean_and_its_gradient_are_those_of_each_row_alone(lengths, pad_value, side):
    rows = [torch.randn(length, 3) for length in lengths]
    batch = Pad(pad_value=pad_value, side=side)(rows)
    batch.data.requires_grad_()
    found = masked_mean(batch)
    expected = torch.stack([row.sum(dim=0) / max(len(row), 1) for row in batch.unbind()])
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    gradients = [torch.autograd.grad(mean, batch.data, weights) for mean in (found, expected)]
    torch.testing.assert_close(*gradients)


def test_the_mean_keeps_its_precision_where_products_lose_theirs(monkeypatch):
    batch = Pad()([torch.randn(50, 64)] * 4)
    monkeypatch.delattr(torch, "bmm")
    with torch.autocast("cpu"):
        torch.testing.assert_close(masked_mean(batch), batch.data.mean(dim=1))
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: "medium")
    torch.testing.assert_close(masked_mean(batch), batch.data.mean(dim=1))


def test_pooling_copes_with_no_width_and_with_half_precision():
    empty = Pad()([torch.ones(0, 2)])
    assert last_step(empty).tolist() == masked_mean(empty).tolist() == [[0, 0]]
    assert masked_mean(Pad()([torch.full((1000,), 100.0).half()])).item() == 100
