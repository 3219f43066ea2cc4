"""What counts as a dataset, and how its samples are read."""

import random

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, StackDataset, Subset

from seqbatch import BucketSampler, check_dataset, scan_lengths
from seqbatch._samples.reading import Rows
from seqbatch.bench import find_budget

DRAWS = {
    "python": lambda: random.randrange(50),
    "numpy": lambda: np.random.randint(50),  # noqa: NPY002
    "normal": lambda: int(20 * abs(np.random.randn())),  # noqa: NPY002
    "torch": lambda: int(torch.randint(50, ())),
}


class Stretched:
    def __init__(self, draw, count=60, stretched=range(60)):
        self.draw, self.count, self.stretched, self.reads = draw, count, stretched, 0

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.reads += 1
        return np.ones(1 + index + (DRAWS[self.draw]() if index in self.stretched else 0))


def seed_all(seed):
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)


def each_under_its_seed(dataset):
    lengths = []
    for index in range(len(dataset)):
        seed_all(index)
        lengths.append(len(dataset[index]))
    return lengths


@settings(max_examples=30)
@given(st.sampled_from([*DRAWS]), st.sets(st.integers(0, 59)), st.integers(0, 9))
def test_lengths_are_those_under_each_samples_own_seed(draw, stretched, seed):
    dataset = Stretched(draw, stretched=stretched)
    expected = each_under_its_seed(dataset)
    seed_all(seed)
    assert scan_lengths(dataset).tolist() == expected


@pytest.mark.slow
def test_workers_do_not_change_random_lengths():
    dataset = Stretched("torch")
    assert scan_lengths(dataset, num_workers=2).tolist() == each_under_its_seed(dataset)
    assert check_dataset(dataset, num_workers=1).lengths.tolist() == each_under_its_seed(dataset)


@pytest.mark.parametrize("draw", DRAWS)
def test_the_users_random_state_is_left_as_it_was(draw, tmp_path):
    seed_all(5)
    expected = [DRAWS[draw]() for _ in range(9)]
    seed_all(5)
    drawn = [DRAWS[draw]()]
    for _ in range(2):
        scan_lengths(Stretched(draw), cache=tmp_path / "lengths")
    check_dataset(Stretched(draw))
    with pytest.raises(ValueError, match="does not have"):
        scan_lengths(Stretched(draw), key="x")
    assert drawn + [DRAWS[draw]() for _ in range(8)] == expected


def test_random_lengths_can_be_cached(tmp_path):
    first = scan_lengths(Stretched("numpy"), cache=tmp_path / "lengths")
    again = Stretched("numpy")
    assert scan_lengths(again, cache=tmp_path / "lengths").tolist() == first.tolist()
    assert again.reads <= 8


def test_a_sample_that_draws_nothing_is_read_once():
    dataset = Stretched("python", stretched=())
    scan_lengths(dataset)
    assert dataset.reads == len(dataset)


TABLE = pd.DataFrame({"id": [3, 1, 2], "x": [[1], [1, 2], [1, 2, 3]]})
SORTED = TABLE.sort_values("id").x


@pytest.mark.parametrize(
    "use",
    [
        check_dataset,
        lambda dataset: BucketSampler.from_dataset(dataset, 2),
        lambda dataset: find_budget(dataset, print, lengths=[1, 2, 3]),
    ],
)
@pytest.mark.parametrize(
    ("dataset", "cure"),
    [
        (SORTED, r"\.tolist\(\)"),
        (TABLE.x[1:], r"\.tolist\(\)"),
        (Subset(SORTED, [0]), r"\.tolist\(\)"),
        (ConcatDataset([[[1]], SORTED]), r"\.tolist\(\)"),
        (StackDataset(x=SORTED), r"\.tolist\(\)"),
        (TABLE, "to_dict"),
        (TABLE.groupby("id"), "for _, rows in"),
        (TABLE.groupby("id").x, "for _, rows in"),
        ({0: [1], 2: [1]}, "values"),
        (Subset(pyarrow.table({"x": [[1]]}), [0]), "to_pylist"),
    ],
)
def test_what_is_not_read_by_position_is_refused(use, dataset, cure):
    with pytest.raises(TypeError, match=cure):
        use(dataset)


def test_labels_that_are_positions_are_taken():
    by_key = {2: [1, 2, 3], 0: [1], 1: [1, 2]}
    for dataset in (TABLE.x, by_key, Subset({5: [1], 7: [1, 2], 9: [1, 2, 3]}, [5, 7, 9])):
        assert scan_lengths(dataset).tolist() == [1, 2, 3]
    assert Rows({"x": SORTED})[0] == {"x": [1, 2]}
