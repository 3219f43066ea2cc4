import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data._utils.pin_memory import pin_memory

from seqbatch import PadCollator, Padded, masked_mean


@pytest.fixture
def batch():
    return PadCollator()([torch.randn(3, 2), torch.randn(1, 2)])


def test_it_survives_the_ways_that_frameworks_rebuild_it(batch):
    kind = type(batch)
    copies = [kind(*batch), kind(part for part in batch), kind(**batch._asdict()), batch._replace()]
    copies += [pickle.loads(pickle.dumps(batch)), copy.deepcopy(batch)]
    assert all(type(other) is Padded and torch.equal(other.mask, batch.mask) for other in copies)


def test_pinning_keeps_its_type(batch, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.clone())
    pinned = pin_memory({"x": batch})["x"]
    assert type(pinned) is Padded
    assert pinned.data is not batch.data
    assert torch.equal(pinned.data, batch.data)


def test_it_passes_through_torch_compile(batch):
    def model(padded):
        doubled = padded.with_data(padded.data * 2)
        return doubled, masked_mean(Padded.from_lengths(doubled.data, padded.lengths))

    doubled, mean = torch.compile(
        model, backend="aot_eager", fullgraph=torch.__version__ >= "2.13"
    )(batch)
    assert type(doubled) is Padded
    torch.testing.assert_close(mean, 2 * masked_mean(batch))


def test_to_moves_all_and_casts_only_the_data(batch, device):
    assert {part.device.type for part in batch.to(device, non_blocking=True)} == {device.type}
    assert [part.dtype for part in batch.to(torch.half)] == [torch.half, torch.int64, torch.bool]
    assert torch.equal(batch.padding_mask, ~batch.mask)


def test_with_data_refuses_another_batch_size_or_length(batch):
    assert batch.with_data(torch.ones(2, 3, 9)).lengths is batch.lengths
    for shape in [(2, 2, 2), (3, 3, 2), (2,)]:
        with pytest.raises(ValueError, match="from_lengths"):
            batch.with_data(torch.ones(shape))


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([4, 2], "row 0 has length 4"),
        ([1, -1], "row 1"),
        ([1], r"shape \(2,\)"),
        ([1.5, 1], "whole"),
    ],
)
def test_from_lengths_checks_its_lengths(lengths, message):
    with pytest.raises(ValueError, match=message):
        Padded.from_lengths(torch.ones(2, 3), lengths)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("axis", [0, 1])
def test_unbind_and_to_nested_give_back_the_samples(side, axis):
    samples = [torch.randn(size, 2).movedim(0, axis).requires_grad_() for size in (3, 1, 0)]
    batch = PadCollator(side=side, axis=axis, multiple_of=4)(samples)
    assert torch.equal(
        Padded.from_lengths(batch.data, batch.lengths, axis=axis, side=side).mask, batch.mask
    )
    nested = batch.to_nested()
    assert nested.layout == torch.jagged
    for rows in (batch.unbind(), nested.unbind()):
        torch.testing.assert_close(list(rows), samples)
    nested.values().sum().backward()
    assert samples[0].grad.eq(1).all()


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (("meta", torch.float64), {}),
        (("meta", torch.float64, True), {}),
        (("meta", torch.float64), {"non_blocking": True}),
        ((), {"device": "meta", "dtype": torch.float64}),
        ((torch.empty(1, dtype=torch.float64, device="meta"),), {}),
    ],
)
def test_to_takes_a_device_and_a_dtype_as_a_tensors_does(batch, arguments, options):
    moved = batch.to(*arguments, **options)
    assert [part.dtype for part in moved] == [torch.float64, torch.int64, torch.bool]
    assert all(part.is_meta for part in moved)


