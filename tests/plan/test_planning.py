import math
import warnings
from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import flat, python, spread_lengths

from seqbatch import BinPackSampler, BucketSampler, SeqbatchWarning, plan_batches
from seqbatch._plan.schedule import RepeatedSamplesWarning

BUCKETS = st.one_of(
    st.just({}),
    st.fixed_dictionaries({"bucket_size": st.integers(1, 80)}),
    st.fixed_dictionaries({"num_buckets": st.integers(1, 80)}),
    st.fixed_dictionaries({"boundaries": st.sets(st.integers(0, 40), max_size=4).map(sorted)}),
)
NUMBERS = st.sampled_from([st.integers(0, 40), st.integers(3, 5), st.floats(0, 40)])
LENGTHS = NUMBERS.flatmap(
    lambda n: (
        st.lists(n, min_size=1, max_size=70) | st.lists(st.tuples(n, n), min_size=1, max_size=70)
    )
)


@given(
    LENGTHS, st.none() | st.integers(1, 9), st.none() | st.floats(40, 200), BUCKETS, st.booleans()
)
def test_every_epoch_has_each_sample_once_within_the_caps(
    lengths, size, budget, buckets_by, shuffle
):
    size = size or (None if budget else 4)
    sampler = BucketSampler(lengths, size, max_tokens=budget, shuffle=shuffle, **buckets_by)
    table, count = np.array(lengths).reshape(len(lengths), -1), len(sampler)
    for epoch in (0, 1, 9, 10, 11):
        batches = list(sampler.plan(epoch))
        assert sorted(flat(batches)) == list(range(len(lengths)))
        assert len(batches) == count
        for batch in batches:
            assert 0 < len(batch) <= (size or math.inf)
            assert len(batch) * table[batch].max() <= (budget or math.inf)
            buckets = np.searchsorted(buckets_by.get("boundaries", []), table[batch, 0])
            assert len(set(buckets)) == 1
    if budget is None and "boundaries" not in buckets_by:
        assert count == math.ceil(len(lengths) / size)


@given(LENGTHS, st.integers(1, 9), BUCKETS)
def test_the_figures_match_their_definitions(lengths, size, buckets_by):
    one, other = (plan_batches(lengths, size, epoch=epoch, **buckets_by) for epoch in (0, 1))
    table = np.array(lengths).reshape(len(lengths), -1)
    padded = sum(len(batch) * table[batch].max(axis=0).sum() for batch in one)
    assert one.padding == pytest.approx(1 - table.sum() / padded if padded else 0, abs=1e-9)
    pairs, again = ({p for b in plan for p in combinations(sorted(b), 2)} for plan in (one, other))
    assert one.repeat_rate(other) == pytest.approx(len(pairs & again) / max(len(pairs), 1))
    assert one.indices.tolist() == flat(one)
    assert {type(index) for index in flat(one)} == {int}


def test_bucket_size_trades_padding_for_repeats():
    lengths = spread_lengths(6400)
    plans = [
        [plan_batches(lengths, 32, bucket_size=size, epoch=epoch) for epoch in (0, 1)]
        for size in (32, 128, 800, 3200, 6400)
    ]
    paddings, repeats = [p.padding for p, _ in plans], [p.repeat_rate(q) for p, q in plans]
    assert paddings == sorted(paddings)
    assert repeats == sorted(repeats, reverse=True)
    assert paddings[0] == pytest.approx(1 - lengths.sum() / (32 * np.sort(lengths)[31::32].sum()))
    assert repeats[-1] == pytest.approx(31 / 6399, rel=0.15)


def test_bucket_size_and_num_buckets_are_one_setting():
    lengths = spread_lengths(1000)
    assert list(plan_batches(lengths, 8, bucket_size=100)) == list(
        plan_batches(lengths, 8, num_buckets=10)
    )


@pytest.mark.parametrize("count", [100, 400])
def test_many_buckets_keep_their_meaning(count):
    lengths = np.random.default_rng(0).uniform(1, 100, 51_200)
    plans = [plan_batches(lengths, 16, num_buckets=count, epoch=epoch) for epoch in range(6)]
    repeats = np.mean([one.repeat_rate(other) for one, other in combinations(plans, 2)])
    assert 0.5 < repeats / (15 / (51_200 / count - 1)) < 1.05
    assert plans[0].padding < 1.1 / count


def test_cuts_beat_equal_buckets_on_a_heavy_tail():
    lengths = np.random.default_rng(0).lognormal(4, 1.2, 20_000)
    equal = plan_batches(lengths, 32, boundaries=np.quantile(lengths, np.arange(1, 16) / 16))
    assert plan_batches(lengths, 32, num_buckets=16).padding < 0.7 * equal.padding


