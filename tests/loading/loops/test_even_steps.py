import json
import pickle
import pickletools
from itertools import islice
from pathlib import Path

import pytest
from sources import Seekable
from support import FROZEN, spread_lengths, torchrun
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import BucketSampler, BucketStream, even_steps

pytestmark = pytest.mark.filterwarnings("ignore:::torchdata")


def indices(samples):
    return [sample["index"] for sample in samples]


def make(**options):
    stream = BucketStream(Seekable(spread_lengths(22)), 4, key="x", buffer_size=8)
    return even_steps(StatefulDataLoader(stream, batch_size=None, collate_fn=indices), **options)


def epoch(number):
    steps = make()
    steps.set_epoch(number)
    return list(steps)


def resumed(state, **options):
    steps = make(**options)
    steps.load_state_dict(pickle.loads(pickle.dumps(state)))
    return steps


def test_it_has_a_state_only_if_the_loader_does_and_never_a_len():
    steps = even_steps([1, 2])
    assert not any(hasattr(steps, name) for name in ("state_dict", "load_state_dict", "__len__"))
    assert list(steps) == list(steps) == [1, 2]
    assert not hasattr(make(), "__len__")


def test_the_epoch_reaches_a_stream_or_a_batch_sampler():
    sampler = BucketSampler([1] * 8, 2)
    even_steps(DataLoader(range(8), batch_sampler=sampler)).sampler.set_epoch(3)
    assert sampler.epoch == 3
    steps = make()
    assert [list(steps), list(steps)] == [epoch(0), epoch(1)]
    assert epoch(0) != epoch(1)


@pytest.mark.parametrize("prefetched", [0, 1])
@pytest.mark.parametrize("sets_epoch", [False, True])
def test_it_resumes_at_every_step_and_again_at_once(prefetched, sets_epoch):
    whole = epoch(2)
    for stop in range(prefetched, len(whole) + 1):
        steps = make(prefetched=prefetched)
        steps.set_epoch(2)
        list(islice(steps, stop))
        again = resumed(resumed(steps.state_dict()).state_dict())
        if sets_epoch:
            again.set_epoch(2)
        assert list(again) == whole[stop - prefetched :]
        assert list(again) == epoch(3)


@pytest.mark.parametrize("prefetched", [0, 1])
@pytest.mark.parametrize(
    ("set_to", "passes"), [(None, [3, 4]), (2, [None, 3]), (3, [3, 4]), (7, [7, 8])]
)
def test_a_state_from_after_the_loop_goes_on_in_a_later_epoch(prefetched, set_to, passes):
    steps = make(prefetched=prefetched)
    steps.set_epoch(2)
    list(steps)
    again = resumed(steps.state_dict())
    if set_to:
        again.set_epoch(set_to)
    assert [list(again), list(again)] == [epoch(number) if number else [] for number in passes]


def test_an_epoch_that_came_by_itself_may_be_set_after_a_restart():
    steps = make()
    steps.set_epoch(2)
    list(steps)
    list(islice(steps, 2))
    again = resumed(steps.state_dict())
    again.set_epoch(3)
    assert list(again) == epoch(3)[2:]


def test_another_epoch_than_the_resumed_one_is_refused():
    steps = make()
    steps.set_epoch(2)
    list(islice(steps, 3))
    again = resumed(steps.state_dict())
    with pytest.raises(ValueError, match="would discard the position"):
        again.set_epoch(5)
    assert list(again) == epoch(2)[3:]


@pytest.mark.parametrize("stop", [0, 3, None])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_pickle_holds_plain_values_and_goes_on_like_its_original(stop, is_loaded):
    def over_stream():
        stream = BucketStream(spread_lengths(22).tolist(), 4, key=int, buffer_size=8)
        return even_steps(stream, prefetched=1)

    steps = over_stream()
    steps.set_epoch(2)
    list(islice(steps, stop))
    if is_loaded:
        state = steps.state_dict()
        steps = over_stream()
        steps.load_state_dict(state)
    data = pickle.dumps(steps)
    names = {name for _, name, _ in pickletools.genops(data) if isinstance(name, str)}
    assert not names & {"Place", "Position", "_RankState", "deque", "_loader"}
    loaded = pickle.loads(data)
    assert loaded.state_dict() == steps.state_dict()
    assert [list(loaded), list(loaded)] == [list(steps), list(steps)]


def test_a_stream_by_itself_resumes_when_the_epoch_is_set_late():
    def stream():
        return even_steps(BucketStream(Seekable(spread_lengths(22)), 4, key="x", buffer_size=8))

    steps = stream()
    batches = iter(steps)
    next(batches)
    steps.set_epoch(0)
    next(batches)
    again = stream()
    again.load_state_dict(json.loads(json.dumps(steps.state_dict())))
    assert [*map(indices, again)] == [*map(indices, batches)]


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_still_resumes(version):
    frozen = json.loads((FROZEN / f"even-steps-state-{version}.json").read_text())
    steps = even_steps(BucketStream(frozen["lengths"], 4, key=int, buffer_size=8))
    steps.load_state_dict(frozen["state"])
    assert list(steps) == frozen["rest"]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda state: state["ranks"][0]["loader"], TypeError, "loader's own"),
        (lambda state: {**state, "format_version": 3}, ValueError, "upgrade"),
        (lambda state: {**state, "ranks": 2 * state["ranks"]}, ValueError, "for 2 ranks"),
        (lambda state: {**state, "ranks": [{}]}, ValueError, "damaged"),
    ],
)
def test_a_bad_state_is_refused(change, error, message):
    with pytest.raises(error, match=message):
        resumed(change(make().state_dict()))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"end": "pad"}, "repeat"), ({"prefetched": -1}, "prefetched"), ({"loader": 3}, "iterable")],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        even_steps(**{"loader": [], **options})


@pytest.mark.slow
def test_three_ranks_end_together_and_map_their_own_samples():
    torchrun(3, Path(__file__).parent / "job_even_steps.py")
