import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pad_sequence, unpack_sequence
from torch.utils.data import DataLoader

from seqbatch import Pad, PadCollator, to_device

SIDES = st.sampled_from(["left", "right"])


@given(st.lists(st.integers(0, 5), min_size=1, max_size=4), st.booleans(), SIDES)
def test_tensors_are_those_of_pad_sequence(lengths, batch_first, side):
    rows = [torch.randn(length, 2) for length in lengths]
    collate = PadCollator(output="tensor", batch_first=batch_first, side=side, pad_value=7)
    batch = collate([{"x": row, "y": 1, "name": "a"} for row in rows])
    assert torch.equal(batch["x"], pad_sequence(rows, batch_first, 7, side))
    assert batch["x"].is_contiguous()
    assert (batch["y"].tolist(), batch["name"]) == ([1] * len(rows), ["a"] * len(rows))


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), SIDES, st.sampled_from([0, 1]))
def test_packed_fields_hold_the_samples_in_order(lengths, side, axis):
    rows = [torch.randn(length, 2) for length in lengths]
    collate = PadCollator(output="packed", side=side, axis=axis, multiple_of=4)
    one, other = collate([(row.movedim(0, axis),) * 2 for row in rows])
    torch.testing.assert_close(unpack_sequence(one), rows)
    assert torch.equal(one.data, other.data)


def test_time_goes_first_from_any_axis():
    batch = PadCollator(output="tensor", batch_first=False, axis=-1)([torch.ones(3, 5)] * 2)
    assert batch.shape == (5, 2, 3)


def test_it_applies_to_every_rule_that_pads():
    rules = {0: Pad(pad_value=-100), 1: lambda values: Pad()(values), 2: list}
    batch = PadCollator(rules, output="tensor")([([1, 2],) * 3, ([3],) * 3])
    assert [part.tolist() for part in batch[:2]] == [[[1, 2], [3, -100]], [[1, 2], [3, 0]]]
    assert batch[2] == [[1, 2], [3]]


@pytest.mark.slow
def test_a_packed_batch_comes_through_workers_to_an_lstm(device):
    collate = pickle.loads(pickle.dumps(PadCollator(output="packed")))
    samples = [(torch.ones(length, 2), length) for length in (1, 3)]
    [batch] = DataLoader(samples, 2, collate_fn=collate, num_workers=1)
    packed, _ = to_device(batch, device)
    assert type(packed) is PackedSequence
    assert nn.LSTM(2, 3).to(device)(packed)[0].data.shape == (4, 3)
    assert repr(collate) == "PadCollator(output='packed')"


def test_what_a_form_cannot_hold_is_refused_by_name():
    images = [{"image": torch.ones(2, 3)}]
    assert PadCollator(output="tensor", axis=(0, 1))(images)["image"].shape == (1, 2, 3)
    with pytest.raises(ValueError, match="field 'image': output=\"packed\" needs one length axis"):
        PadCollator(output="packed", axis=(0, 1))(images)
    with pytest.raises(ValueError, match="field 'image': batch_first=False needs one length axis"):
        PadCollator(output="tensor", batch_first=False, axis=(0, 1))(images)
    with pytest.raises(ValueError, match="field 'ids': row 1 is empty"):
        PadCollator(output="packed")([{"ids": [1]}, {"ids": []}])
    for output in ("padded", "packed"):
        with pytest.raises(ValueError, match='needs output="tensor"'):
            PadCollator(output=output, batch_first=False)
    with pytest.raises(ValueError, match="output must be one of"):
        PadCollator(output="numpy")
