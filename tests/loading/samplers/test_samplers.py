import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import spread_lengths

from seqbatch import BinPackSampler, BucketSampler, plan_batches

NUMBERS = st.sampled_from([st.integers(0, 9), st.floats(0, 9), st.tuples(*[st.integers(0, 9)] * 2)])


@given(
    NUMBERS.flatmap(lambda n: st.lists(n, min_size=12, max_size=40)),
    st.sampled_from([{"batch_size": 4}, {"max_tokens": 40}, {"batch_size": 5, "shuffle": False}]),
    st.sampled_from([{}, {"rank": 1, "world_size": 2}]),
)
def test_sorting_within_batches_changes_only_their_inner_order(lengths, options, place):
    first = np.reshape(lengths, (len(lengths), -1))[:, 0]
    plain = BucketSampler(lengths, **options, **place)
    expected = [sorted(batch, key=lambda index: -first[index]) for batch in plain]
    options = {**options, **place, "sort_within_batch": True}
    sampler = BucketSampler(lengths, **options)
    assert list(sampler) == list(sampler.plan()) == expected
    assert list(plan_batches(lengths, **options)) == expected


@pytest.mark.filterwarnings("error")
def test_states_resume_whether_or_not_batches_are_sorted():
    lengths = spread_lengths(40)
    plain = BucketSampler(lengths, 4)
    batches = iter(plain)
    next(batches)
    sampler = BucketSampler.from_dataset(lengths.tolist(), 4, key=int, sort_within_batch=True)
    rest = list(sampler.plan(0))[1:]
    assert all(lengths[batch].tolist() == sorted(lengths[batch])[::-1] for batch in rest)
    sampler.resume(plain.state_after(1))
    assert list(sampler) == rest
    resumed = iter(sampler)
    resumed.load_state_dict(batches.state_dict())
    assert list(resumed) == rest


@pytest.mark.parametrize("lengths", [[300, 2], [0.5, 2.25], [[300, 1], [2, 7]]])
def test_a_sampler_gives_back_its_lengths(lengths):
    found = BucketSampler(lengths, 2).lengths
    assert (found**2).tolist() == (np.array(lengths) ** 2).tolist()  # no narrow dtype overflows
    with pytest.raises(ValueError, match="read-only"):
        found[0] = 1
    assert BinPackSampler([3, 4], max_tokens=9).lengths.tolist() == [3, 4]


def test_a_warning_blames_the_users_line():
    with pytest.warns(UserWarning, match="1 sample will be repeated") as warned:
        len(BucketSampler([1, 2, 3], 1, rank=0, world_size=2))
    assert warned[0].filename == __file__


class Delegating(BucketSampler):
    def __iter__(self):
        yield from super().__iter__()


class Filtering(BucketSampler):
    def __iter__(self):
        return (batch for batch in super().__iter__() if batch)


@pytest.mark.parametrize("kind", [BucketSampler, Delegating, Filtering])
def test_a_subclass_knows_its_loader_as_the_plain_class_does(kind):
    with pytest.raises(TypeError, match="passed as sampler="):
        next(iter(torch.utils.data.BatchSampler(kind([1, 2, 3], 2), 1, False)))


def test_a_loader_that_would_read_a_column_by_label_is_refused():
    column = pd.Series([[1, 2], [3], [4, 5, 6]]).sort_values(key=lambda rows: rows.map(len))
    sampler = BucketSampler(column.map(len).tolist(), 2)
    with pytest.raises(TypeError, match=r"tolist\(\)"):
        iter(torch.utils.data.DataLoader(column, batch_sampler=sampler))
