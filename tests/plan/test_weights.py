import math
import pickle
import warnings
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from set_ups import check_batch, on_ranks, set_ups
from support import flat, spread_lengths

from seqbatch import BinPackSampler, BucketSampler, balanced_weights, plan_batches
from seqbatch._plan.minimum import Minimum

LENGTHS = spread_lengths(1000)
LABELS = np.arange(1000) >= 900


@settings(max_examples=settings().max_examples // 3)
@given(set_ups(), st.integers(1, 3), st.booleans())
def test_every_promise_holds_for_any_mix_of_options(set_up, world, last_resort):
    kind, lengths, options = set_up
    weights = np.array(options.get("weights", [1] * len(lengths)))
    size, ids = options.get("epoch_size", len(lengths)), options.get("keep_apart", range(99))
    dues = size * weights / weights.sum()
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        samplers = on_ranks(kind, lengths, options, world)
        if last_resort:
            patch.setattr(Minimum, "can_fill", lambda *_: False)
        epochs = [[list(sampler.plan(epoch)) for sampler in samplers] for epoch in (0, 9, 10)]
    said = " ".join(str(warning.message) for warning in caught)
    for plans in epochs:
        assert {len(plan) for plan in plans} == {len(samplers[0])}
        counts = np.bincount(np.array(flat(flat(plans)), int), minlength=len(lengths))
        if not options.get("drop_last"):
            assert (counts >= np.floor(dues - 1e-9)).all()
            assert counts.sum() == (len(flat(plans)) if "repeated" in said else size)
        if "repeated" not in said and "left out" not in said:
            assert (counts <= np.ceil(dues + 1e-9) * (dues > 0)).all()
        for batch in flat(plans):
            check_batch(batch, kind, lengths, options)
            assert len({ids[index] for index in batch}) == len(batch) or "apart" in said
        if not (last_resort or "boundaries" in options):
            members = Counter(ids[index] for index in flat(flat(plans)))
            if 2 * max(members.values(), default=0) < len(flat(plans)):
                assert all(len({ids[at] for at in batch}) == len(batch) for batch in flat(plans))


def test_balanced_classes_get_half_of_every_epoch_each():
    sampler = BucketSampler(LENGTHS, 32, weights=balanced_weights(LABELS))
    for _ in range(10):
        batches = list(sampler)
        assert len(batches) == len(sampler) == 32
        assert abs(LABELS[flat(batches)].sum() - 500) <= 1
        assert all(len(set(batch)) == len(batch) for batch in batches)


@pytest.mark.parametrize("size", [100, 2500])
@pytest.mark.parametrize("cap", [{"batch_size": 8}, {"max_tokens": 900}])
def test_over_twenty_epochs_each_count_is_within_3_of_its_due(size, cap):
    weights = np.random.default_rng(0).uniform(0, 1, 1000) * (np.arange(1000) % 7 > 0)
    sampler = BucketSampler(LENGTHS, weights=weights, epoch_size=size, **cap)
    counts = np.bincount(flat(sampler.plan(e).indices for e in range(5, 25)), minlength=1000)
    assert abs(counts - 20 * size * weights / weights.sum()).max() <= 3
    assert not counts[::7].any()


def test_a_small_epoch_covers_a_large_source_and_does_not_follow_its_order():
    sampler = BucketSampler([5] * 1000, 10, epoch_size=100)
    epochs = [flat(sampler) for _ in range(20)]
    assert set(flat(epochs)) == set(range(1000))
    assert len({index % 10 for index in epochs[0]}) > 5


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (BucketSampler, {"batch_size": 32}),
        (BucketSampler, {"batch_size": 32, "bucket_size": 32, "rank": 1, "world_size": 3}),
        (BucketSampler, {"max_tokens": 2000}),
        (BucketSampler, {"max_tokens": 2000, "min_batch_size": 2}),
        (BinPackSampler, {"max_tokens": 2000}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_sets_under_half_the_batches_are_apart(kind, options):
    ids = np.argsort(np.argsort(LENGTHS)) // 15  # the worst case: each set is of one length
    sampler = kind(LENGTHS, keep_apart=[f"query {number}" for number in ids], **options)
    for epoch in range(12):
        assert all(len(set(ids[batch])) == len(batch) for batch in sampler.plan(epoch))


def test_a_larger_set_is_spread_evenly_with_one_warning():
    sampler = BucketSampler(LENGTHS, 20, weights=[250] + [1] * 999)
    with pytest.warns(UserWarning, match=r"20\d copies of one sample") as warned:
        batches = flat(sampler.plan(epoch) for epoch in range(3))
    assert (len(warned), max(batch.count(0) for batch in batches)) == (1, 5)


def test_the_repeat_rate_counts_every_copy():
    one, other = (plan_batches(LENGTHS[:90], 4, epoch_size=250, epoch=e) for e in (0, 1))
    pairs, again = ([p for b in plan for p in combinations(sorted(b), 2)] for plan in (one, other))
    assert one.repeat_rate(other) == pytest.approx(np.mean([pair in again for pair in pairs]))


def test_parts_count_samples_or_lengths():
    labels, lengths = ["a", "a", "a", "a", "b"], np.array([1, 1, 1, 1, 36])

    def share_of_b(weights, amounts=1):
        return (weights * amounts)[4] / (weights * amounts).sum()

    assert share_of_b(balanced_weights(labels, {"a": 7, "b": 3})) == pytest.approx(0.3)
    assert share_of_b(balanced_weights(labels, temperature=2)) == pytest.approx(1 / 3)
    assert share_of_b(balanced_weights(labels, lengths=lengths), lengths) == pytest.approx(0.5)
    by_hours = balanced_weights(labels, temperature=2, lengths=lengths)
    assert share_of_b(by_hours, lengths) == pytest.approx(0.75)
    assert balanced_weights(labels, {"a": 0, "b": 1}).tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("form", [list, np.array, torch.tensor, lambda x: list(torch.tensor(x))])
def test_labels_come_in_any_form(form):
    assert balanced_weights(form([3, 1, 3]), {1: 1, 3: 1}).tolist() == [0.25, 0.5, 0.25]


def test_cost_is_what_the_cap_counts_and_padding_stays_in_lengths():
    lengths = (300 * LENGTHS // LENGTHS.max()).astype(np.uint16)  # whose squares overflow
    sampler = BucketSampler(lengths, max_tokens=10**5, cost=lambda n: n**2)
    plan, wide = pickle.loads(pickle.dumps(sampler)).plan(), lengths.astype(int)
    assert 0.9e5 < max(len(batch) * wide[batch].max() ** 2 for batch in plan) <= 10**5
    padded = sum(len(batch) * wide[batch].max() for batch in plan)
    assert plan.padding == pytest.approx(1 - wide.sum() / padded)
    joined = plan_batches([[1, 9], [9, 1]], max_tokens=20, cost=lambda pairs: pairs.sum(axis=1))
    assert len(joined) == 1


def test_ranks_are_balanced_by_the_cost():
    pairs = np.stack([LENGTHS, LENGTHS[::-1] * 9], axis=1)
    options = {"cost": lambda pairs: pairs[:, 0], "world_size": 2, "num_buckets": 1}
    plans = [plan_batches(pairs, 4, rank=rank, **options) for rank in range(2)]
    costs = np.array([[LENGTHS[batch].max() for batch in plan] for plan in plans])
    assert costs.max(axis=0).sum() < 1.03 * costs.mean(axis=0).sum()


def sizes(*arguments, **options):
    return Counter(map(len, plan_batches(*arguments, **options)))


def test_batches_are_cut_to_hold_the_minimum():
    assert sizes([4] * 5, max_tokens=16, min_batch_size=2) == {3: 1, 2: 1}
    assert sizes(LENGTHS[:33], 32, min_batch_size=2) == {31: 1, 2: 1}
    assert sizes([4] * 5, max_tokens=8, min_batch_size=2, drop_last=True) == {2: 2}
    options = {"min_batch_size": 2, "drop_last": True}
    assert sizes([1, 1, 1, 9], 4, boundaries=[5], **options) == {3: 1}
    assert sizes([4] * 6, max_tokens=8, rank=0, world_size=2, **options) == {2: 1}
    with pytest.warns(UserWarning, match="around 1 sample: 2. Such samples are left out"):
        assert sizes([1, 1, 9], max_tokens=10, **options) == {2: 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": [1, -1, 1]}, "sample 1 has -1"),
        ({"weights": [1, 1, math.nan]}, "sample 2 has nan"),
        ({"weights": [0, 0, 0]}, "all zero"),
        ({"weights": [1, 1]}, "2 entries, but there are 3"),
        ({"weights": ["1", "2", "3"]}, "balanced_weights"),
        ({"weights": [0, 0, 1], "max_tokens": 4, "oversize": "skip"}, "left out"),
        ({"epoch_size": 0}, "at least 1"),
        ({"epoch_size": 2**31}, "the limit"),
        ({"keep_apart": [1, 2]}, "keep_apart has 2 entries"),
        ({"keep_apart": [1, None, 2]}, "None for sample 1"),
        ({"keep_apart": [[1], [2], [3]]}, "one number or string"),
        ({"cost": 3}, "function"),
        ({"cost": lambda n: 10 - n}, "never fall.* 8 for 2 and 7 for 3"),
        ({"cost": lambda n: n - 3}, "not negative.* -1 for length 2"),
        ({"cost": lambda n: n[:, None]}, r"shape \(3,\).* shape \(3, 1\)"),
        ({"cost": lambda n: n * 9, "max_tokens": 30}, "sample 2 has cost 45"),
        ({"min_batch_size": 3}, "over batch_size"),
        ({"min_batch_size": 2, "oversize": "alone"}, "alone"),
        ({"min_batch_size": 2}, "3 samples must go into 2 batches, so one would fall below"),
        ({"min_batch_size": 2, "max_tokens": 9}, "no room.* 1 sample: 2"),
        ({"min_batch_size": 2, "boundaries": [3]}, "1 sample in bucket 1 of boundaries"),
        ({"min_batch_size": 2, "batch_size": 3, "rank": 0, "world_size": 2}, "on 2 ranks"),
    ],
)
def test_bad_arguments_say_what_to_do(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        BucketSampler([2, 3, 5], **{"batch_size": 2, "world_size": 1, **options})


def test_a_cost_of_pairs_may_not_fall_in_either_column():
    with pytest.raises(ValueError, match=r"never fall.*\[5, 1\] and 3 for \[5, 2\]"):
        plan_batches([[5, 1], [7, 2]], 2, cost=lambda pairs: pairs[:, 0] - pairs[:, 1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shares": {"a": 1}}, "missing the label 'b'"),
        ({"shares": {"a": 1, "b": 1, "B": 1}}, "no sample has that label"),
        ({"shares": {"a": 1, "b": -1}}, "at least 0"),
        ({"shares": {"a": 0, "b": 0}}, "share is 0"),
        ({"shares": [1, 1]}, "must map"),
        ({"shares": {"a": 1, "b": 1}, "temperature": 2}, "only one"),
        ({"temperature": 0}, "above 0"),
        ({"lengths": [1]}, "2 entries, but there are 1"),
        ({"lengths": [1, 0]}, "'b' all have length 0"),
    ],
)
def test_bad_shares_say_what_to_do(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        balanced_weights(["a", "b"], **options)
