import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from seqbatch import Pad, Padded, masked_loss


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
