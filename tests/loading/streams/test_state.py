import json
from itertools import islice

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sources import Source
from support import FROZEN, flat, spread_lengths
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import BucketStream

LENGTHS = spread_lengths(24)
pytestmark = pytest.mark.filterwarnings("ignore:::torchdata")


def indices(batch):
    return [sample["index"] for sample in batch]


def stream(source=None, **options):
    return BucketStream(source or Source(LENGTHS), **{"batch_size": 4, "buffer_size": 8, **options})


def stateful(workers, source=None, **options):
    options = {"batch_size": None, "collate_fn": indices, "num_workers": workers, **options}
    return StatefulDataLoader(stream(source, key="x"), **options)


@given(
    st.lists(st.integers(0, 20), max_size=50),
    st.sampled_from([{}, {"max_tokens": 30}, {"max_tokens": 15, "oversize": "alone"}]),
    st.lists(st.integers(0, 6), max_size=4),
)
def test_any_chain_of_restarts_gives_the_very_same_batches(lengths, options, stops):
    def fresh():
        return BucketStream(Source(lengths), 4, buffer_size=9, **options)

    whole, current, seen = fresh(), fresh(), []
    for one in (whole, current):
        one.set_epoch(3)
    for steps in [*stops, 99]:
        seen += map(indices, islice(current, steps))
        state = json.dumps(current.state_dict())
        assert len(state) < 1000
        current = fresh()
        current.load_state_dict(json.loads(state))
        if json.loads(state)["finished"]:
            break
    assert seen == [*map(indices, whole)]
    assert [*map(indices, current)] == [*map(indices, whole)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"workers": 0}, {"workers": 2, "persistent_workers": True}])
def test_torchdata_resumes_a_later_epoch_at_every_step_without_set_epoch(options):
    loader, second, states = stateful(**options), [], []
    list(loader)
    for batch in loader:
        second.append(batch)
        states.append(loader.state_dict())
    states.append(loader.state_dict())  # after the loop
    third = list(loader)
    for steps, state in enumerate(states, 1):
        resumed = stateful(**options)
        resumed.load_state_dict(state)
        if steps <= len(second):
            assert list(resumed) == second[steps:]
        assert list(resumed) == third


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_hugging_face_stream_loses_none_of_its_buffer(workers):
    def loader():
        rows = [{"index": n, "x": [0] * (1 + n % 7)} for n in range(60)]
        source = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=4)
        return stateful(workers, source.shuffle(seed=0, buffer_size=10))

    first, resumed = loader(), loader()
    list(first)
    seen = list(islice(batches := iter(first), 5))
    resumed.load_state_dict(first.state_dict())
    assert (rest := list(resumed)) == list(batches)
    assert sorted(flat(seen + rest)) == list(range(60))


def stopped(one, steps=2):
    list(islice(one, steps))
    return one.state_dict()


def test_set_epoch_keeps_the_position_only_for_the_same_epoch():
    state, same, other = stopped(stream()), stream(), stream()
    for one in (same, other):
        one.load_state_dict(state)
    same.set_epoch(0)
    with pytest.raises(ValueError, match="would discard the position"):
        other.set_epoch(4)
    assert (len(list(same)), len(list(other))) == (4, 4)


@pytest.mark.slow
def test_states_that_would_lose_samples_are_refused():
    state = stopped(stream())
    with pytest.raises(ValueError, match=r"batch_size=4.* but this one has batch_size=3"):
        stream(batch_size=3).load_state_dict(state)
    for bad, message in [({"batches": 3}, "damaged"), ({"format_version": 4}, "upgrade")]:
        with pytest.raises(ValueError, match=message):
            stream().load_state_dict({**state, **bad})
    (shuffling := stream(Source(LENGTHS, shuffles=True))).load_state_dict(state)
    with pytest.raises(ValueError, match="another order"):
        list(shuffling)
    (shared := stream()).load_state_dict(state)
    with pytest.raises(ValueError, match="with 1 worker, and this one has 2"):
        list(DataLoader(shared, batch_size=None, num_workers=2))


@pytest.mark.slow
def test_a_stream_does_not_give_the_state_of_its_workers():
    one = stream()
    next(iter(DataLoader(one, batch_size=None, num_workers=1)))
    with pytest.raises(ValueError, match="StatefulDataLoader"):
        one.state_dict()


@pytest.mark.slow
def test_stored_states_still_resume():
    frozen = json.loads((FROZEN / "stream-state-1.json").read_text())
    (one := stream(Source(frozen["lengths"]))).load_state_dict(frozen["state"])
    assert [*map(indices, one)] == frozen["rest"]
    for workers, saved in frozen["loaders of release 0.1.0"].items():
        (loader := stateful(int(workers), Source(frozen["lengths"]))).load_state_dict(
            saved["state"]
        )
        assert list(loader) == saved["rest"]
