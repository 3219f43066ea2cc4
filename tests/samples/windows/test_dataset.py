import gc
import pickle
import weakref
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from seqbatch import (
    BinPackSampler,
    BinPackStream,
    BucketSampler,
    PadCollator,
    StepSampler,
    Windows,
    check_dataset,
    map_batches,
)

pytestmark = pytest.mark.filterwarnings("error::seqbatch.SeqbatchWarning")


class Counting:
    """It makes each sample anew, as a dataset of files does."""

    def __init__(self, sizes, make=np.arange, tells_lengths=False):
        self.sizes = sizes
        self.make = make
        self.reads = 0
        if tells_lengths:
            self.lengths = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        self.reads += 1
        return self.make(self.sizes[index])


def windows_by_hand(sample, size, overlap):
    found = [sample[:size]]
    start = 0
    while start + size < len(sample):
        start += size - overlap
        found.append(sample[start : start + size])
    return found


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5), st.integers(1, 9), st.data())
def test_windows_are_those_of_a_plain_loop_and_join_again(sizes, size, data):
    overlap = data.draw(st.integers(0, size - 1))
    samples = [list(range(100 * at, 100 * at + n)) for at, n in enumerate(sizes)]
    windows = Windows(samples, size, overlap=overlap)
    by_sample = [windows_by_hand(sample, size, overlap) for sample in samples]
    expected = [window for some in by_sample for window in some]
    assert list(windows) == expected
    assert [windows[-at] for at in range(1, len(windows) + 1)] == expected[::-1]
    assert windows.lengths.tolist() == [*map(len, expected)]
    assert windows.sources.tolist() == [at for at, some in enumerate(by_sample) for _ in some]
    assert windows.join(expected) == samples


class Pair(NamedTuple):
    steps: torch.Tensor
    label: int


@dataclass
class Record:
    steps: np.ndarray
    words: list
    name: str


def table(n):
    return pd.DataFrame({"a": np.arange(n) / 2, "b": 1.0}, index=np.arange(n)[::-1])


KINDS = {
    "tensor": lambda n: torch.arange(3.0 * n).view(n, 3),
    "channels first": lambda n: np.arange(3.0 * n).reshape(3, n),
    "named tuple": lambda n: Pair(torch.arange(n), 7),
    "dataclass": lambda n: Record(np.arange(n), [f"w{at}" for at in range(n)], "x" * n),
    "nested": lambda n: {
        "ids": list(range(n)),
        "more": {"mel": np.ones((2, n))},
        "static": [1] * 11,
    },
    "table": lambda n: (table(n), "id"),
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_sample_is_cut_as_a_stream_cuts_it(make):
    samples = [make(n) for n in (11, 4, 9, 2)]
    stream = BinPackStream(samples, max_tokens=4, oversize="split")
    pieces = [piece for batch in stream for piece in batch]
    windows = Windows(samples, 4)
    assert windows.lengths.tolist() == [4, 4, 3, 4, 4, 4, 1, 2]
    assert sorted(map(repr, windows)) == sorted(map(repr, pieces))
    assert [*map(repr, pickle.loads(pickle.dumps(windows)))] == [*map(repr, windows)]


def test_key_and_axis_choose_what_is_cut():
    samples = [{"text": [1, 2, 3], "mel": torch.arange(10).view(2, 5), "tags": list("abcde")}]
    first, last = Windows(samples, 3, key="mel", axis=-1)
    assert (first["text"], first["mel"].tolist()) == ([1, 2, 3], [[0, 1, 2], [5, 6, 7]])
    assert (last["tags"], last["mel"].tolist()) == (["d", "e"], [[3, 4], [8, 9]])
    assert list(Windows(["abcde", "f"], 3, key=lambda text: text)) == ["abc", "de", "f"]


def test_recordings_of_one_length_are_cut_and_not_their_transcripts():
    windows = Windows([(np.ones((20, 2)), [1] * n) for n in range(1, 10)], 10)
    assert windows.lengths.tolist() == [10] * 18
    assert windows[-1][1] == [1] * 9


@pytest.mark.parametrize("tells_lengths", [False, True])
@pytest.mark.parametrize("sizes", [[8, 20], [20, 8, 3], [3, 2, 8]])
def test_a_static_field_that_is_as_long_by_chance_is_kept(sizes, tells_lengths):
    def make(n):
        return {"steps": np.ones((n, 8)), "target": np.ones((n, 8)), "static": np.ones(8)}

    for window in Windows(Counting(sizes, make, tells_lengths), 5):
        assert window["static"].shape == (8,)
        assert window["target"].shape == window["steps"].shape
        assert window["steps"].shape[1] == 8


SAMPLERS = {
    "buckets": (BucketSampler, {"batch_size": 3}),
    "shapes": (BucketSampler, {"max_tokens": 24, "shapes": 2}),
    "bins": (BinPackSampler, {"max_tokens": 20}),
    "steps": (StepSampler, {"step_size": 4, "micro_batches": 2}),
}


@pytest.mark.parametrize(("kind", "options"), SAMPLERS.values(), ids=SAMPLERS)
def test_every_sampler_takes_windows_without_reading_them(kind, options):
    dataset = Counting([30, 5, 17, 44], tells_lengths=True)
    windows = Windows(dataset, 8, overlap=2)
    sampler = kind(windows.lengths, **options)
    if kind is not StepSampler:
        assert list(kind.from_dataset(windows, **options)) == list(sampler)
    assert dataset.reads == 0
    loader = DataLoader(windows, batch_sampler=sampler, collate_fn=PadCollator())
    found = [row.tolist() for batch in loader for row in batch.unbind()]
    assert sorted(found) == sorted(window.tolist() for window in windows)
    assert check_dataset(windows).ok


def test_a_pass_in_order_reads_each_sample_once_and_map_batches_twice_at_most():
    dataset = Counting([1003, 2, 507, 905] * 5)
    windows = Windows(dataset, 10, overlap=2)
    assert dataset.reads == 20
    list(windows)
    assert dataset.reads == 40
    map_batches(lambda batch: batch, windows)
    assert dataset.reads <= 82


def test_only_one_sample_stays_in_memory_whatever_windows_are_kept():
    alive = weakref.WeakValueDictionary()

    def make(n):
        alive[n] = sample = np.arange(n)
        return sample

    windows = Windows(Counting(range(20, 30), make), 8)
    kept = list(windows)
    gc.collect()
    assert (len(kept), len(alive)) == (35, 1)


def test_a_memory_map_is_cut_without_being_read_whole(tmp_path):
    steps = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (10**9, 1))
    steps[-1] = 7
    windows = Windows([steps], 10**4)
    assert (len(windows), windows[-1][-2:].tolist()) == (10**5, [[0], [7]])


