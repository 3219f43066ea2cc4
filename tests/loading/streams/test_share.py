import json
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sources import Seekable, Source
from support import FROZEN, flat, spread_lengths
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import BinPackStream, BucketStream

pytestmark = pytest.mark.filterwarnings("ignore:::torchdata")


def indices(samples):
    return [sample["index"] for sample in samples]


def in_two_workers(source):
    return read_all(DataLoader(BucketStream(source, 4, key="x"), None, **TWO_WORKERS))


def read_all(loader):
    batches = iter(loader)
    try:
        return sorted(flat(batches))
    finally:
        batches._shutdown_workers()  # left to the garbage collector, that takes ten seconds


TWO_WORKERS = {"num_workers": 2, "collate_fn": indices}


class Noisy(Source):
    def __init__(self, lengths, noise, **options):
        super().__init__(lengths, **options)
        self.noise = noise

    def __iter__(self):
        return ({**one, "x": one["x"] + self.noise()} for one in super().__iter__())


def global_noise():
    return torch.rand(()).item()


def private_noise():
    return np.random.default_rng().random()


class GoesOnAtRandom(IterableDataset):
    def __iter__(self):
        order = [*range(100), *(100 + torch.randperm(100)).tolist()]
        return ({"index": index, "x": np.ones(1 + index)} for index in order)


@pytest.mark.filterwarnings("ignore:The lengths are")
@given(
    st.lists(st.integers(1, 9), max_size=60),
    st.integers(1, 4),
    st.sampled_from([list, iter]),
    st.sampled_from([BucketStream, BinPackStream]),
)
def test_given_ranks_take_every_nth_sample(lengths, ranks, holder, kind):
    samples = list(Source(lengths))
    for rank in range(ranks):
        stream = kind(holder(samples), max_tokens=20, key="x", rank=rank, world_size=ranks)
        assert sorted(indices(flat(stream))) == list(range(rank, len(lengths), ranks))


@pytest.mark.parametrize("way", ["once", "always", "cursor"])
def test_a_share_resumes_at_every_step_by_its_sources_state(way):
    def make():
        source = Seekable(spread_lengths(600), way)
        return source, BucketStream(source, 8, key="x", buffer_size=16, rank=1, world_size=3)

    stream = make()[1]
    whole, states = zip(*((indices(one), stream.state_dict()) for one in stream), strict=True)
    for steps, state in enumerate(states, 1):
        source, again = make()
        again.load_state_dict(json.loads(json.dumps(state)))
        assert tuple(map(indices, again)) == whole[steps:]
    assert source.read < 600  # at the last step, so it has jumped


def test_a_state_from_another_rank_is_refused():
    first, other = (BucketStream(range(1, 40), 4, key=int, rank=n, world_size=2) for n in (0, 1))
    next(iter(first))
    other.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="from rank 0 of 2, and this is rank 1 of 2"):
        list(other)


def test_a_stored_state_of_a_share_still_resumes():
    frozen = json.loads((FROZEN / "stream-state-3.json").read_text())
    stream = BucketStream(iter(frozen["lengths"]), 4, key=int, buffer_size=8, rank=1, world_size=2)
    stream.load_state_dict(frozen["state"])
    assert list(stream) == frozen["rest"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "size"),
    [
        (list(Source([1] * 9)), 9),
        (iter(list(Source(spread_lengths(90)))), 90),
        (Source(spread_lengths(150), shards=False), 150),
        (Source([5] * 40, shards=False), 40),
        (Source([7], shards=False), 1),
        (Noisy(spread_lengths(90), global_noise, shards=False), 90),
        (Source([5] * 40, shuffles=True), 40),
        (Source([3, 3, 4, 4, 5, 5], shuffles=True), 6),
        (Source([7]), 1),
        (Noisy(np.repeat(spread_lengths(40), 2), global_noise), 80),  # shards of the same lengths
    ],
)
def test_two_workers_give_each_sample_once(source, size):
    assert in_two_workers(source) == list(range(size))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Source(spread_lengths(200), shards=False, shuffles=True), "in different orders"),
        (Noisy(spread_lengths(90), private_noise, shards=False), "cannot tell"),
        (GoesOnAtRandom(), "went on differently"),
    ],
)
def test_workers_that_cannot_take_a_share_raise_an_error(source, message):
    with pytest.raises(ValueError, match=message):
        in_two_workers(source)


class MakesItsOwnStream(IterableDataset):
    def __iter__(self):
        own = list(Source(spread_lengths(30), shards=False))[get_worker_info().id :: 2]
        return iter(BucketStream(own, 4, key="x"))


@pytest.mark.slow
def test_a_stream_that_a_worker_makes_is_its_own():
    assert read_all(DataLoader(MakesItsOwnStream(), None, **TWO_WORKERS)) == list(range(30))


@pytest.mark.slow
@pytest.mark.parametrize("stop", [0, 1, 2, 30])
def test_workers_resume_their_shares(stop):
    def loader():
        stream = BucketStream(Seekable(spread_lengths(400)), 8, key="x", buffer_size=16)
        return StatefulDataLoader(stream, None, **TWO_WORKERS)

    first = loader()
    batches = iter(first)
    seen = list(islice(batches, stop))
    again = loader()
    again.load_state_dict(first.state_dict())
    rest = list(again)
    assert rest == list(batches)
    assert sorted(flat(seen + rest)) == list(range(400))
