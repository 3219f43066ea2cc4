import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqbatch import Pad, PadCollator, Stack


@given(
    st.lists(st.tuples(*[st.integers(0, 3)] * 3), min_size=1, max_size=4),
    st.sets(st.integers(0, 2), min_size=1).map(sorted),
    st.sampled_from(["left", "right"]),
    st.sampled_from([np.ndarray.copy, torch.tensor]),
)
def test_any_axes_agree_with_numpy_pad(sizes, axes, side, form):
    shapes = [[size[at] if at in axes else 2 for at in range(3)] for size in sizes]
    arrays = [np.arange(1, 1 + math.prod(shape)).reshape(shape) for shape in shapes]
    batch = Pad(axis=tuple(at - 3 for at in axes), side=side, pad_value=-1)(list(map(form, arrays)))
    gaps = np.max(shapes, axis=0) - shapes
    edges = [[(0, gap) if side == "right" else (gap, 0) for gap in row] for row in gaps]
    expected = np.stack(
        [np.pad(a, e, constant_values=-1) for a, e in zip(arrays, edges, strict=True)]
    )
    assert np.array_equal(batch.data, expected)
    assert batch.lengths.reshape(len(sizes), -1).tolist() == np.array(shapes)[:, axes].tolist()
    assert batch.mask.ndim == axes[-1] + 2
    mask = batch.mask[(..., *[None] * (2 - axes[-1]))].expand(expected.shape)
    assert np.array_equal(mask, expected > 0)
    assert [row.flatten().tolist() for row in batch.unbind()] == [
        a.flatten().tolist() for a in arrays
    ]


def test_an_unpadded_axis_that_varies_is_named():
    samples = [np.ones((2, size)) for size in (10, 100)]
    assert PadCollator(axis=-1)(samples).mask.shape == (2, 1, 100)
    with pytest.raises(
        ValueError, match=r"axis 1.*\(2, 10\).*\(2, 100\).*pass axis=1 \(or axis=-1\)"
    ):
        PadCollator()(samples)
    with pytest.raises(ValueError, match="use Pad instead of Stack"):
        Stack()(samples)


def test_truncate_keeps_the_start_on_either_side():
    batch = Pad(truncate=2, side="left", multiple_of=3)([[1, 2, 3], [4]])
    assert (batch.data.tolist(), batch.lengths.tolist()) == ([[0, 1, 2], [0, 0, 4]], [2, 1])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("form", [np.array, torch.tensor])
def test_mixed_dtypes_are_promoted_with_one_warning(form, order, recwarn):
    samples, collator = [form([1, 2]), form(np.float32([0.5]))][::order], PadCollator()
    for _ in range(2):
        assert collator(samples).data.tolist()[::order] == [[1, 2], [0.5, 0]]
    [warning] = [str(caught.message) for caught in recwarn]
    assert "int64 (from 1 to 2)" in warning
    assert "float32 (from 0.5 to 0.5)" in warning


def test_python_numbers_mix_without_loss_or_warning(recwarn):
    assert Pad()([[1, 2], [3, 0.5]]).data.tolist() == [[1, 2], [3, 0.5]]
    assert Stack()([1, 0.5]).tolist() == [1, 0.5]
    assert Stack()([True, False]).dtype == torch.bool
    assert not recwarn


