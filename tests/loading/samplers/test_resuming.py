import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import FROZEN, flat, spread_lengths
from torch.utils.data import DataLoader

from seqbatch import BinPackSampler, BucketSampler

LENGTHS = spread_lengths(40)
FROZEN_LENGTHS = [(7 * index) % 23 + 1 for index in range(24)]


def stop_after(sampler, steps):
    taken = list(islice(sampler, steps))
    return taken, json.loads(json.dumps(sampler.state_after(len(taken))))


def resumed(state, *arguments, kind=BucketSampler, **options):
    sampler = kind(*arguments, **options)
    sampler.resume(state)
    return sampler


@pytest.mark.slow
@pytest.mark.parametrize("steps", range(11))
def test_a_loader_with_workers_resumes_at_every_step(steps):
    def loader(sampler):
        return DataLoader(range(40), batch_sampler=sampler, num_workers=2, collate_fn=list)

    first = BucketSampler(LENGTHS, 4)
    first.set_epoch(2)
    taken = list(islice(iter(loader(first)), steps))
    second = resumed(first.state_after(steps), LENGTHS, 4)
    assert len(second) == 10
    if steps < 10:
        assert taken + list(loader(second)) == list(first.plan(2))
    assert list(loader(second)) == list(first.plan(3))


@pytest.mark.filterwarnings("ignore:.*repeated")
@given(
    st.lists(st.integers(1, 12), min_size=8, max_size=60),
    st.lists(st.tuples(st.integers(1, 4), st.integers(0, 4), st.integers(12, 40)), max_size=4),
    st.sampled_from([BucketSampler, BinPackSampler]),
)
def test_any_chain_of_restarts_covers_each_sample(lengths, stops, kind):
    state, seen = kind(lengths, max_tokens=20).state_after(0), set()
    for world, steps, budget in [*stops, (2, 99, 25)]:
        options = {"kind": kind, "max_tokens": budget, "world_size": world}
        samplers = [resumed(state, lengths, rank=rank, **options) for rank in range(world)]
        whole = [list(resumed(state, lengths, rank=rank, **options)) for rank in range(world)]
        left = flat(flat(whole))
        assert set(left) == set(range(len(lengths))) - seen
        assert len(left) == len(set(left)) or len(left) == len(flat(whole)) < len(set(left)) + world
        taken, states = zip(*(stop_after(sampler, steps) for sampler in samplers), strict=True)
        assert all(other == states[0] for other in states)
        state, seen = states[0], seen | set(flat(flat(taken)))
        if steps >= len(whole[0]) or len(seen) == len(lengths):
            break
        assert list(resumed(state, lengths, rank=0, **options)) == whole[0][steps:]
    assert seen == set(range(len(lengths)))


@pytest.mark.filterwarnings("ignore:.*repeated")
@settings(max_examples=settings().max_examples // 3)
@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 99)), min_size=30, max_size=90),
    st.integers(0, 9),
    st.sampled_from([{"batch_size": 2, "num_buckets": 9}, {"max_tokens": 200, "num_buckets": 9}]),
)
def test_pairs_resume_under_other_options(pairs, steps, options):
    taken, state = stop_after(BucketSampler(pairs, 3), steps)
    assert sorted(flat(taken) + flat(resumed(state, pairs, **options))) == list(range(len(pairs)))


def test_set_epoch_keeps_the_position_only_for_the_same_epoch():
    _, state = stop_after(BucketSampler(LENGTHS, 4), 3)
    same, other = resumed(state, LENGTHS, 4), resumed(state, LENGTHS, 4)
    same.set_epoch(0)
    assert list(same) == list(same.plan(0))[3:]
    same.set_epoch(0)
    assert list(same) == list(same.plan(0))
    with pytest.raises(ValueError, match="would discard the position"):
        other.set_epoch(5)
    assert list(other) == list(other.plan(0))[3:]


def test_a_finished_epoch_is_not_repeated():
    _, state = stop_after(BucketSampler(LENGTHS, 4), 10)
    sampler = resumed(state, LENGTHS, 4)
    assert sampler.epoch == 1
    sampler.set_epoch(0)
    assert list(sampler) == []
    assert list(sampler) == list(sampler.plan(1))