def test_a_cut_stays_in_the_gap_between_clusters():
    lengths = np.concatenate([np.linspace(10, 12, 1600), np.linspace(1000, 1010, 640)])
    assert all(plan_batches(lengths, 32, num_buckets=2, epoch=e).padding < 0.01 for e in range(8))


def test_pairs_are_bucketed_in_both_columns():
    pairs = np.stack([spread_lengths(8000, 1), spread_lengths(8000, 2)], axis=1)
    by_sum = plan_batches(pairs.sum(axis=1), 32, num_buckets=64)
    padded = sum(len(batch) * pairs[batch].max(axis=0).sum() for batch in by_sum)
    assert plan_batches(pairs, 32, num_buckets=64).padding < 0.7 * (1 - pairs.sum() / padded)


def test_each_column_can_have_its_own_budget():
    pairs = np.stack([spread_lengths(300) / 100, 1000 * spread_lengths(300, 1)], axis=1)
    batches = list(plan_batches(pairs, max_tokens=(20.0, None)))
    assert max(len(batch) * pairs[batch, 0].max() for batch in batches) <= 20
    assert max(map(len, batches)) > 10


def test_float_caps_hold_in_float64():
    assert {len(batch) for batch in plan_batches([0.1] * 6, max_tokens=0.3)} == {2}  # 3 × 0.1 > 0.3
    assert max(map(len, plan_batches([0.1] * 34, max_tokens=1.7))) == 16  # though 1.7 / 0.1 == 17
    assert len(plan_batches(np.full(6, 0.1, np.float32), max_tokens=0.2)) == 6


def test_len_holds_in_every_epoch_under_max_tokens():
    sampler = BucketSampler(spread_lengths(500), max_tokens=1000, num_buckets=2)
    assert {len(list(sampler)) for _ in range(60)} == {len(sampler)}


def test_an_oversize_sample_is_refused_kept_alone_or_skipped():
    with pytest.raises(ValueError, match=r"sample 1 has length 11, over max_tokens=10\b"):
        BucketSampler([3, 11, 4], max_tokens=10)
    assert [1] in list(BucketSampler([3, 11, 4, 0], max_tokens=10, oversize="alone"))
    assert sorted(flat(BucketSampler([3, 11, 4], max_tokens=10, oversize="skip"))) == [0, 2]
    empty = plan_batches([11], max_tokens=10, oversize="skip")
    assert (list(empty), empty.padding, empty.repeat_rate(empty)) == ([], 0.0, 0.0)


@pytest.mark.parametrize("sampler", [BucketSampler, BinPackSampler])
@pytest.mark.parametrize(("oversize", "fate"), [("alone", "batch of its own"), ("skip", "skipped")])
def test_the_oversize_that_was_asked_for_is_logged(caplog, recwarn, sampler, oversize, fate):
    caplog.set_level("INFO", "seqbatch")
    list(sampler([3, 11, 4], max_tokens=10, oversize=oversize))
    [message] = [message for message in caplog.messages if "max_tokens" in message]
    assert message.startswith("sample 1 has length 11, over max_tokens=10.")
    assert fate in message
    assert not recwarn


@pytest.mark.parametrize("options", [{}, {"shapes": 2}])
def test_repeated_samples_have_a_warning_of_their_own_class(options):
    with pytest.warns(RepeatedSamplesWarning, match="1 sample will be repeated in each epoch"):
        plan_batches([1, 2, 3], 1, rank=0, world_size=2, **options)
    assert issubclass(RepeatedSamplesWarning, SeqbatchWarning)


@given(st.integers(1, 90), st.integers(1, 8), st.integers(1, 3), BUCKETS, st.booleans())
def test_drop_last_leaves_out_the_remainder(count, size, world, buckets_by, shuffle):
    options = {"drop_last": True, "world_size": world, "shuffle": shuffle, **buckets_by}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "drop_last")
        plans = [
            plan_batches(spread_lengths(count) % 40, size, rank=r, **options) for r in range(world)
        ]
    seen = flat(flat(plans))
    assert len(set(seen)) == len(seen) == count - count % (size * world)
    assert "boundaries" in buckets_by or all(len(batch) == size for batch in flat(plans))


def test_drop_last_drops_other_samples_in_each_epoch():
    sampler = BucketSampler(range(103), 10, drop_last=True)
    assert len({frozenset(flat(sampler)) for _ in range(5)}) == 5
    with pytest.warns(UserWarning, match="leaves no batch"):
        assert len(BucketSampler([1, 2], 3, drop_last=True)) == 0


