import warnings
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import flat, spread_lengths

from seqbatch import BucketSampler, PadCollator, plan_batches
from seqbatch._plan.shapes import best_widths

LENGTHS = spread_lengths(1003)


def quadratic(n):
    return 2 + n + n**2 / 16


@st.composite
def settings(draw):
    lengths = draw(st.lists(st.integers(0, 40), min_size=1, max_size=80))
    options = {"shuffle": draw(st.booleans()), "drop_last": draw(st.booleans())}
    options["shapes"] = draw(st.integers(1 if options["drop_last"] else 2, 6))
    options["heaviest_first"] = draw(st.booleans())
    cap = draw(st.sampled_from(["batch_size", "max_tokens", "both", "cost"]))
    if cap in ("batch_size", "both"):
        options["batch_size"] = draw(st.integers(1, 7))
    if cap in ("max_tokens", "both"):
        options["max_tokens"] = draw(st.integers(40, 150))
    if cap == "cost":
        options |= {"max_tokens": draw(st.integers(142, 400)), "cost": quadratic}
    return lengths, options, draw(st.integers(1, 4))


@given(settings())
def test_ranks_get_each_sample_once_in_few_shapes_within_the_caps(setting):
    lengths, options, ranks = setting
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        samplers = [
            BucketSampler(lengths, rank=r, world_size=ranks, **options) for r in range(ranks)
        ]
        shapes = BucketSampler(lengths, **options).shapes
    assert all(sampler.shapes == shapes for sampler in samplers)
    assert [width for _, width in shapes] == sorted({width for _, width in shapes})
    for count, width in shapes:
        assert count <= options.get("batch_size", count)
        assert count * options.get("cost", int)(width) <= options.get("max_tokens", np.inf)

    collate = PadCollator(shapes=shapes)
    seen = [set() for _ in samplers]
    for epoch in range(3):
        plans = [list(sampler.plan(epoch)) for sampler in samplers]
        assert {len(plan) for plan in plans} == {len(samplers[0])}
        for own, plan in zip(seen, plans, strict=True):
            own |= {tuple(collate([[1] * lengths[i] for i in batch]).data.shape) for batch in plan}
        counts = Counter(flat(flat(plans)))
        if options["drop_last"]:
            assert set(counts.values()) <= {1}
            assert len(lengths) - len(counts) < shapes[-1][0] * ranks
        else:
            assert len(counts) == len(lengths)
            repeats = counts.total() - len(lengths)
            assert repeats < ranks
            assert bool(repeats) == any("repeated" in str(one.message) for one in caught)
        uneven = [step for step in zip(*plans, strict=True) if len(set(map(len, step))) > 1]
        assert len(uneven) <= (0 if options["drop_last"] else 1)
    for own in seen:
        assert len(own) <= options["shapes"]
        assert len(own - set(shapes)) <= (0 if options["drop_last"] else 1)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=25), st.integers(1, 4))
def test_the_widths_pad_as_little_as_any_others(lengths, most):
    def size(widths):
        return sum(min(width for width in widths if width >= length) for length in lengths)

    distinct, counts = np.unique(lengths, return_counts=True)
    others = combinations(distinct[:-1], min(most, len(distinct)) - 1)
    least = min(size([*widths, distinct[-1]]) for widths in others)
    assert size(best_widths(distinct, counts, most)) == least


def widths_by_trying_every_pair(distinct, counts, most):
    totals = counts.cumsum()
    between = (totals[:, None] - totals) * distinct[:, None].astype(float)
    between[np.triu_indices(len(distinct))] = np.inf
    least = totals * distinct
    narrower = []
    for _ in range(min(most, len(distinct)) - 1):
        narrower.append((between + least).argmin(axis=1))
        least = (between + least).min(axis=1)
    chosen = [len(distinct) - 1]
    for choices in reversed(narrower):
        chosen.append(choices[chosen[-1]])
    return distinct[chosen[::-1]].tolist()


@given(st.integers(1, 300), st.integers(1, 40), st.sampled_from([2, 3, 100]), st.integers(0, 99))
def test_the_widths_are_those_of_the_plain_search_also_in_a_tie(size, most, spread, seed):
    gaps, counts = np.random.default_rng(seed).integers(1, spread, (2, size))
    distinct = gaps.cumsum()
    expected = widths_by_trying_every_pair(distinct, counts, most)
    assert best_widths(distinct, counts, most) == expected