@pytest.mark.parametrize("non_blocking", [True, False, 1])
def test_to_takes_non_blocking_second_only_where_torch_does(batch, non_blocking, monkeypatch):
    for value in (batch.data, batch):
        with pytest.raises(TypeError, match="non_blocking"):
            value.to("meta", non_blocking)
    seen = []
    monkeypatch.setattr(
        "seqbatch._batch.padded.padded.move", lambda t, _, flag: seen.append(flag) or t
    )
    assert batch.to(torch.empty(1, device="meta"), bool(non_blocking)).data.dtype == torch.float32
    assert batch.to(torch.half, non_blocking).data.dtype == torch.half
    assert seen == [non_blocking]


def test_with_data_says_what_to_do_when_time_has_moved():
    batch = PadCollator()([torch.ones(9, 3), torch.ones(4, 3)])
    with pytest.raises(ValueError, match=r"transpose.*axis=-1"):
        batch.with_data(torch.ones(2, 64, 9))
    assert batch.transpose(1, 2).with_data(torch.ones(2, 64, 9)).unbind()[1].shape == (64, 4)


SIDES = st.sampled_from(["left", "right"])


@given(
    st.sets(st.integers(0, 2), min_size=1).map(sorted),
    st.lists(st.tuples(*[st.integers(0, 2)] * 3), min_size=1, max_size=3),
    st.tuples(*[st.sampled_from([1, 2, 3, -1, -2, -3])] * 2),
    SIDES,
)
def test_transpose_transposes_each_sample(axes, sizes, dims, side):
    shapes = [[n if at in axes else at + 1 for at, n in enumerate(size)] for size in sizes]
    rows = [torch.randn(shape) for shape in shapes]
    batch = PadCollator(axis=axes, side=side)(rows)
    first, second = (dim % 4 - 1 for dim in dims)
    moved = [{first: second, second: first}.get(at, at) for at in axes]
    expected = PadCollator(axis=moved, side=side)([row.transpose(first, second) for row in rows])
    found = batch.transpose(*dims)
    torch.testing.assert_close((found.data, found.mask), (expected.data, expected.mask))
    if all(batch.data.shape[at + 1] != 1 for at in axes):  # else the axes may be ambiguous
        assert torch.equal(found.lengths, expected.lengths)


def test_transpose_keeps_the_batch_axis_first(batch):
    for dims in [(0, 1), (2, -3)]:
        with pytest.raises(ValueError, match="batch_first=False"):
            batch.transpose(*dims)
    with pytest.raises(IndexError):
        batch.transpose(1, 3)


BOUNDS = st.none() | st.integers(-7, 7)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), BOUNDS, BOUNDS, SIDES, st.booleans())
def test_slice_slices_each_sample(lengths, start, stop, side, time_last):
    rows = [torch.randn(length, 2) for length in lengths]
    collate = PadCollator(pad_value=-100, side=side, axis=int(time_last))
    found = collate([row.T if time_last else row for row in rows]).slice(start, stop)
    expected = collate([row[start:stop].T if time_last else row[start:stop] for row in rows])
    torch.testing.assert_close(tuple(found), tuple(expected))


def test_slice_gives_teacher_forcing_with_gradients():
    rows = [torch.tensor([1.0, 2, 3], requires_grad=True), torch.tensor([4.0, 5])]
    batch = PadCollator(multiple_of=4)(rows)
    assert batch.slice(None, -1).data.tolist() == [[1, 2], [4, 0]]
    assert batch.slice(1).data.tolist() == [[2, 3], [5, 0]]
    batch.slice(1).data.sum().backward()
    assert rows[0].grad.tolist() == [0, 1, 1]
    with pytest.raises(TypeError, match="stop must be a whole number"):
        batch.slice(0, 1.5)
    with pytest.raises(ValueError, match="one length axis"):
        PadCollator(axis=(0, 1))([torch.ones(2, 2)]).slice(1)


@pytest.mark.parametrize("axis", [0, (0, 1)])
def test_unbind_names_a_length_past_the_width(axis):
    batch = PadCollator(axis=axis)([torch.ones(3, 2)])
    with pytest.raises(ValueError, match="row 0 has length 4"):
        batch._replace(lengths=batch.lengths + 1).unbind()