def test_evaluation_order_is_sorted_and_can_be_undone():
    lengths = spread_lengths(50)
    sampler = BucketSampler(lengths, 8, shuffle=False)
    plan = sampler.plan()
    assert list(sampler) == list(sampler) == list(plan)
    assert lengths[plan.indices].tolist() == sorted(lengths, reverse=True)
    assert plan.restore(iter(plan.indices.tolist())) == list(range(50))
    assert plan.restore(lengths[plan.indices]).tolist() == lengths.tolist()
    assert torch.equal(plan.restore(torch.tensor(plan.indices)), torch.arange(50))
    with pytest.raises(ValueError, match="7 entries, but the plan has 50 samples"):
        plan.restore(list(plan))


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor, iter, np.uint8, np.float32])
def test_lengths_come_in_any_form(form):
    assert list(plan_batches(form([5, 1, 9, 3]), 2, shuffle=False)) == [[2, 0], [3, 1]]


def test_a_mix_of_integers_and_floats_is_not_cut():
    assert list(plan_batches([1, 1.5, 1.2], 1, shuffle=False)) == [[1], [2], [0]]


def test_later_changes_to_lengths_have_no_effect():
    lengths = spread_lengths(40).astype(float)
    sampler = BucketSampler(lengths, max_tokens=900)
    expected = list(plan_batches(lengths, max_tokens=900, epoch=3))
    lengths[:] = 1
    assert list(sampler.plan(3)) == expected


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([], {}, "lengths is empty"),
        ([1, -2], {}, "sample 1 has length -2"),
        ([1, math.nan], {}, "sample 1 has length nan"),
        ([1, math.inf], {}, "sample 1 has length inf"),
        ([1, None], {}, "entry 1 is None"),
        (["3"], {}, "must be numbers"),
        (7, {}, "from_dataset"),
        (torch.utils.data.TensorDataset(torch.ones(3)), {}, "from_dataset"),
        ([torch.ones(2), torch.ones(3)], {}, "from_dataset"),
        (np.ones((3, 2, 2)), {}, "from_dataset"),
        (torch.utils.data.SequentialSampler(range(3)), {}, "use_distributed_sampler=False"),
        (np.broadcast_to(1, 2**31), {}, "the limit is 2,147,483,647"),
        ([1], {"batch_size": None}, "needs a cap"),
        ([1], {"batch_size": 0}, "at least 1"),
        ([1], {"batch_size": True}, "whole number"),
        ([1], {"max_tokens": math.nan}, "finite"),
        ([1], {"max_tokens": (4, 4)}, "2 entries, but lengths has 1 column"),
        ([1], {"bucket_size": 4, "num_buckets": 2}, "bucket_size and num_buckets"),
        ([1], {"boundaries": [5, 2]}, "increasing"),
        ([1], {"max_tokens": 4, "drop_last": True}, "drop_last"),
        ([1], {"oversize": "cut"}, "'alone'"),
        ([1], {"seed": -1}, "seed"),
        ([1], {"rank": 2, "world_size": 2}, "outside world_size=2"),
        ([1], {"rank": 1}, "both"),
    ],
)
def test_bad_arguments_say_what_to_do(lengths, options, message):
    for build in (plan_batches, BucketSampler):
        with pytest.raises((ValueError, TypeError), match=message):
            list(build(lengths, **{"batch_size": 2, **options}))


@pytest.mark.slow
def test_planning_never_imports_torch():
    code = "import sys, seqbatch; seqbatch.plan_batches([1, 2], 1); print('torch' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"


@pytest.mark.parametrize("name", ["librispeech", "commonvoice", "ami", "imdb", "gsm8k"])
def test_real_lengths_fill_their_budget(data, name):
    lengths = np.loadtxt(data / "lengths" / f"{name}.csv", delimiter=",", skiprows=1, usecols=0)
    budget = max(32 * lengths.mean(), lengths.max())
    plan = plan_batches(lengths, max_tokens=budget)
    assert max(len(batch) * lengths[batch].max() for batch in plan) <= budget
    assert lengths.sum() / (len(plan) * budget) >= 0.88


def test_no_rank_always_gets_the_costlier_batch_of_a_step():
    lengths = spread_lengths(4000)
    first, second = (
        np.array([len(batch) * lengths[batch].max() for batch in plan])
        for plan in (plan_batches(lengths, 8, rank=rank, world_size=2) for rank in (0, 1))
    )
    assert 0.35 < (first > second).sum() / (first != second).sum() < 0.65
