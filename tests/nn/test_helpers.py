import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from seqbatch import Pad, Padded, last_step, masked_loss, masked_mean, run_rnn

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


def test_a_classification_loss_keeps_its_options(device):
    scores = [torch.randn(length, 3, device=device) for length in (3, 1)]
    labels = [torch.tensor(row, device=device) for row in ([0, 2, 1], [1])]
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3], device=device), ignore_index=2)
    expected = loss_fn(torch.cat(scores), torch.cat(labels))
    rows, columns = Pad(pad_value=math.nan)(scores), Pad(axis=-1)([row.T for row in scores])
    target = Pad(pad_value=99)(labels)
    for pair in [
        (rows, target),
        (rows.data, target),
        (rows, target.data),
        (columns, target),
        (columns, target.data),
    ]:
        torch.testing.assert_close(masked_loss(loss_fn, *pair), expected)


def test_a_loss_over_two_length_axes():
    images = [torch.ones(3, 2, 5), 2 * torch.ones(3, 4, 1)]
    batch = Pad(axis=(1, 2))(images)
    assert masked_loss(functional.l1_loss, torch.zeros(2, 3, 4, 5), batch).item() == pytest.approx(
        18 / 14
    )


@pytest.mark.parametrize("first", [1, 2])
def test_a_length_axis_of_width_one_is_not_mistaken_for_a_fixed_one(first):
    rows = [torch.ones(first, 5, 3), 2 * torch.ones(first, 5, 2)]
    batch = Pad(axis=(0, 2), pad_value=math.nan)(rows)
    loss = masked_loss(functional.l1_loss, torch.zeros(2, first, 5, 3), batch)
    assert loss.item() == pytest.approx(7 / 5)
    torch.testing.assert_close(batch.unbind(), rows)
    assert batch.with_data(torch.ones(2, first, 8, 3)).mask is batch.mask


def test_a_trailing_one_is_squeezed_and_nothing_is_broadcast():
    flat, tall = Pad()([[1.0, 3.0]]), Pad()([[[1.0], [3.0]]])
    assert (
        masked_loss(functional.mse_loss, flat, tall)
        == masked_loss(functional.mse_loss, tall, flat)
        == 0
    )
    for target in (flat, tall, Pad()([[1, 3]])):
        with pytest.raises(ValueError, match="does not broadcast"):
            masked_loss(functional.mse_loss, torch.ones(1, 2, 2), target)


def test_masks_must_exist_and_agree():
    one, other = Pad()([[1.0, 2.0], [1.0]]), Pad()([[1.0, 2.0]] * 2)
    with pytest.raises(ValueError, match="in row 1 their lengths are 1 and 2"):
        masked_loss(functional.mse_loss, one, other)
    with pytest.raises(ValueError, match="does not fit the mask"):
        masked_loss(functional.mse_loss, torch.ones(2, 3), one)
    with pytest.raises(TypeError, match="needs a mask"):
        masked_loss(functional.mse_loss, one.data, one.data)


@pytest.mark.parametrize(
    ("loss_fn", "ignored"),
    [
        (functional.cross_entropy, -100),
        (lambda scores, labels: functional.nll_loss(scores, labels), -100),
        (nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1), 0),
        (partial(functional.cross_entropy, weight=torch.ones(3), ignore_index=2), 2),
    ],
)
def test_labels_that_are_all_ignored_give_zero(loss_fn, ignored):
    scores = torch.randn(2, 2, 3, requires_grad=True)
    loss = masked_loss(loss_fn, scores, Pad(pad_value=1)([[ignored] * 2, [ignored]]))
    loss.backward()
    assert (loss.item(), scores.grad.abs().sum().item()) == (0, 0)
    assert masked_loss(loss_fn, scores * math.nan, Pad()([[ignored, 1], [ignored]])).isnan()


def test_no_real_steps_give_a_zero_on_the_graph():
    prediction = torch.full((1, 2), math.nan, requires_grad=True)
    loss = masked_loss(functional.mse_loss, prediction, Padded.from_lengths(torch.ones(1, 2), [0]))
    loss.backward()
    assert (loss.item(), prediction.grad.tolist()) == (0, [[0, 0]])
