"""Resuming by the source's own state."""

import json
import pickle
import warnings
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sources import Seekable, Source
from support import FROZEN, spread_lengths

from seqbatch import BinPackStream, BucketStream
from seqbatch._loading.streams.source import from_text, to_text

LENGTHS = spread_lengths(3000)
KINDS = [
    (BucketStream, {"batch_size": 5}),
    (BucketStream, {"max_tokens": 150, "oversize": "alone"}),
    (BucketStream, {"max_tokens": 400, "oversize": "skip", "cost": np.square}),
    (BinPackStream, {"max_tokens": 200, "oversize": "alone"}),
    (BinPackStream, {"max_tokens": 100, "oversize": "split"}),
]


def contents(batches):
    return [[(sample["index"], len(sample["x"])) for sample in batch] for batch in batches]


def stream_of(source, **options):
    return BucketStream(source, **{"batch_size": 10, "buffer_size": 60, "key": "x", **options})


def state_after(steps, stream):
    list(islice(stream, steps))
    return json.loads(json.dumps(stream.state_dict()))


@pytest.mark.filterwarnings("ignore:.*own state does not lead")
@settings(max_examples=settings().max_examples // 5)
@given(
    st.sampled_from(KINDS),
    st.sampled_from([None, "once", "always", "cursor"]),
    st.sampled_from([0, 0, 1, -3, 500]),
    st.integers(5, 16),
    st.integers(0, 200),
)
def test_a_restart_at_every_step_gives_the_very_same_batches(kind, way, lies, buffer_size, count):
    def fresh():
        source = Seekable(LENGTHS[:count], way, lies) if way else Source(LENGTHS[:count])
        return kind[0](source, key="x", buffer_size=buffer_size, **kind[1])

    whole = fresh()
    current = fresh()
    for stream in (whole, current):
        stream.set_epoch(2)
    for batch in contents(whole):
        assert contents([next(iter(current))]) == [batch]
        state = json.loads(json.dumps(current.state_dict()))
        current = fresh()
        current.load_state_dict(state)
    assert list(current) == []
    assert contents(current) == contents(whole)


@pytest.mark.parametrize(("kind", "options"), KINDS[::2])
@pytest.mark.parametrize("share", [0.5, 0.99])
def test_a_resume_reads_only_the_last_buffers_again(kind, options, share):
    def fresh(source):
        return kind(source, key="x", buffer_size=40, **options)

    lengths = LENGTHS % 19 if "cost" in options else LENGTHS
    whole = contents(fresh(Seekable(lengths)))
    steps = int(share * len(whole))
    state = state_after(steps, fresh(Seekable(lengths)))
    for _ in range(2):
        source = Seekable(lengths)
        resumed = fresh(source)
        resumed.load_state_dict(state)
        state = state_after(1, resumed)
        assert source.read < 15 * 40
    resumed = fresh(Seekable(lengths))
    resumed.load_state_dict(state)
    assert contents(resumed) == whole[steps + 2 :]


@pytest.mark.parametrize("way", ["once", "always", "cursor"])
def test_a_state_that_lies_costs_a_replay_and_a_warning(way):
    resumed = stream_of(Seekable(LENGTHS, way, lies=7))
    resumed.load_state_dict(state_after(200, stream_of(Seekable(LENGTHS, way, lies=7))))
    with pytest.warns(UserWarning, match="own state does not lead") as warned:
        assert contents(resumed) == contents(stream_of(Seekable(LENGTHS)))[200:]
    assert len(warned) == 1


def test_lengths_that_are_all_alike_are_replayed():
    resumed = stream_of(Seekable([4] * 2000, lies=7))
    resumed.load_state_dict(state_after(150, stream_of(Seekable([4] * 2000, lies=7))))
    assert contents(resumed) == contents(stream_of(Seekable([4] * 2000)))[150:]


class Remembering:
    """Every pass begins at the offset that was last loaded. Its state stays at a pass's end."""

    def __init__(self):
        self.start = 0
        self.offset = 0

    def state_dict(self):
        return {"offset": self.offset}

    def load_state_dict(self, state):
        self.start = state["offset"]

    def __iter__(self):
        for index in range(self.start, 900):
            self.offset = index + 1
            yield {"index": index, "x": np.arange(LENGTHS[index])}


def test_a_source_that_remembers_its_offset_gives_whole_epochs_or_an_error():
    stream = stream_of(Remembering(), buffer_size=30)
    epochs = [contents(stream) for _ in range(3)]
    stream.set_epoch(1)
    state = state_after(70, stream)
    restarted = stream_of(Remembering(), buffer_size=30)
    restarted.load_state_dict(state)
    assert [contents(restarted), contents(restarted)] == [epochs[1][70:], epochs[2]]
    stream.load_state_dict(state)  # its source has no state from the start to go back to
    with pytest.raises(ValueError, match="cannot forget a loaded state"):
        list(stream)


def hugging_face(buffer_size=None):
    rows = [{"index": n, "x": [0] * (1 + length % 23)} for n, length in enumerate(LENGTHS[:900])]
    source = datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=3)
    return source.shuffle(seed=0, buffer_size=buffer_size) if buffer_size else source