def test_numpy_floats_follow_the_default_dtype_and_tensors_do_not():
    assert Pad()([torch.ones(1, dtype=torch.float64)]).data.dtype == torch.float64
    assert Pad()([torch.ones(n, dtype=torch.bfloat16) for n in (1, 2)]).data.dtype == torch.bfloat16
    assert Pad()([torch.ones(1, dtype=torch.uint16)]).data.dtype == torch.int64
    torch.set_default_dtype(torch.float64)
    try:
        assert Pad()([[0.1]]).data.item() == Stack()([np.float64(0.1)]).item() == 0.1
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:.*differ in dtype")
@pytest.mark.parametrize(
    ("rule", "values"),
    [
        (Pad(), [np.array([1e300])]),
        (Pad(), [np.full(999, 1e300)]),
        (Pad(), [np.array([2**63], np.uint64)]),
        (Pad(), [[2**63]]),
        (Pad(), [[2**24 + 1, 0.5]]),
        (Pad(), [np.array([2**24 + 1]), np.array([0.5])]),
        (Stack(), [2**24 + 1, 0.5]),
        (Stack(), [1e300]),
        (Stack(), [2**63, 1]),
        (Pad(), [[2**63, 1]]),
        (Pad(dtype=torch.uint8), [[-1]]),
        (Pad(dtype=torch.uint8), [torch.tensor([256])]),
        (Pad(dtype=torch.int64), [[0.5]]),
        (Pad(dtype=torch.int64), [[math.nan]]),
        (Pad(dtype=torch.bool), [[2]]),
        (Pad(dtype=torch.float16), [torch.tensor([1e6])]),
        (Pad(dtype=torch.float32), [np.array([1j])]),
        (Pad(pad_value=-100), [np.ones(1, np.uint8)]),
        (Pad(pad_value=0.5), [[1]]),
        (Pad(pad_value=math.nan), [[1]]),
        (Pad(pad_value=-1e9), [np.ones(1, np.float16)]),
    ],
)
def test_no_value_changes_in_silence(rule, values):
    with pytest.raises(ValueError, match="not fit"):
        rule(values)


def test_infinity_and_nan_are_values_like_others():
    batch = Pad(pad_value=-math.inf)([np.array([math.inf, math.nan]), np.array([])])
    assert str(batch.data.tolist()) == "[[inf, nan], [-inf, -inf]]"


@pytest.mark.parametrize("rule", [Pad(), Stack()])
def test_inputs_are_never_aliased(rule, tmp_path):
    np.save(tmp_path / "a.npy", np.ones((3, 2), np.float32))
    for sample in (
        np.ones(3, np.float32),
        torch.ones(3),
        np.load(tmp_path / "a.npy", mmap_mode="r"),
    ):
        batch = rule([sample])
        assert batch.data.eq(1).all()
        batch.data.zero_()
        assert (sample == 1).all()


def test_gradients_and_devices_pass_through(device):
    samples = [torch.ones(size, device=device, requires_grad=True) for size in (1, 2)]
    batch = Pad()(samples)
    batch.data.sum().backward()
    assert {tensor.device.type for tensor in batch} == {device.type}
    assert samples[1].grad.tolist() == [1, 1]


def test_a_channel_axis_is_never_padded_by_default():
    images = [torch.ones(3, 64, 64), torch.ones(1, 64, 64)]
    with pytest.raises(ValueError, match=r"channels=3.*axis=0"):
        PadCollator()(images)
    assert PadCollator(axis=0)(images).lengths.tolist() == [3, 1]
    assert torch.equal(Stack(channels=3)(images), torch.ones(2, 3, 64, 64))
    batch = Pad(channels=3)([torch.ones(1, 8, 6), torch.ones(4, 5, 9)])
    assert (batch.data.shape, batch.lengths.tolist()) == ((2, 3, 8, 9), [[8, 6], [5, 9]])


@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        (1, [[7], [124], [124]]),
        (3, [[7, 7, 7], [200, 100, 50], [200, 100, 50]]),
        (4, [[7, 7, 7, 255], [200, 100, 50, 255], [200, 100, 50, 9]]),
    ],
)
def test_channels_convert_between_grey_rgb_and_rgba(channels, expected):
    rgba = np.full((5, 6, 4), [200, 100, 50, 9], np.uint8)
    batch = Stack(channels=channels)([np.full((5, 6), 7, np.uint8), rgba[..., :3], rgba])
    assert (batch.dtype, batch[:, 4, 5].tolist()) == (torch.uint8, expected)


def test_an_ambiguous_channel_axis_is_asked_for():
    with pytest.raises(ValueError, match="channel_axis"):
        Stack(channels=1)([np.ones((3, 8, 3))])
    assert Stack(channels=1, channel_axis=-1)([np.ones((3, 8, 3))]).shape == (1, 3, 8, 1)
