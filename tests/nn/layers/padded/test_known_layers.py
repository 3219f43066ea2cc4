import copy
import math

import pytest
import torch
from each_alone import by_padded
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from seqbatch import Pad, PadCollator, Padded, masked_max, masked_softmax

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
SMALL, FLAG = st.integers(1, 3), st.booleans()


@st.composite
def layers(draw, rank):
    def kind(name):
        return getattr(nn, f"{name}{rank}d")

    size, stride, dilation = draw(st.integers(1, 4)), draw(SMALL), draw(SMALL)
    window = {"stride": stride, "padding": draw(st.integers(0, size // 2))}
    makers = [
        lambda: kind("Conv")(4, 4, size, stride, draw(st.integers(0, 4)), dilation, groups=2),
        lambda: kind("Conv")(4, 4, size, padding=draw(st.sampled_from(["same", "valid"]))),
        lambda: kind("ConvTranspose")(4, 4, size, stride, size // 3, stride - 1, dilation=dilation),
        lambda: kind("MaxPool")(size, **window, ceil_mode=draw(FLAG)),
        lambda: kind("MaxPool")(size, stride, dilation=dilation, ceil_mode=draw(FLAG)),
        lambda: kind("AvgPool")(size, **window, ceil_mode=draw(FLAG), count_include_pad=draw(FLAG)),
        lambda: nn.GroupNorm(draw(st.sampled_from([1, 2])), 4, affine=draw(FLAG)),
        lambda: kind("InstanceNorm")(4, affine=draw(FLAG), eps=0.1),
        lambda: kind("BatchNorm")(4).eval(),
        lambda: draw(st.sampled_from([nn.Tanh, nn.Sigmoid, nn.GELU, nn.Softplus, nn.PReLU]))(),
        lambda: nn.Sequential(nn.LogSoftmax(dim=1), nn.Dropout(0)),
    ]
    return draw(st.sampled_from(makers))()


@st.composite
def set_ups(draw):
    axes = draw(st.sampled_from([(1,), (1,), (1, 2), (1,), (2,)]))
    rank = 2 if 2 in axes or draw(st.integers(0, 3)) == 0 else 1
    sizes = [st.integers(1, 16) if at in axes else st.just(9) for at in range(1, rank + 1)]
    shapes = draw(st.lists(st.tuples(*sizes), min_size=1, max_size=4))
    return nn.Sequential(*draw(st.lists(layers(rank), min_size=1, max_size=4))), shapes, axes


@settings(max_examples=2 * settings().max_examples)
@given(set_ups(), st.sampled_from(["right", "left"]), st.sampled_from([1, 5]))
def test_any_stack_equals_each_sample_alone(set_up, side, multiple_of):
    stack, shapes, axes = set_up
    torch.manual_seed(0)
    for parameter in stack.double().parameters():
        nn.init.normal_(parameter)
    rows = [torch.randn(4, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    batch = Pad(axis=axes, side=side, pad_value=math.nan, multiple_of=multiple_of)(rows)
    try:
        alone = [stack(row[None])[0] for row in rows]
    except ValueError:  # torch's instance norm refuses one step
        return
    except RuntimeError:
        with pytest.raises((ValueError, RuntimeError), match=r"too short|Calculated"):
            by_padded(stack, batch)
        return
    output = by_padded(stack, batch)
    torch.testing.assert_close(output.unbind(), alone)
    padding = ~output.mask[(..., *[None] * (output.data.ndim - output.mask.ndim))]
    assert not (output.data * padding).any()
    leaves = [*rows, *stack.parameters()]
    found, expected = (
        torch.autograd.grad(sum(row.sin().sum() for row in some), leaves)
        for some in ([output.data], alone)
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(
    ("layer", "rest"),
    [
        (nn.BatchNorm1d(3, momentum=None), ()),
        (nn.BatchNorm2d(3), (2,)),
        (nn.SyncBatchNorm(3), (2,)),
    ],
)
def test_batch_norm_equals_the_module_on_the_real_steps_joined(layer, rest, side, device):
    rows = [torch.randn(3, size, *rest, device=device, requires_grad=True) for size in (5, 2, 0, 4)]
    ours, twin = (copy.deepcopy(layer).to(device) for _ in range(2))
    output = by_padded(ours, Pad(axis=1, side=side, pad_value=math.nan)(rows))
    expected = twin(torch.cat(rows, dim=1)[None])[0]
    torch.testing.assert_close(torch.cat(output.unbind(), dim=1), expected)
    torch.testing.assert_close(ours.state_dict(), twin.state_dict())
    gradients = (torch.autograd.grad(y.sin().sum(), rows[:2]) for y in (output.data, expected))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("kind", "sizes"), [(nn.InstanceNorm1d, (5, 2)), (nn.BatchNorm1d, (5,))])
def test_running_statistics_are_the_mean_of_each_rows_in_double_precision(kind, sizes):
    rows = [torch.randn(3, size).double() for size in sizes]
    ours, *twins = (kind(3, track_running_stats=True).double() for _ in range(1 + len(rows)))
    by_padded(ours, Pad(axis=1, multiple_of=8)(rows))
    for twin, row in zip(twins, rows, strict=True):
        twin(row[None])
    for name in ("running_mean", "running_var"):
        expected = sum(getattr(twin, name) for twin in twins) / len(rows)
        torch.testing.assert_close(getattr(ours, name), expected, rtol=0, atol=1e-13)


def test_layers_that_work_on_each_step_take_tokens_and_ragged_batches():
    stack = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 3), nn.LayerNorm(3))
    nn.utils.parametrizations.weight_norm(stack[1])
    words = [[[1], [2, 3]], [[4]]]
    batch = Pad(axis=(0, 1), pad_value=-100)(words)
    output = by_padded(stack, batch)
    torch.testing.assert_close(output.data[output.mask], stack(torch.arange(1, 5)))
    assert not output.data[~output.mask].any()


class Shifted(nn.Conv1d):
    def forward(self, x):
        return super().forward(x).roll(1, -1)


@pytest.mark.parametrize(
    ("layer", "axis", "message"),
    [
        (nn.Conv1d(4, 4, 1), 0, "transpose"),
        (nn.BatchNorm1d(4), 0, "transpose"),
        (nn.GroupNorm(2, 4), 0, "transpose"),
        (nn.Linear(4, 4), 1, "transpose"),
        (nn.LayerNorm((4, 4)), 0, "transpose"),
        (nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), 1, "padding_mode='reflect'"),
        (nn.Sequential(nn.MaxPool1d(2), nn.Conv1d(4, 4, 2)), 1, "row 1 has length 1 .* too short"),
        (nn.Conv2d(4, 4, 1), 1, "on 4 axes"),
        (nn.Sequential(nn.ReLU(), nn.Upsample(9)), 1, r"interpolate in module '1' \(Upsample\)"),
        (nn.LSTM(4, 4), 1, r"transpose\(1, 2\)"),
        (Shifted(4, 4, 1), 1, "roll in Shifted"),
    ],
)
def test_what_cannot_be_exact_is_refused(layer, axis, message):
    with pytest.raises(ValueError, match=message):
        by_padded(layer, Padded.from_lengths(torch.ones(2, 4, 4), [4, 3], axis=axis))


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_and_max_see_only_real_steps(side, axis):
    rows = [(torch.randn(size, 3) - 9).requires_grad_() for size in (4, 0, 2)]
    batch = PadCollator(axis=axis, side=side, pad_value=math.nan)(
        [r.movedim(0, axis) for r in rows]
    )
    weights, largest = masked_softmax(batch), masked_max(batch)
    torch.testing.assert_close(weights.unbind(), [r.softmax(0).movedim(0, axis) for r in rows])
    assert weights.data.sum().item() == pytest.approx(6)
    assert largest.tolist() == [rows[0].amax(0).tolist(), [0] * 3, rows[2].amax(0).tolist()]
    (weights.data.square().sum() + largest.sum()).backward()
    assert all(row.grad.isfinite().all() for row in rows)
