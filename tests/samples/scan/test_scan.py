import shutil
from collections import namedtuple
from operator import itemgetter

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import FROZEN
from torch.utils.data import ConcatDataset, Dataset, Subset

from seqbatch import BucketSampler, scan_lengths

Pair = namedtuple("Pair", "source target")


class Counting(Dataset):
    def __init__(self, sizes):
        self.sizes, self.reads = list(sizes), 0

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        self.reads += 1
        return "name", np.zeros((self.sizes[index], 2))


class Knowing(Counting):
    @property
    def lengths(self):
        return self.sizes

    def __getitem__(self, index):
        raise AssertionError("its lengths are known")


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (None, [3, 1]),
        ("pair.target", [4, 2]),
        ("pair.-1", [4, 2]),
        (("pair.0", "text"), [[3, 5], [1, 5]]),
        ("seconds", [1.5, 0.5]),
        (lambda sample: 2 * len(sample["pair"].source), [6, 2]),
        (lambda sample: sample["pair"], [[3, 4], [1, 2]]),
    ],
)
def test_key_chooses_what_is_measured(key, expected):
    dataset = [
        {"text": "words", "seconds": n / 2, "pair": Pair([0] * n, torch.ones(n + 1))}
        for n in (3, 1)
    ]
    assert scan_lengths(dataset, key=key).tolist() == expected


@pytest.mark.slow
def test_workers_give_the_same_lengths_and_leave_the_random_state():
    state = torch.get_rng_state()
    assert scan_lengths(Counting(range(100)), num_workers=2).tolist() == list(range(100))
    assert torch.equal(state, torch.get_rng_state())


def test_a_constant_axis_gives_way_unless_it_was_asked_for():
    dataset = [np.zeros((2, size)) for size in (10, 30)]
    assert scan_lengths(dataset).tolist() == [10, 30]
    with pytest.warns(UserWarning, match="pass axis=1"):
        assert scan_lengths(dataset, axis=-2).tolist() == [2, 2]
    assert list(BucketSampler.from_dataset(dataset, 1, axis=-1, shuffle=False)) == [[1], [0]]


def test_known_lengths_are_used_through_any_nesting():
    unknown = Counting([7, 8, 9])
    inner = ConcatDataset([Subset(Knowing([1, 2, 3]), [2, 0]), unknown, Knowing([4])])
    assert scan_lengths(Subset(inner, [-1, 3, 0, 1])).tolist() == [4, 8, 3, 1]
    assert unknown.reads == 1


@pytest.mark.slow
@given(
    st.lists(st.lists(st.integers(0, 9), max_size=5), min_size=2, max_size=12).filter(any),
    st.booleans(),
)
def test_arrow_lengths_agree_with_reading_the_rows(rows, select):
    table = datasets.Dataset.from_dict({"words": [["a"]] * len(rows), "ids": rows})
    table = table.select(range(len(rows) - 1, 0, -1)) if select else table
    expected = [len(row["ids"]) for row in table]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.Dataset, "__getitem__", None)
        assert scan_lengths(table).tolist() == expected
        assert scan_lengths(table, key=("ids", "words")).tolist() == [[n, 1] for n in expected]


@pytest.mark.slow
def test_a_hugging_face_transform_is_respected():
    table = datasets.Dataset.from_dict({"ids": [[1], [1, 2]]})
    doubled = table.with_transform(lambda rows: {"ids": [2 * row for row in rows["ids"]]})
    assert scan_lengths(doubled).tolist() == [2, 4]
    lengths = table.add_column("n", [1, 2])["n"]
    assert list(BucketSampler(lengths, 1, shuffle=False)) == [[1], [0]]


def test_a_cache_saves_reading(tmp_path, recwarn):
    scan_lengths(Counting(range(200)), cache=tmp_path / "new" / "lengths")
    again = Counting(range(200))
    assert scan_lengths(again, cache=tmp_path / "new" / "lengths").tolist() == list(range(200))
    assert again.reads <= 8
    assert not recwarn


def test_a_stale_cache_is_rebuilt(tmp_path, rebuilds):
    cache, sizes = tmp_path / "lengths", list(range(200))
    scan_lengths(Counting(sizes), cache=cache)
    sizes[101] = 5
    cases = [
        (sizes, {}, sizes),
        (sizes[1:], {}, sizes[1:]),
        (sizes[1:], {"key": itemgetter(1)}, sizes[1:]),
        (sizes[1:], {"key": lambda sample: min(len(sample[1]), 500)}, sizes[1:]),
        (sizes[1:], {"key": lambda sample: min(len(sample[1]), 600)}, sizes[1:]),
    ]
    for changed, options, expected in cases:
        with rebuilds("stale"):
            assert scan_lengths(Counting(changed), cache=cache, **options).tolist() == expected


def test_changes_that_only_reading_shows_are_noticed(tmp_path, monkeypatch, rebuilds):
    monkeypatch.setattr(Counting, "__getitem__", lambda self, index: self.read(index))
    monkeypatch.setattr(Counting, "read", lambda self, index: [0] * index, raising=False)
    scan_lengths(Counting(range(20)), cache=tmp_path / "lengths")
    monkeypatch.setattr(Counting, "read", lambda self, index: [0] * 2 * index)
    with rebuilds("sample 19 has another length"):
        assert scan_lengths(Counting(range(20)), cache=tmp_path / "lengths")[-1] == 38


def test_an_edit_to_getitem_is_noticed(tmp_path, monkeypatch, rebuilds):
    scan_lengths(Counting(range(20)), cache=tmp_path / "lengths")
    monkeypatch.setattr(Counting, "__getitem__", lambda self, at: [0] * (99 if at == 5 else at))
    with rebuilds("__getitem__ has changed"):
        assert scan_lengths(Counting(range(20)), cache=tmp_path / "lengths")[5] == 99


def test_a_damaged_cache_is_rebuilt(tmp_path, rebuilds):
    cache = tmp_path / "lengths"
    scan_lengths(Counting(range(200)), cache=cache)
    good = cache.read_bytes()
    flipped = bytearray(good)
    flipped[-900] ^= 1
    for damaged in (b"", good[:-30], flipped):
        cache.write_bytes(damaged)
        with rebuilds("damaged"):
            assert scan_lengths(Counting(range(200)), cache=cache).tolist() == list(range(200))


def test_a_format_1_cache_is_still_used(tmp_path, recwarn):
    dataset = Counting(range(100))
    cache = shutil.copy(FROZEN / "lengths-1.npz", tmp_path)
    assert scan_lengths(dataset, cache=cache).tolist() == list(range(100))
    assert dataset.reads <= 8
    assert not recwarn


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "empty"),
        (iter([[1]]), {}, "BucketStream"),
        ([[1], None], {}, "sample 1 has no array"),
        ([{"x": [1]}], {"key": "y"}, "Its fields are: 'x'"),
        ([[1]], {"axis": 1}, "out of range"),
        ([{"n": -1}], {"key": "n"}, "sample 0 has length -1"),
        (Knowing([1]), {"key": 1}, "sample 0 cannot be read"),
    ],
)
def test_what_cannot_be_measured_is_explained(dataset, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        scan_lengths(dataset, **options)
