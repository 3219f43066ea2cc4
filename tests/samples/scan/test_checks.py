"""Lengths that would be wrong in silence, from a cache, a shortcut or the wrong field."""

import functools
import multiprocessing
import shutil
import types
import warnings
from collections import OrderedDict
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import torch
from support import FROZEN
from torch.utils.data import ConcatDataset, Dataset, Subset

from seqbatch import BinPackSampler, BucketSampler, scan_lengths

pytestmark = pytest.mark.filterwarnings("error")


class Holding(Dataset):
    """Sample 5 has the length that `read` finds in `held`."""

    def __init__(self, held, read):
        self.held, self.read, self.reads = held, read, 0

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.reads += 1
        return np.zeros(int(self.read(self.held)) if index == 5 else 1)


class Slotted:
    __slots__ = ("size",)

    def __init__(self, size):
        self.size = size


def compose(size):
    return types.SimpleNamespace(transforms=[types.SimpleNamespace(sizes=(size,))])


HOLDERS = {
    "transforms": (compose, lambda held: held.transforms[0].sizes[0]),
    "spans": (lambda size: np.array([[0.0, 1]] * 5 + [[0, size]]), lambda held: held[5, 1]),
    "OrderedDict": (lambda size: OrderedDict(a=size), lambda held: held["a"]),
    "set": (lambda size: {size, "a", ("b", 0)}, lambda held: max(held & {100, 400})),
    "tensor": (lambda size: torch.tensor([[size]]), lambda held: held),
    "lambda": (lambda size: lambda: size, lambda held: held()),
    "partial": (lambda size: functools.partial(max, size), lambda held: held(0)),
    "slots": (Slotted, lambda held: held.size),
    "DataFrame": (lambda size: pd.DataFrame({"n": [size], "p": "a"}), lambda held: held.n[0]),
    "module": (
        lambda size: torch.nn.Sequential(torch.nn.AvgPool1d(size)),
        lambda h: h[0].stride[0],
    ),
}


@pytest.mark.parametrize("wrap", [lambda same: same, lambda inner: Subset(inner, range(100))])
@pytest.mark.parametrize(("make", "read"), HOLDERS.values(), ids=HOLDERS)
def test_a_cache_hits_until_anything_that_the_dataset_holds_changes(
    tmp_path, rebuilds, make, read, wrap
):
    for most_reads in (100, 8):
        dataset = Holding(make(100), read)
        assert scan_lengths(wrap(dataset), cache=tmp_path / "lengths")[5] == 100
        assert dataset.reads <= most_reads
    with rebuilds("stale: dataset.*held has changed"):
        assert scan_lengths(wrap(Holding(make(400), read)), cache=tmp_path / "lengths")[5] == 400


def test_a_cache_key_names_the_data_in_place_of_its_attributes(tmp_path, rebuilds):
    options = {"cache": tmp_path / "lengths", "cache_key": "v1"}
    assert scan_lengths(Holding(100, int), **options)[5] == 100
    assert BucketSampler.from_dataset(Holding(400, int), 2, **options).lengths[5] == 100
    with rebuilds("cache_key has changed"):
        assert scan_lengths(Holding(400, int), **options | {"cache_key": "v2"})[5] == 400
    with pytest.raises(TypeError, match="without cache"):
        scan_lengths([[1]], cache_key="v1")


def test_a_format_2_cache_is_still_used(tmp_path):
    dataset = [[0] * (1 + index % 7) for index in range(100)]
    cache = shutil.copy(FROZEN / "lengths-2.npz", tmp_path)
    assert scan_lengths(dataset, cache=cache).tolist() == [*map(len, dataset)]


def tables(rows):
    return [rows, datasets.Dataset.from_list(rows)]


@pytest.mark.slow
@pytest.mark.parametrize("dataset", tables([{"speaker": [1] * 9, "x": [1] * n} for n in (1, 2)]))
def test_a_constant_first_field_gives_way_to_one_that_varies(dataset, tmp_path):
    for _ in range(2):
        assert scan_lengths(dataset, cache=tmp_path / "lengths").tolist() == [1, 2]
    assert scan_lengths(dataset, key="speaker").tolist() == [9, 9]


