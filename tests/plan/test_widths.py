import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import flat, spread_lengths

from seqbatch import BucketSampler, PadCollator


def check_one_width_in_each_step(lengths, ranks, epochs, **options):
    samplers = [BucketSampler(lengths, rank=r, world_size=ranks, **options) for r in range(ranks)]
    collate = PadCollator(shapes=samplers[0].shapes)
    for epoch in range(epochs):
        plans = [list(sampler.plan(epoch)) for sampler in samplers]
        assert len(set(flat(flat(plans)))) == len(flat(flat(plans)))
        for step in zip(*plans, strict=True):
            assert len({collate([np.ones(lengths[i]) for i in b]).data.shape for b in step}) == 1


@pytest.mark.parametrize("count", [400, 1003])
def test_all_ranks_collate_a_step_to_one_width(count):
    options = {"batch_size": 8, "shapes": 6, "drop_last": True}
    check_one_width_in_each_step(spread_lengths(count), 4, 5, **options)


@given(st.data(), st.integers(2, 4), st.integers(2, 5), st.booleans())
def test_a_sample_of_each_width_for_each_rank_is_enough(data, ranks, size, shuffle):
    counts = data.draw(st.lists(st.integers(ranks, 30), min_size=1, max_size=4))
    lengths = np.repeat(np.arange(1, len(counts) + 2), [80, *counts])
    options = {"batch_size": size, "shapes": 5, "drop_last": True, "shuffle": shuffle}
    check_one_width_in_each_step(lengths, ranks, 1, **options)
