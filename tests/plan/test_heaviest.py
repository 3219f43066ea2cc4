import pickle
from itertools import islice

import numpy as np
import pytest
from support import flat, spread_lengths

from seqbatch import BinPackSampler, BucketSampler

LENGTHS = spread_lengths(600)
PAIRS = np.stack([LENGTHS, LENGTHS[::-1]], axis=1)


def padded_sizes(lengths):
    widths = lengths.max(axis=0)
    return [len(lengths) * widths.sum(), len(lengths) * (widths**2).sum(), len(lengths)]


def packed_sizes(lengths):
    return [lengths.sum(), (lengths**2).sum(), len(lengths)]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("kind", "lengths", "options", "sizes"),
    [
        (BucketSampler, LENGTHS, {"max_tokens": 900}, padded_sizes),
        (BucketSampler, LENGTHS, {"batch_size": 8, "shuffle": False}, padded_sizes),
        (BucketSampler, LENGTHS, {"max_tokens": 900, "weights": LENGTHS}, padded_sizes),
        (BucketSampler, PAIRS, {"max_tokens": 900}, padded_sizes),
        (BinPackSampler, LENGTHS, {"max_tokens": 900}, packed_sizes),
    ],
)
def test_the_same_steps_come_with_the_heaviest_first(kind, lengths, options, sizes, ranks):
    def steps(epoch, **order):
        samplers = [
            kind(lengths, rank=r, world_size=ranks, **options, **order) for r in range(ranks)
        ]
        return list(zip(*(sampler.plan(epoch) for sampler in samplers), strict=True))

    for epoch in range(2):
        plain = steps(epoch)
        reordered = steps(epoch, heaviest_first=True)
        assert sorted(reordered) == sorted(plain)
        assert reordered[3:] == [step for step in plain if step not in reordered[:3]]
        measured = np.array([[sizes(lengths[batch]) for batch in step] for step in reordered])
        assert (measured[:3].max(axis=(0, 1)) == measured.max(axis=(0, 1))).all()


@pytest.mark.parametrize("options", [{}, {"shapes": 4}])
@pytest.mark.parametrize("was_first", [False, True])
@pytest.mark.parametrize("stop", [1, 2, 9])
def test_a_state_resumes_either_way_with_the_same_batches(options, was_first, stop):
    def make(heaviest_first):
        return BucketSampler(LENGTHS, max_tokens=900, heaviest_first=heaviest_first, **options)

    saved = make(was_first)
    batches = iter(saved)
    list(islice(batches, stop))
    rest = list(saved.plan())[stop:]

    resumed = make(not was_first)
    resumed.resume(saved.state_after(stop))
    again = iter(resumed)
    assert next(again) == rest[0]
    copy = pickle.loads(pickle.dumps(resumed))
    assert list(again) == rest[1:]
    assert list(resumed) == list(make(not was_first).plan(1))
    assert copy.state_after(1) == saved.state_after(stop + 1)

    loaded = iter(make(not was_first))
    loaded.load_state_dict(batches.state_dict())
    assert list(loaded) == rest


def test_results_are_gathered_in_dataset_order():
    sampler = BucketSampler(LENGTHS, max_tokens=900, heaviest_first=True)
    assert sampler.gather(flat(sampler)) == list(range(600))


def test_the_widest_shape_comes_first_though_narrower_ones_hold_more_tokens():
    lengths = np.array([2] * 900 + [30] * 3000 + [400] * 2)
    sampler = BucketSampler(lengths, max_tokens=900, shapes=4, heaviest_first=True)
    assert sampler.shapes == [(450, 2), (30, 30), (2, 400)]
    assert {lengths[batch].max() for batch in islice(sampler, 3)} >= {2, 400}