class InFolder(Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return 40

    def __getitem__(self, index):
        root = self.root["clips"] if isinstance(self.root, dict) else self.root
        return [*Path(root, "inner", str(index)).read_bytes()]


@pytest.mark.parametrize("root", ["data", "./data/", Path("data"), {"clips": "data"}, "."], ids=str)
def test_a_cache_notices_a_changed_file_in_a_folder(tmp_path, monkeypatch, rebuilds, root):
    (tmp_path / "data/inner").mkdir(parents=True)
    (tmp_path / "data/inner/loop").symlink_to(tmp_path / "data")
    for index in range(40):
        (tmp_path / f"data/inner/{index}").write_bytes(b"x" * (1 + index))
    monkeypatch.chdir(tmp_path / "data" if root == "." else tmp_path)
    for name in ("a.npz", "b.npz") * 2:  # caches in the folder are no change
        assert scan_lengths(InFolder(root), cache=tmp_path / "data" / name)[5] == 6
    (tmp_path / "data/inner/5").write_bytes(b"x" * 99)
    with rebuilds("dataset.root has changed"):
        assert scan_lengths(InFolder(root), cache=tmp_path / "data/a.npz")[5] == 99


def test_a_word_of_a_text_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for name in ("one", "two"):
        (tmp_path / "data" / name).touch()
        assert scan_lengths([["data", ".", "./"]] * 20, key=len, cache="lengths")[0] == 3


class Clips(Dataset):
    def __init__(self):
        self.lengths, self.reads = [1 + index * 37 % 200 for index in range(200)], 0

    def __getitem__(self, index):
        self.reads += 1
        return np.ones(self.lengths[index])

    def __len__(self):
        return 200


class Changed(Clips):
    def __getitem__(self, index):
        return self.change(super().__getitem__(index))


class Wrapper:
    def __init__(self):
        self.inner = Clips()

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __getitem__(self, index):
        return self.change(self.inner[index])

    def __len__(self):
        return 200


@pytest.mark.parametrize("kind", [Changed, Wrapper])
@pytest.mark.parametrize(
    "change", [lambda x: x[::2], lambda x: x[:199], lambda x: np.ones(max(2, len(x)))]
)
def test_inherited_lengths_that_do_not_follow_are_measured_again(kind, change):
    dataset = kind()
    dataset.change = change
    expected = [len(dataset[index]) for index in range(200)]
    assert scan_lengths(dataset).tolist() == expected
    assert scan_lengths(Subset(dataset, range(100))).tolist() == expected[:100]


@pytest.mark.parametrize("kind", [Changed, Wrapper])
def test_inherited_lengths_that_still_hold_are_used(kind):
    dataset = kind()
    dataset.change = lambda clip: (clip, "label")
    assert scan_lengths(dataset).tolist() == dataset.lengths
    assert dataset.reads <= 32


def test_a_ragged_field_has_its_largest_size():
    assert scan_lengths([{"negatives": [[6], [7, 8, 9]]}], key="negatives", axis=1) == 3
    assert scan_lengths([[np.ones((2, 5)), np.ones((4, 3))]], key=lambda s: s, axis=-1) == 5


class Knowing(list):
    asked = 0

    @property
    def lengths(self):
        self.asked += 1
        return [len(sample) for sample in self]


def test_an_axis_is_honoured_beside_the_datasets_own_lengths():
    assert scan_lengths(Knowing([np.ones((2, 7))]), axis=1) == 7


def test_a_dataset_that_many_subsets_share_is_asked_once():
    shared = Knowing([[0] * size for size in range(50)])
    parts = ConcatDataset([*(Subset(shared, [index]) for index in range(50)), [[0] * 50]])
    assert (scan_lengths(parts).tolist(), shared.asked) == (list(range(51)), 1)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [["b"], ["c", "b"]])
def test_arrow_measures_the_column_that_reading_would(columns):
    table = datasets.Dataset.from_dict({"a": [[1], [1]], "b": [[1, 2], [1]], "c": [[1], [1] * 3]})
    table = table.with_format("torch", columns=columns, output_all_columns=True)
    assert scan_lengths(table).tolist() == scan_lengths([table[0], table[1]]).tolist() == [2, 1]


def test_an_h5py_column_serves_as_lengths(tmp_path):
    h5py = pytest.importorskip("h5py", reason="h5py has no wheel for this Python")
    with h5py.File(tmp_path / "data.h5", "w") as file:
        assert BucketSampler(file.create_dataset("n", data=[3, 5]), 2).lengths.tolist() == [3, 5]


def test_limits_and_wrong_arguments_are_named_at_once():
    with pytest.raises(ValueError, match="limit is 2,147,483,647"):
        BucketSampler.from_dataset(range(2**31), 2)
    with pytest.raises(ValueError, match=r"2\*\*53, but sample 1"):
        BucketSampler([2**53, 2**53 + 1], 2)
    with pytest.raises(TypeError, match=r"no argument 'max_duration'.*max_tokens.*cache"):
        BucketSampler.from_dataset([None], max_duration=20)
    with pytest.raises(TypeError, match="no argument 'bucket_size'"):
        BinPackSampler.from_dataset([None], max_tokens=5, bucket_size=2)


@pytest.mark.slow
def test_a_lambda_cannot_go_to_spawned_workers(monkeypatch):
    monkeypatch.setattr(torch, "multiprocessing", multiprocessing.get_context("spawn"))
    warnings.simplefilter("ignore")  # torch's own
    with pytest.raises(TypeError, match="function at the top level"):
        scan_lengths([[1]], key=lambda sample: 1, num_workers=1)


@pytest.mark.slow
def test_spawned_workers_open_a_parquet_file_again(monkeypatch, tmp_path):
    monkeypatch.setattr(torch, "multiprocessing", multiprocessing.get_context("spawn"))
    path = tmp_path / "x.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"x": [[[1]], [[1, 2]]]}), path)
    assert scan_lengths(str(path), axis=1, num_workers=1).tolist() == [1, 2]
    warnings.simplefilter("ignore")  # torch's own
    with pytest.raises(TypeError, match="pass its path"):
        scan_lengths(pyarrow.parquet.ParquetFile(path), axis=1, num_workers=1)
