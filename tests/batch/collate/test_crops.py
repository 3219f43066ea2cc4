import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from seqbatch import Pad, PadCollator

CROP = Pad(truncate=4, keep="random")


@given(st.lists(st.integers(0, 12), min_size=1, max_size=5), st.booleans())
def test_a_samples_fields_of_one_length_are_cut_at_one_place(lengths, has_shapes):
    rules = {
        "ids": CROP,
        "wide": Pad(truncate=4, keep="random", axis=1),
        "next": Pad(truncate=5, keep="random"),
        "words": Pad(truncate=4, keep="random", axis=(0, 1)),
    }
    samples = [
        {
            "ids": list(range(n)),
            "wide": torch.arange(n).expand(2, n),
            "next": np.arange(n),
            "words": [[step] * (1 + step % 2) for step in range(n)],
        }
        for n in lengths
    ]
    batch = PadCollator(
        rules, shapes=[(len(lengths), 4), (len(lengths), 5)] if has_shapes else None
    )(samples)
    for row, length in enumerate(lengths):
        size = min(length, 4)
        assert batch["ids"].lengths[row] == size
        ids = batch["ids"].data[row, :size].tolist()
        assert np.diff(ids).tolist() == [1] * (size - 1)
        assert batch["wide"].data[row, 1, :size].tolist() == ids
        assert batch["next"].data[row, :size].tolist() == ids
        assert not size or batch["words"].data[row, :size, 0].tolist() == ids


def test_every_place_is_as_likely_on_each_axis():
    rule = Pad(truncate=4, keep="random", axis=(0, 1))
    corners = rule([np.arange(36).reshape(6, 6)] * 1800).data[:, 0, 0]
    places, counts = corners.unique(return_counts=True)
    assert places.tolist() == [0, 1, 2, 6, 7, 8, 12, 13, 14]
    assert counts.min() > 160


def test_other_rules_draw_nothing_and_a_crop_needs_a_size():
    before = torch.get_rng_state()
    PadCollator(Pad(truncate=2, keep="end"))([[1, 2, 3]])
    assert torch.equal(before, torch.get_rng_state())
    with pytest.raises(ValueError, match="keep has no effect without truncate"):
        Pad(keep="random")


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_crops_differ_between_workers_and_epochs_and_repeat_under_one_seed(workers):
    collator = pickle.loads(pickle.dumps(PadCollator(CROP)))
    loader = DataLoader([np.arange(10**5)] * 2, collate_fn=collator, num_workers=workers)

    def two_epochs():
        torch.manual_seed(1)
        return [batch.data[0, 0].item() for _ in range(2) for batch in loader]

    starts = two_epochs()
    assert len(set(starts)) == 4
    assert starts == two_epochs()
