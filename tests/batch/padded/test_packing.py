"""`pack` and `unpack`, with torch's own functions as their twins."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import NO_JIT
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from seqbatch import Pad, Padded, pack, unpack

LENGTHS = st.lists(st.integers(1, 6), min_size=1, max_size=40)
SHAPES = st.sampled_from([(), (3,), (2, 3)])


def pack_by_torch(batch):
    return pack_padded_sequence(batch.data, batch.lengths, batch_first=True, enforce_sorted=False)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


@given(LENGTHS, SHAPES, st.integers(0, 2))
def test_both_equal_torchs_in_values_and_gradients(lengths, shape, spare):
    width = max(lengths) + spare
    batch = Padded.from_lengths(torch.randn(len(lengths), width, *shape), lengths)
    batch.data[~batch.mask] = math.nan
    batch.data.requires_grad_()
    ours, theirs = pack(batch), pack_by_torch(batch)
    assert_same(tuple(ours), tuple(theirs))
    found = unpack(ours, total_length=width)
    expected = pad_packed_sequence(theirs, batch_first=True, total_length=width)
    assert_same(tuple(found), (*expected, batch.mask))
    assert found.data.is_contiguous()
    weights = torch.randn_like(batch.data)
    gradients = [torch.autograd.grad(x, batch.data, weights) for x in (found.data, expected[0])]
    assert_same(*gradients)


@pytest.mark.parametrize("name", ["bool", "int16", "uint16", "bfloat16", "complex64"])
def test_any_dtype_stays(name):
    data = torch.tensor([[[1], [0]], [[1], [1]]]).to(getattr(torch, name))
    assert_same(unpack(pack(Padded.from_lengths(data, [1, 2]))).data, data)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_round_trip_from_either_side(side, device):
    rows = [torch.randn(length, 2, device=device) for length in (2, 1, 3)]
    batch = unpack(pack(Pad(side=side, pad_value=math.nan)(rows)), total_length=5)
    assert_same(tuple(batch), tuple(Pad(multiple_of=5)(rows)))


def round_trip(data, lengths):
    packed = pack(Padded.from_lengths(data, lengths))
    return unpack(packed._replace(data=packed.data.sin())).data


def by_mask(data, lengths):
    return data.sin() * Padded.from_lengths(data, lengths).mask[..., None]


def test_higher_and_batched_gradients():
    data = torch.randn(3, 4, 2, dtype=torch.float64, requires_grad=True)
    lengths = torch.tensor([2, 4, 1])
    assert torch.autograd.gradcheck(round_trip, (data, lengths), check_batched_grad=True)
    assert torch.autograd.gradgradcheck(round_trip, (data, lengths))
    gradient = torch.func.grad(lambda data: round_trip(data, lengths).sum())(data)
    torch.testing.assert_close(gradient, torch.autograd.grad(by_mask(data, lengths).sum(), data)[0])


def test_the_result_may_change_in_place():
    data = torch.randn(2, 3, 1, requires_grad=True)
    unpack(pack(Padded.from_lengths(data, [1, 3]))).data.mul_(2).sum().backward()
    assert data.grad[..., 0].tolist() == [[2, 0, 0], [2, 2, 2]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["compile", pytest.param("trace", marks=NO_JIT)])
def test_a_graph_holds_for_other_lengths(how):
    example = (torch.randn(3, 4, 2), torch.tensor([2, 4, 1]))
    if how == "trace":
        graph = torch.jit.trace(round_trip, example)
    else:
        graph = torch.compile(round_trip, backend="aot_eager")
    for case in (example, (torch.randn(2, 6, 2), torch.tensor([3, 6]))):
        torch.testing.assert_close(graph(*case), by_mask(*case))


def test_unsorted_indices_alone_are_enough():
    packed = pack(Pad()([[1], [2, 3]]))._replace(sorted_indices=None)
    assert unpack(packed).data.tolist() == [[1, 0], [2, 3]]


@pytest.mark.parametrize(
    "change",
    [
        {"data": torch.ones(4)},
        {"data": torch.ones(2)},
        {"data": torch.ones(())},
        {"batch_sizes": torch.tensor([1, 2])},
        {"batch_sizes": torch.tensor([4, -1])},
        {"batch_sizes": torch.tensor([2.0, 1.0])},
        {"batch_sizes": torch.tensor([[2, 1]])},
        {"sorted_indices": torch.tensor([0, 1])},
        {"unsorted_indices": None},
        {"unsorted_indices": torch.tensor([0, 0]), "sorted_indices": None},
        {"unsorted_indices": torch.tensor([1, 2]), "sorted_indices": None},
        {"unsorted_indices": torch.tensor([0]), "sorted_indices": torch.tensor([0])},
    ],
)
def test_an_inconsistent_packed_sequence_is_refused(change):
    packed = pack(Pad()([[1.0], [2.0, 3.0]]))
    assert type(packed) is PackedSequence
    with pytest.raises(ValueError, match=r"PackedSequence .* Build it with"):
        unpack(packed._replace(**change))


def test_rows_that_cannot_be_packed_are_refused():
    with pytest.raises(ValueError, match="row 0 has length 4"):
        pack(Padded(torch.ones(2, 3), torch.tensor([4, 2]), torch.ones(2, 3, dtype=torch.bool)))
    with pytest.raises(ValueError, match="row 1 is empty"):
        pack(Pad()([[1], []]))
    with pytest.raises(ValueError, match="no rows"):
        pack(Padded.from_lengths(torch.ones(0, 3), []))
    with pytest.raises(ValueError, match="total_length"):
        unpack(pack(Pad()([[1, 2]])), total_length=1)