@pytest.mark.parametrize("options", [{"batch_size": 4, "seed": 1}, {"max_tokens": 50}])
def test_a_format_1_state_still_resumes(options):
    frozen = json.loads((FROZEN / "sampler-state-1.json").read_text())
    sampler = resumed(frozen["state"], FROZEN_LENGTHS, **options)
    assert sampler.epoch == 2
    assert sorted(flat(sampler) + frozen["seen"]) == list(range(24))


def test_a_format_1_iterator_state_still_resumes():
    frozen = json.loads((FROZEN / "sampler-state-1.json").read_text())
    batches = iter(BucketSampler(FROZEN_LENGTHS, 4, seed=1))
    batches.load_state_dict(frozen["iterator"])
    assert sorted(flat(batches) + frozen["seen"]) == list(range(24))


def test_format_2_without_weights_differs_from_format_1_only_in_its_version_and_planner():
    frozen = json.loads((FROZEN / "sampler-state-1.json").read_text())
    sampler = resumed(frozen["state"], FROZEN_LENGTHS, 4, seed=1)
    state = sampler.state_after(0)
    changes = {"format_version": 2, "planner": "drawn-2", "checksum": state["checksum"]}
    assert state == frozen["state"] | changes
    with pytest.raises(ValueError, match="damaged"):
        sampler.resume(state | {"format_version": 1})


def test_states_that_do_not_fit_are_refused():
    sampler = BucketSampler(LENGTHS, 4)
    _, state = stop_after(sampler, 3)
    with pytest.raises(ValueError, match=r"(?s)other lengths.*'samples': 40.*'samples': 39"):
        resumed(state, LENGTHS[:-1], 4)
    with pytest.raises(ValueError, match="other lengths"):
        resumed(state, LENGTHS[::-1], 4)
    with pytest.raises(ValueError, match=r"version 3.*upgrade"):
        sampler.resume({**state, "format_version": 3})
    with pytest.raises(TypeError, match="state_after"):
        sampler.resume(None)
    with pytest.raises(ValueError, match="only 10 batches"):
        sampler.state_after(11)
    for name in state.keys() - {"planner"}:
        with pytest.raises(ValueError, match="damaged"):
            sampler.resume({key: value for key, value in state.items() if key != name})
    for change in ({"steps": 4}, {"epoch": "0"}, {"epoch": -1}, {"done": "AAAAAAA="}):
        with pytest.raises(ValueError, match="damaged"):
            sampler.resume({**state, **change})


WEIGHTED = {"weights": [1 + index % 3 for index in range(24)], "epoch_size": 40, "seed": 1}


@pytest.mark.filterwarnings("ignore:.*copies")
def test_format_2_states_still_resume():
    frozen = json.loads((FROZEN / "sampler-state-2.json").read_text())
    assert list(resumed(frozen["state"], FROZEN_LENGTHS, 4, **WEIGHTED)) == frozen["rest"]
    other = resumed(frozen["state"], FROZEN_LENGTHS, max_tokens=50, **WEIGHTED)
    assert sorted(flat(other)) == sorted(flat(frozen["rest"]))
    batches = iter(BucketSampler(FROZEN_LENGTHS, 4, **WEIGHTED))
    batches.load_state_dict(frozen["iterator"])
    assert list(batches) == frozen["rest"]


@pytest.mark.parametrize("change", [{"weights": [1] * 24}, {"epoch_size": 41}, None])
def test_a_state_saved_under_other_weights_is_refused(change):
    weighted = BucketSampler(FROZEN_LENGTHS, 4, **WEIGHTED)
    other = BucketSampler(FROZEN_LENGTHS, 4, **({} if change is None else WEIGHTED | change))
    assert other.state_after(1)["format_version"] == 2
    for saver, loader in [(weighted, other), (other, weighted)]:
        with pytest.raises(ValueError, match="other weights"):
            loader.resume(saver.state_after(1))