def test_many_distinct_lengths_pad_nearly_as_little_as_by_trying_all(monkeypatch):
    lengths = np.random.default_rng(0).lognormal(6, 1, 4000).astype(int)
    quick = plan_batches(lengths, 4, shapes=8).padding
    monkeypatch.setattr("seqbatch._plan.shapes._CANDIDATES", 10_000)
    assert quick == pytest.approx(plan_batches(lengths, 4, shapes=8).padding, abs=0.003)


def test_the_padding_is_that_of_the_planned_widths():
    sampler = BucketSampler(LENGTHS, max_tokens=2000, shapes=4)
    collate = PadCollator(shapes=sampler.shapes)
    size = sum(collate([[1] * n for n in LENGTHS[batch]]).data.numel() for batch in sampler)
    assert sampler.plan().padding == pytest.approx(1 - LENGTHS.sum() / size)
    assert list(sampler.plan()) == list(plan_batches(LENGTHS, max_tokens=2000, shapes=4))


def test_each_epoch_has_new_batches_in_no_order_of_width():
    sampler = BucketSampler(LENGTHS, 8, shapes=4)
    assert sampler.plan(0).repeat_rate(sampler.plan(1)) < 0.1
    widths = [LENGTHS[batch].max() for batch in sampler]
    assert abs(np.corrcoef(widths, range(len(widths)))[0, 1]) < 0.3


def test_without_shuffling_the_widest_come_first():
    sampler = BucketSampler(LENGTHS, 8, shapes=4, shuffle=False)
    assert LENGTHS.argmax() in next(iter(sampler))
    assert sampler.plan().restore(flat(sampler)) == list(range(1003))


@pytest.mark.parametrize("caps", [{"batch_size": 16}, {"max_tokens": 4000}])
def test_drop_last_on_eight_ranks_trains_on_the_longest_as_often(caps):
    times = np.zeros(len(LENGTHS))
    for rank in range(8):
        sampler = BucketSampler(LENGTHS, shapes=6, drop_last=True, rank=rank, world_size=8, **caps)
        for epoch in range(40):
            times[sampler.plan(epoch).indices] += 1
    assert 20 < times.min() < 40
    assert times[np.argsort(LENGTHS)[-20:]].mean() == pytest.approx(times.mean(), rel=0.05)


def test_skipped_samples_decide_no_width():
    sampler = BucketSampler([2, 50, 4, 4], max_tokens=8, shapes=2, oversize="skip")
    assert sampler.shapes == [(2, 4)]
    assert sorted(flat(sampler)) == [0, 2, 3]


def test_whole_lengths_may_be_floats():
    assert BucketSampler([2.0, 4.0], 2, shapes=2).shapes == [(2, 4)]


def test_a_sampler_without_shapes_lists_none():
    assert BucketSampler(LENGTHS, 8).shapes is None


@pytest.mark.filterwarnings("ignore:sample 2 has")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": 1}, "at least 2.*drop_last=True"),
        ({"shapes": 0, "drop_last": True}, "it may be 1"),
        ({"shapes": 257}, "the limit is 256"),
        ({"lengths": [1.0, 2.5]}, "sample 1 has length 2.5.*frames"),
        ({"lengths": [[1, 2], [3, 4]]}, r"numpy\.max"),
        ({"bucket_size": 2}, "Leave out bucket_size"),
        ({"num_buckets": 2}, "Leave out num_buckets"),
        ({"boundaries": [2]}, "Leave out boundaries"),
        ({"weights": [1, 1, 2]}, "Leave out weights"),
        ({"epoch_size": 2}, "Leave out epoch_size"),
        ({"keep_apart": [1, 1, 2]}, "Leave out keep_apart"),
        ({"min_batch_size": 2}, "Leave out min_batch_size"),
        ({"max_tokens": 5, "oversize": "alone"}, 'oversize="skip"'),
    ],
)
def test_what_cannot_have_fixed_shapes_is_refused_with_the_fix(options, message):
    with pytest.raises(ValueError, match=message):
        BucketSampler(**{"lengths": [1, 2, 9], "batch_size": 2, "shapes": 3, **options})


def test_samples_that_move_up_a_width_are_spread_over_its_batches():
    lengths = np.array([1] * 7 + [10] * 153)
    plan = plan_batches(lengths, 8, shapes=3)
    assert max((lengths[batch] == 1).sum() for batch in plan) <= 3


def test_drop_last_gives_the_short_steps_shape_to_the_full_ones():
    assert len(BucketSampler(LENGTHS, 8, shapes=4).shapes) == 3
    assert len(BucketSampler(LENGTHS, 8, shapes=4, drop_last=True).shapes) == 4