@pytest.mark.parametrize("make", [np.ones, torch.ones])
def test_changing_a_window_in_place_changes_no_other(make):
    windows = Windows([make(9)], 5, overlap=3)
    windows[0][:] = 0
    assert all(window.all() for window in windows)


def test_random_augmentation_is_drawn_again_in_each_epoch():
    windows = Windows(Counting([40], lambda n: torch.rand(()).repeat(n)), 10)
    draws = [{windows[at][0].item() for at in torch.randperm(4)} for _ in range(3)]
    assert [*map(len, draws)] == [1, 1, 1]
    assert len(set.union(*draws)) == 3


@pytest.mark.slow
def test_forked_workers_do_not_inherit_a_draw():
    windows = Windows(Counting([40], lambda n: torch.rand(()).repeat(n)), 10)
    looked_at = windows[3][0].item()
    loader = DataLoader(windows, num_workers=1, multiprocessing_context="fork")
    assert looked_at not in {batch[0, 0].item() for batch in loader}


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_give_the_same_windows(start):
    windows = Windows([{"x": torch.randn(2, n), "id": n} for n in (30, 4, 17)], 8, overlap=3)
    sampler = BucketSampler(windows.lengths, 3, shuffle=False)
    options = {"batch_sampler": sampler, "collate_fn": PadCollator(axis=1)}
    found = list(DataLoader(windows, num_workers=1, multiprocessing_context=start, **options))
    torch.testing.assert_close(found, list(DataLoader(windows, **options)))


@pytest.mark.parametrize("size", [10, 100])
def test_a_sample_whose_length_changes_is_refused(size):
    windows = Windows(
        Counting([50], lambda n: np.ones(n + torch.randint(10**4, ()).item() // 999)), size
    )
    with pytest.raises(ValueError, match=r"sample 0 has \d+ steps, but .* in collate_fn"):
        [list(windows) for _ in range(9)]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"size": 4, "overlap": 4}, ValueError, "overlap=4 must be less than size=4.*Lower"),
        ({"size": 4, "overlap": -1}, ValueError, "overlap must be a whole number of at least 0"),
        ({"size": 4, "overlap": 0.5}, TypeError, "overlap must be a whole number"),
        ({"size": 0}, ValueError, "size must be"),
        ({"size": 4, "key": ("x", "y")}, ValueError, "one number of steps.*Let key name"),
        ({"size": 4, "key": "seconds"}, ValueError, "one number of steps.*Let key name"),
        ({"size": 4, "key": "count"}, ValueError, "Windows cannot split sample 0.*Let key name"),
        ({"size": 4, "key": "y"}, ValueError, "Windows cannot tell which axis of field 'square'"),
    ],
)
def test_bad_arguments_get_an_error_that_names_the_fix(options, error, words):
    sample = {"x": [1] * 9, "y": [1] * 6, "square": np.ones((6, 6)), "seconds": 0.5, "count": 9}
    with pytest.raises(error, match=words):
        list(Windows([sample], **options))


def test_a_stream_is_refused():
    with pytest.raises(TypeError, match="must have __len__ and __getitem__"):
        Windows(iter([[1, 2]]), 1)