@pytest.mark.parametrize("epoch", [0, 2])
@pytest.mark.parametrize("buffer_size", [None, 50])
def test_a_hugging_face_stream_resumes_and_then_forgets_that_position(epoch, buffer_size):
    source = hugging_face(buffer_size)  # one object throughout, so it has been read before
    stream = stream_of(source, buffer_size=30)
    stream.set_epoch(epoch)
    whole = contents(stream)
    stream.set_epoch(epoch)
    stream.load_state_dict(state_after(70, stream))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert contents(stream) == whole[70:]
    assert any("own state" in str(one.message) for one in caught) == bool(buffer_size)
    for again in (pickle.loads(pickle.dumps(stream)), stream):
        again.set_epoch(epoch)
        assert contents(again) == whole


def test_the_contents_may_be_augmented():
    class Noisy(Seekable):
        def __iter__(self):
            for sample in super().__iter__():
                yield {**sample, "x": torch.rand(len(sample["x"]))}

    source = Noisy(LENGTHS)
    resumed = stream_of(source)
    resumed.load_state_dict(state_after(250, stream_of(Noisy(LENGTHS))))
    assert contents(resumed) == contents(stream_of(Seekable(LENGTHS)))[250:]
    assert source.read < 1500


@pytest.mark.parametrize("own", [object(), "a" * 2**21], ids=["not plain", "too large"])
def test_a_source_state_that_cannot_be_kept_is_left_out(own, monkeypatch):
    monkeypatch.setattr(Seekable, "state_dict", lambda _: own)
    state = state_after(250, stream_of(Seekable(LENGTHS)))
    assert len(json.dumps(state)) < 1000
    resumed = stream_of(Seekable(LENGTHS))
    resumed.load_state_dict(state)
    assert contents(resumed) == contents(stream_of(Seekable(LENGTHS)))[250:]


def test_a_sources_state_keeps_its_types():
    plain = {"$": [1, None], 2: (b"ab", {3}), "big": 2**100, "deep": {"a": 1.5}}
    assert from_text(to_text(plain)) == plain
    array, tensor = from_text(to_text([np.ones((2, 1), np.uint32), torch.get_rng_state()]))
    assert (array.shape, array.dtype) == ((2, 1), np.uint32)
    assert torch.equal(tensor, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:The Seekable")
def test_a_state_that_cannot_be_continued_says_why(monkeypatch):
    def resume(stream, state):
        stream.load_state_dict(state)
        list(stream)

    options = {"batch_size": None, "max_tokens": 2000}
    state = state_after(100, stream_of(Seekable(LENGTHS), cost=np.abs, **options))
    with pytest.raises(ValueError, match="Either it has other samples"):
        resume(stream_of(Seekable(LENGTHS[::-1]), cost=np.abs, **options), state)
    with pytest.raises(ValueError, match="same cost"):
        resume(stream_of(Seekable(LENGTHS), cost=lambda n: 2 * n, **options), state)
    with pytest.raises(ValueError, match="and a cost, but this one has"):
        resume(stream_of(Seekable(LENGTHS), **options), state)
    with pytest.raises(ValueError, match="planner buckets-64, and this stream has bins-1"):
        resume(BinPackStream([], max_tokens=2000), state)
    with pytest.raises(ValueError, match="damaged"):
        resume(stream_of([]), {**state, "snapshot": state["snapshot"].replace("1", "2")})

    monkeypatch.setattr("seqbatch._loading.streams.batching._BUCKETS", 80)
    first_format = json.loads((FROZEN / "stream-state-1.json").read_text())["state"]
    for old in (state, first_format):
        with pytest.raises(ValueError, match="planner buckets-64, and this stream has buckets-80"):
            resume(stream_of([]), old)


@pytest.mark.parametrize(("number", "kind"), list(enumerate(KINDS)))
def test_stored_states_of_format_2_still_resume(number, kind):
    frozen = json.loads((FROZEN / "stream-state-2.json").read_text())
    stream = kind[0](Seekable(frozen["lengths"]), key="x", buffer_size=12, **kind[1])
    state, rest = frozen["states"][number]
    stream.load_state_dict(state)
    assert json.loads(json.dumps(contents(stream))) == rest


def test_a_state_is_not_trusted_where_the_lengths_after_it_are_all_alike():
    lengths = np.full(3000, 5)
    lengths[np.random.default_rng(0).permutation(3000)[:60]] = np.arange(1, 61)  # they come first

    def make():
        return BucketStream(Seekable(lengths, lies=3), 4, key="x", buffer_size=100)

    stopped = make()
    batches = iter(stopped)
    list(islice(batches, 500))
    restarted = make()
    restarted.load_state_dict(stopped.state_dict())
    with pytest.warns(UserWarning, match="own state does not lead to the same samples"):
        rest = contents(restarted)
    assert rest == contents(batches)
