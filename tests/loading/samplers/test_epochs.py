import logging
import pickle
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import flat, spread_lengths
from torch.utils.data import DataLoader

from seqbatch import BinPackSampler, BucketSampler, plan_batches

LENGTHS = spread_lengths(60)


def test_the_epoch_advances_at_the_first_batch_and_only_then():
    sampler = BucketSampler(LENGTHS, 4, seed=5)
    len(sampler), iter(sampler), sampler.plan(), sampler.plan(7)
    epochs = [list(sampler) for _ in range(3)]
    assert epochs == [list(plan_batches(LENGTHS, 4, seed=5, epoch=epoch)) for epoch in range(3)]
    assert (sampler.epoch, list(sampler.plan())) == (2, epochs[2])
    assert len({frozenset(map(frozenset, epoch)) for epoch in epochs}) == 3
    sampler.set_epoch(1)
    assert [list(sampler), list(sampler)] == epochs[1:]
    assert list(plan_batches(LENGTHS, 4, seed=6)) not in epochs


def test_asking_for_len_changes_nothing():
    asked, unasked = (BucketSampler([2, 2, 2, 2, 8, 8], max_tokens=8) for _ in range(2))
    for _ in range(20):
        count, batches = len(asked), list(asked)
        assert (count, batches) == (len(batches), list(unasked))


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_workers_see_the_same_epochs(workers, persistent):
    options = {"num_workers": workers, "persistent_workers": persistent, "collate_fn": list}
    loader = DataLoader(range(60), batch_sampler=BucketSampler(LENGTHS, 4), **options)
    assert [list(loader) for _ in range(3)] == [
        list(plan_batches(LENGTHS, 4, epoch=e)) for e in range(3)
    ]


@pytest.mark.parametrize("kind", [BucketSampler, BinPackSampler])
def test_a_sampler_pickles_in_mid_training(kind):
    sampler = kind(LENGTHS, max_tokens=900)
    next(iter(sampler))
    copy = pickle.loads(pickle.dumps(sampler))
    assert list(copy) == list(sampler.plan(1))
    copy.sampler.set_epoch(0)
    assert list(copy) == list(sampler.plan(0))


def ranks(kind, lengths, world, **options):
    return [kind(lengths, rank=rank, world_size=world, **options) for rank in range(world)]


@pytest.mark.filterwarnings("ignore:.*repeated")
@given(
    st.lists(st.integers(0, 12), min_size=1, max_size=40),
    st.integers(1, 7),
    st.sampled_from([{"batch_size": 1}, {"batch_size": 3}, {"max_tokens": 12}, {"max_tokens": 30}]),
    st.sampled_from([{}, {"shuffle": False}, {"num_buckets": 1}, {"boundaries": [3, 8]}]),
)
def test_ranks_take_equal_steps_and_repeat_only_when_they_must(lengths, world, caps, dial):
    samplers = ranks(BucketSampler, lengths, world, **caps, **dial)
    fewest = len(plan_batches(lengths, **caps, **{**dial, "shuffle": False}))
    unavoidable = max(0, -(-fewest // world) * world - len(lengths))
    for epoch in (0, 11):
        plans = [list(sampler.plan(epoch)) for sampler in samplers]
        assert (
            {len(plan) for plan in plans}
            == {len(sampler) for sampler in samplers}
            == {len(plans[0])}
        )
        assert set(flat(flat(plans))) == set(range(len(lengths)))
        assert len(flat(flat(plans))) == len(lengths) + unavoidable
        for batch in flat(plans):
            assert 0 < len(batch) <= caps.get("batch_size", 99)
            assert len(batch) * max(lengths[index] for index in batch) <= caps.get("max_tokens", 99)


def test_five_samples_on_two_ranks_repeat_one_with_one_warning():
    seen = []
    for rank in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            sampler = BucketSampler([4] * 5, max_tokens=4, rank=rank, world_size=2)
            batches = list(sampler)
        assert len(batches) == len(sampler) == 3
        assert ["1 sample will be repeated" in str(warning.message) for warning in caught] == [True]
        seen += flat(batches)
    assert (len(seen), len(set(seen))) == (6, 5)


def test_a_step_costs_every_rank_about_the_same():
    lengths = spread_lengths(20_000)
    samplers = ranks(BucketSampler, lengths, 8, batch_size=16)
    costs = np.array([[len(batch) * lengths[batch].max() for batch in one] for one in samplers])
    assert costs.max(axis=0).sum() <= 1.05 * costs.mean(axis=0).sum()
    assert costs.sum(axis=1).max() < 1.05 * costs.sum(axis=1).min()


@pytest.mark.filterwarnings("ignore:.*repeated")
@given(st.integers(0, 99), st.integers(2, 4), st.integers(1, 6), st.sampled_from([0, 1, 0.5]))
def test_outliers_leave_the_promises_on_ranks_intact(seed, world, size, scale):
    lengths = scale * spread_lengths(500 + seed, seed)
    lengths[: 1 + seed % 9] = 10**5
    plans = [list(sampler) for sampler in ranks(BucketSampler, lengths, world, batch_size=size)]
    assert {len(plan) for plan in plans} == {-(-len(lengths) // (size * world))}
    assert set(flat(flat(plans))) == set(range(len(lengths)))
    assert size == 1 or len(flat(flat(plans))) == len(lengths)
    assert all(0 < len(batch) <= size for batch in flat(plans))


def test_outliers_are_shared_among_the_ranks():
    lengths = np.concatenate([np.full(12, 10_000), spread_lengths(3200 - 12 - 40)])
    plans = [flat(sampler) for sampler in ranks(BucketSampler, lengths, 4, batch_size=16)]
    assert max(sum(index < 12 for index in plan) for plan in plans) <= 6


def test_the_resolved_rank_is_logged(caplog):
    with caplog.at_level(logging.INFO, "seqbatch"):
        list(BucketSampler(LENGTHS, 4, rank=1, world_size=3))
    assert caplog.messages == ["BucketSampler: rank 1 of world size 3 (the arguments)"]
