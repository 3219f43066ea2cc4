import pickle
from itertools import islice

import pytest
from support import flat, spread_lengths

from seqbatch import BucketSampler

LENGTHS = spread_lengths(301)


def on_ranks(ranks, **options):
    options = {"max_tokens": 1500, "shapes": 4, **options}
    return [BucketSampler(LENGTHS, rank=r, world_size=ranks, **options) for r in range(ranks)]


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_resume_on_the_same_ranks_gives_the_same_batches(drop_last):
    saved = on_ranks(2, drop_last=drop_last)[1]
    saved.set_epoch(3)
    whole = list(saved)
    for stop in range(len(whole)):
        resumed = on_ranks(2, drop_last=drop_last)[1]
        resumed.resume(saved.state_after(stop))
        assert list(resumed) == whole[stop:]


@pytest.mark.filterwarnings("ignore:.*will be repeated")
@pytest.mark.parametrize("before", [{}, {"shapes": None}])
@pytest.mark.parametrize("stop", [1, 5])
def test_a_resume_on_other_ranks_loses_nothing_and_keeps_the_shapes(before, stop):
    first = on_ranks(2, **before)
    seen = flat(flat(islice(sampler, stop) for sampler in first))
    rest = []
    for sampler in on_ranks(3):
        sampler.resume(first[0].state_after(stop))
        batches = list(sampler)
        widths = dict(sampler.shapes)
        assert all(len(batch) in widths for batch in batches[:-1])
        assert all(LENGTHS[batch].max() <= widths[len(batch)] for batch in batches[:-1])
        rest += flat(batches)
    assert sorted(seen + list(set(rest))) == list(range(301))
    assert len(rest) - len(set(rest)) < 3


def test_a_pickle_keeps_the_shapes():
    [sampler] = on_ranks(1, cost=lambda n: n + 9)
    copy = pickle.loads(pickle.dumps(sampler))
    assert copy.shapes == sampler.shapes
    assert list(copy) == list(sampler)
    assert pickle.loads(pickle.dumps(sampler.plan())).padding == sampler.plan().padding
