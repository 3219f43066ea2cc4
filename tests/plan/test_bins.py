from functools import cache, reduce
from itertools import permutations
from operator import add

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import flat, spread_lengths

from seqbatch import BinPackSampler, SeqbatchWarning
from seqbatch._plan.batches import Batches
from seqbatch._plan.bins import compiled_loop, fill, fill_by
from seqbatch._plan.drawn import fit


def plain_fill(values, budget, queue, reserve):
    left, bins = list(range(len(values))), []
    while left:
        chosen = [left.pop()]
        for rank in [rank for rank in queue if rank in left]:
            if values[rank] > budget - sum(values[at] for at in chosen) - reserve:
                break
            chosen.append(rank)
            left.remove(rank)
        while fits := [r for r in left if values[r] <= budget - sum(values[at] for at in chosen)]:
            chosen.append(fits[-1])
            left.remove(fits[-1])
        bins.append(chosen)
    return bins


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=50), st.integers(20, 90), st.integers(0, 9)
)
def test_filling_agrees_with_plain_lists(values, budget, reserve):
    values, queue = sorted(values), np.random.default_rng(budget).permutation(len(values))
    ranks, edges = fill(np.array(values), budget, queue, reserve)
    bins = [part.tolist() for part in np.split(ranks, edges[1:-1])]
    assert bins == plain_fill(values, budget, queue.tolist(), reserve)


@given(st.lists(st.integers(0, 30) | st.floats(0, 30), min_size=1, max_size=60), st.booleans())
def test_bins_hold_each_sample_once_within_the_budget(lengths, shuffle):
    sampler = BinPackSampler(lengths, max_tokens=40.5, shuffle=shuffle)
    for epoch in (0, 9, 10):
        bins = list(sampler.plan(epoch))
        assert len(bins) == len(sampler)
        assert sorted(flat(bins)) == list(range(len(lengths)))
        assert all(sum(lengths[index] for index in one) <= 40.5 for one in bins)


def test_bins_are_full_and_fresh():
    lengths = spread_lengths(20_000)
    sampler = BinPackSampler(lengths, max_tokens=2048)
    assert lengths.sum() / (2048 * len(sampler)) > 0.99
    assert sampler.plan(0).repeat_rate(sampler.plan(1)) < 0.02


def test_what_cannot_be_packed_is_explained():
    with pytest.raises(ValueError, match="sample 1 has length 11"):
        BinPackSampler([3, 11], max_tokens=10)
    with pytest.raises(ValueError, match="Pass their sum"):
        BinPackSampler([[3, 1]], max_tokens=10)
    assert [1] in list(BinPackSampler([3, 11, 0], max_tokens=10, oversize="alone"))


def test_a_bin_of_floats_fits_in_whatever_order_it_is_summed():
    lengths = np.array([0.2, 0.3, 0.4])  # taken from 0.9, longest first, they would leave room
    for batch in BinPackSampler(lengths, max_tokens=0.9, shuffle=False):
        assert max(reduce(add, order) for order in permutations(lengths[batch])) <= 0.9


def test_an_epoch_whose_every_draw_is_too_long_takes_one_that_is_known_to_fit(monkeypatch):
    sampler, draw = BinPackSampler(spread_lengths(200), max_tokens=1000), fit.draw
    one_each = Batches(np.arange(200, dtype=np.int32), np.arange(201))
    monkeypatch.setattr(fit, "draw", lambda p, one: one_each if one.epoch == 99 else draw(p, one))
    batches = list(sampler.plan(99))
    assert (len(batches), sorted(flat(batches))) == (len(sampler), list(range(200)))


@given(
    st.lists(st.integers(0, 40), max_size=60),
    st.sampled_from([1, 0.1]),
    st.integers(1, 90),
    st.sampled_from([None, 0.0, 2.5]),
)
def test_the_kernel_fills_the_very_same_bins(needs_numba, lengths, unit, budget, reserve):
    values = np.sort(np.array(lengths, np.uint16)) * unit
    shuffled = np.random.default_rng(budget).permutation(0 if reserve is None else len(values))
    case = values, budget * unit, shuffled, reserve or 0
    assert compiled_loop() is not None
    np.testing.assert_equal(fill_by(compiled_loop(), *case), fill_by(None, *case))


def test_a_sampler_has_the_same_plan_with_the_kernel(monkeypatch, needs_numba):
    lengths = np.random.default_rng(0).integers(1, 500, 3000)
    expected = list(BinPackSampler(lengths, max_tokens=1000))
    monkeypatch.setattr("seqbatch._plan.bins._LEAST_TO_COMPILE", 1)
    assert compiled_loop() is not None
    monkeypatch.setattr("seqbatch._plan.bins._fill_bins", None)
    assert list(BinPackSampler(lengths, max_tokens=1000)) == expected


def test_a_compiler_that_fails_costs_a_warning(monkeypatch, needs_numba):
    lengths = spread_lengths(200)
    expected = list(BinPackSampler(lengths, max_tokens=1000))
    monkeypatch.setattr("seqbatch._plan.bins._LEAST_TO_COMPILE", 1)
    monkeypatch.setattr("seqbatch._plan.bins.compiled_loop", cache(compiled_loop.__wrapped__))
    monkeypatch.delattr("numba.njit")
    with pytest.warns(SeqbatchWarning, match="bin-packing kernel could not be built") as warned:
        assert list(BinPackSampler(lengths, max_tokens=1000)) == expected
    assert len(warned) == 1
