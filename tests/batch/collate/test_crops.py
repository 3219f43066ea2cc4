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


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("fine", "coarse"), [(100, 25), (200, 50), (100, 100)])
def test_fields_at_two_rates_begin_at_the_same_time(fine, coarse, order):
    rules = {"wave": Pad(truncate=fine, keep="random"), "mel": Pad(truncate=coarse, keep="random")}
    sample = dict([("wave", np.arange(1000)), ("mel", np.arange(0, 1000, 4))][::order])
    batch = PadCollator(rules)([sample] * 200)
    starts = batch["wave"].data[:, 0]
    assert starts.equal(batch["mel"].data[:, 0])
    assert starts.max() > 0.9 * (1000 - 4 * coarse)
    assert set(batch["wave"].lengths.tolist() + batch["mel"].lengths.tolist()) == {fine, coarse}
    sample["mel"] = np.arange(0, 1001, 4)  # as from a centred spectrogram
    batch = PadCollator(rules)([sample] * 200)
    assert fine == coarse or (batch["wave"].data - batch["mel"].data[:, :1])[:, 0].abs().max() <= 8


def test_an_unrelated_field_does_not_hold_a_crop_back():
    rules = {0: CROP, 1: CROP, 2: Pad(truncate=4)}
    long, *_ = PadCollator(rules)([(np.arange(1001), np.arange(5), np.arange(9))] * 200)
    assert long.data.max() > 900


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("rate", [1, 2])
def test_a_random_crop_beside_a_plain_cut_of_the_same_steps_is_refused(order, rate):
    sample = dict([("x", np.arange(9)), ("y", np.arange(9 * rate))][::order])
    with pytest.raises(ValueError, match='Give both keep="random"'):
        PadCollator({"x": CROP, "y": Pad(truncate=4 * rate)})([sample])


def test_crops_repeat_after_a_resume_that_restores_the_generator():
    loader = DataLoader([np.arange(10**5)] * 4, collate_fn=PadCollator(CROP))
    batches = iter(loader)
    next(batches)
    saved = torch.get_rng_state()
    expected = next(batches).data
    resumed = iter(loader)
    torch.set_rng_state(saved)
    assert next(resumed).data.equal(expected)
