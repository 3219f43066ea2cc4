from itertools import combinations, islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat, spread_lengths
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import BucketSampler, StepSampler

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 3))  # the world size, and micro_batches


def on_ranks(lengths, size, shape, **options):
    world, micro = shape
    options |= {"micro_batches": micro, "world_size": world}
    return [StepSampler(lengths, size, rank=rank, **options) for rank in range(world)]


def steps_of(samplers, micro, most=None):
    ranks = [list(islice(sampler, most and most * micro)) for sampler in samplers]
    assert len(set(map(len, ranks))) == 1
    assert all(flat(ranks))
    starts = range(0, len(ranks[0]), micro)
    return [sorted(flat(flat(rank[at : at + micro] for rank in ranks))) for at in starts]


@given(
    st.lists(st.integers(0, 50), min_size=9, max_size=70), st.integers(9, 20), SHAPES, st.booleans()
)
@pytest.mark.filterwarnings("ignore:drop_last")
def test_steps_are_the_same_on_any_ranks_and_micro_batches(lengths, size, shape, drop_last):
    plain = [sorted(step) for step in StepSampler(lengths, size, drop_last=drop_last)]
    assert [len(step) for step in plain[: len(lengths) // size]] == [size] * (len(lengths) // size)
    assert drop_last or sorted(flat(plain)) == list(range(len(lengths)))
    if plain and len(plain[-1]) < shape[0] * shape[1]:
        plain[-2:] = [sorted(flat(plain[-2:]))]
    samplers = on_ranks(lengths, size, shape, drop_last=drop_last)
    assert steps_of(samplers, shape[1]) == plain
    assert len(samplers[0]) == len(plain) * shape[1]


@settings(max_examples=settings().max_examples // 3)
@given(st.integers(20, 60), st.integers(1, 3), SHAPES, SHAPES)
@pytest.mark.filterwarnings("ignore:.*repeated")
def test_a_resume_on_other_ranks_goes_on_with_the_same_steps(count, stop, shape, other):
    first, second = (on_ranks(spread_lengths(count), 10, one) for one in (shape, other))
    whole = steps_of(on_ranks(spread_lengths(count), 10, other), other[1])
    seen = steps_of(first, shape[1], stop)
    for sampler in second:
        sampler.resume(first[0].state_after(len(seen) * shape[1]))
    if len(flat(seen)) < count:
        rest = steps_of(second, other[1])
        assert set(flat(rest)) == set(range(count)) - set(flat(seen))
        assert rest == whole[stop:] or len(whole) == stop
    assert steps_of(second, other[1]) != whole


@pytest.mark.parametrize("shape", [(1, 3), (4, 1), (2, 2)])
def test_the_slowest_ranks_take_about_as_long_as_with_the_best_cuts(shape):
    (world, micro), lengths = shape, spread_lengths(14 * 30)

    def slowest(batches):
        return sum(sorted(len(batch) * lengths[batch].max() for batch in batches)[::-world])

    ranks, found, best = [list(sampler) for sampler in on_ranks(lengths, 14, shape)], 0, 0
    for at in range(0, len(ranks[0]), micro):
        turns = zip(*(rank[at : at + micro] for rank in ranks), strict=True)
        found += sum(max(slowest([batch]) for batch in turn) for turn in turns)
        step = sorted(flat(flat(rank[at : at + micro] for rank in ranks)), key=lengths.item)
        cuts = combinations(range(1, 14), world * micro - 1)
        best += min(slowest([step[a:b] for a, b in pairwise((0, *some, 14))]) for some in cuts)
    assert best <= found <= 1.01 * best


def test_a_cost_decides_the_cuts():
    options = {"shuffle": False, "rank": 0, "world_size": 2}
    sizes = [
        len(*StepSampler([4, 4, 2, 2, 2, 2, 2, 2], 8, cost=c, **options)) for c in (None, np.exp)
    ]
    assert sizes == [3, 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::torchdata")
def test_a_stateful_loader_resumes_inside_a_step():
    def loader():
        sampler = StepSampler(spread_lengths(30), 8, micro_batches=2)
        return StatefulDataLoader(range(30), batch_sampler=sampler, collate_fn=list)

    first, second = loader(), loader()
    list(islice(batches := iter(first), 3))
    second.load_state_dict(first.state_dict())
    assert list(second) == list(batches)


def test_steps_that_are_too_small_or_not_whole_are_refused():
    with pytest.raises(ValueError, match="step_size=3 cannot fill micro_batches=2 on 2 ranks"):
        StepSampler([1] * 9, 3, micro_batches=2, rank=0, world_size=2)
    with pytest.raises(ValueError, match="3 samples cannot fill"):
        len(StepSampler([1] * 3, 8, micro_batches=4))
    with pytest.raises(ValueError, match="whole step"):
        StepSampler([1] * 9, 4, micro_batches=2).state_after(1)


@pytest.mark.filterwarnings("ignore:.*(skipped|copies)")
def test_gather_drops_repeats_and_has_none_for_samples_left_out():
    options = {"max_tokens": 6, "oversize": "skip", "sort_within_batch": True, "epoch_size": 9}
    sampler = BucketSampler([3, 9, 1, 2], **options)
    with pytest.raises(ValueError, match="none has been made"):
        sampler.gather([])
    for _ in range(2):
        assert sampler.gather(flat(sampler)) == [0, None, 2, 3]
    with pytest.raises(ValueError, match="2 results, but the pass had 9 samples"):
        sampler.gather([0, 1])
