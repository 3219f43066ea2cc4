from collections import Counter
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import flat
from torch.utils.data import ConcatDataset, Subset

import seqbatch
from seqbatch import Padded, check_dataset


class Files:
    def __init__(self, samples):
        self.items, self.paths = samples, [f"<b>\x1b{index}.png" for index in range(len(samples))]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        if isinstance(self.items[index], Exception):
            raise self.items[index]
        return self.items[index]


def good(index):
    return {"x": np.ones((5 + index, 3)), "y": index, "name": "a"}


def found(report):
    return [(problem.field, problem.indices) for problem in report.problems]


def test_clean_data_is_ok_and_gets_its_rules():
    report = check_dataset(
        [{"fixed": np.ones(4), "xy": np.ones((2, 10 + n)), **good(n)} for n in range(20)]
    )
    assert report.ok
    assert report.lengths.tolist() == list(range(10, 30))
    assert repr(report.collator()) == "PadCollator({'fixed': Stack(), 'xy': Pad(axis=1)})"
    assert "(5..24, 3)  float32" in str(report)


@pytest.mark.parametrize(
    ("odd", "field", "message"),
    [
        (OSError("gone"), None, "raises OSError, such as: gone"),
        (None, None, "skip_none"),
        ((1, 2), None, "is a tuple"),
        ({"x": np.ones((5, 3)), "name": "a"}, "y", "missing"),
        ({**good(0), "z": 1}, "z", "extra"),
        ({**good(0), "x": None}, "x", "is None"),
        ({**good(0), "y": "7"}, "y", "is a string"),
        ({**good(0), "x": np.ones(5)}, "x", r"(5,)"),
        ({**good(0), "y": [1]}, "y", "rank 0"),
        ({**good(0), "x": np.ones((5, 4))}, "x", "size 3 on axis 1"),
        ({**good(0), "x": np.ones((5, 3), np.uint8)}, "x", "dtype uint8"),
        ({**good(0), "x": torch.full((5, 3), torch.inf)}, "x", "NaN or infinity"),
        ({**good(0), "y": float("nan")}, "y", "NaN or infinity"),
        ({**good(0), "x": np.ones((0, 3))}, "x", "is empty"),
        ({**good(0), "x": np.full((5, 3), -1e300)}, "x", "too large"),
        ({**good(0), "y": np.uint64(2**63)}, "y", "too large"),
        ({**good(0), "x": []}, "x", "is empty"),
        ({**good(0), "x": [[1], [1, 2]]}, "x", "differ in shape"),
    ],
)
@pytest.mark.parametrize("place", [0, 13])
def test_each_kind_of_problem_is_found_by_index(odd, field, message, place):
    report = check_dataset(Files([odd if index == place else good(index) for index in range(20)]))
    assert not report.ok
    assert found(report) == [(field, [place])]
    assert message in report.problems[0].message


@pytest.mark.slow
@pytest.mark.parametrize(("colour", "grey"), [((3, 64, 64), (1, 64, 64)), ((32, 32, 3), (32, 32))])
def test_grey_images_are_listed_and_converted(colour, grey):
    dataset = [(torch.ones(grey if index in (2, 7) else colour), index) for index in range(12)]
    report = check_dataset(dataset, num_workers=2)
    assert found(report) == [(0, [2, 7])]
    assert report.collator()(dataset)[0].shape == (12, *colour)
    assert report.collator()([dataset[2]])[0].shape == (1, *colour)


def test_the_printed_collator_gives_one_dtype_in_every_batch():
    dataset = [{"mask": np.zeros((8, 8), "u1" if n % 5 == 0 else "f8")} for n in range(20)] + [None]
    report = check_dataset(dataset)
    assert found(report) == [(None, [20]), ("mask", [0, 5, 10, 15])]
    line = str(report).splitlines()[-1].removeprefix("collate_fn=")
    collator = eval(
        line, {"torch": torch, **{name: getattr(seqbatch, name) for name in seqbatch.__all__}}
    )
    assert {collator([sample, None])["mask"].dtype for sample in dataset[:20]} == {torch.float32}


def test_lengths_that_are_mostly_capped_are_no_problem():
    dataset = [np.ones((100 if n > 1 else 50 + n, 13)) for n in range(60)]
    report = check_dataset(dataset)
    assert report.ok
    assert isinstance(report.collator()(dataset[5:]), Padded)


@pytest.mark.parametrize("rest", [(64, 3), ()])
def test_one_odd_size_is_reported_not_padded(rest):
    report = check_dataset([np.ones((60 if n == 4 else 64, *rest)) for n in range(30)])
    assert (found(report), repr(report.collator())) == ([(None, [4])], "PadCollator(Stack())")


def test_file_names_are_shown_as_text():
    files = Files([good(0), good(1), None])
    report = check_dataset(Subset(ConcatDataset([files, files]), [0, 1, 5]))
    assert r"files: <b>\x1b2.png" in str(report)
    assert "&lt;b&gt;" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_a_dataset_without_one_good_sample_is_reported():
    looped = {}
    looped["self"] = looped
    report = check_dataset(Files([KeyError(0), looped]))
    assert (found(report), report.lengths) == ([(None, [0]), (None, [1])], None)
    assert "contains itself" in str(report)


def test_nan_can_be_allowed_by_field_but_infinity_cannot():
    dataset = [{"x": np.array([np.nan, 1]), "y": {"z": [np.nan, value]}} for value in (0, np.inf)]
    assert "allow_nan=('x',)" in str(check_dataset(dataset))
    assert found(check_dataset(dataset, allow_nan=("x", "y.z"))) == [("y.z", [1])]
    assert check_dataset([[np.nan]], allow_nan=(None,)).ok
    with pytest.raises(ValueError, match=r"allow_nan has 'w'.*'x', 'y', 'y\.z'"):
        check_dataset(dataset, allow_nan="w")


def test_lists_of_strings_stay_lists_when_all_in_a_batch_are_empty():
    dataset = [{"tags": ["a"]}, {"tags": []}]
    assert check_dataset(dataset).collator()(dataset[1:]) == {"tags": [[]]}


INTEGERS = st.integers(-3, 3) | st.sampled_from([2**24 + 1, 2**53 + 1, 2**63 - 1, 2**63, True])
NUMBERS = INTEGERS | st.sampled_from([0.5, -1.25, 1j])
LISTS = st.lists(NUMBERS, min_size=1, max_size=3)
VALUES = [
    NUMBERS,
    LISTS,
    st.lists(st.integers(0, 9), max_size=3),
    st.lists(st.lists(NUMBERS, max_size=2), min_size=1, max_size=2),
    st.lists(st.lists(st.lists(st.integers(0, 9), max_size=2), max_size=2), max_size=2),
    LISTS.map(lambda row: np.array(row, object)),
    LISTS.map(lambda row: pd.DataFrame({"a": pd.Series(row, dtype=object), "b": 0.5})),
    st.lists(st.sampled_from([1, 2**24 + 1]), min_size=1, max_size=3).map(torch.tensor),
    st.lists(st.integers(0, 2), min_size=1, max_size=3).map(lambda r: np.ma.masked_equal(r, 2)),
    st.sampled_from([(5, 5), (1, 5, 5), (3, 5, 5), (3, 6, 5), (5, 5, 3), (0,)]).map(np.ones),
    st.sampled_from([None, "text", ["a"], [], (1, 2), {"a": [1]}]),
]
FIELDS = st.lists(st.sampled_from(VALUES), min_size=1, max_size=2).map(st.one_of)


def leaves(value):
    if isinstance(value, pd.DataFrame):
        value = value.to_numpy(object)
    value = list(value.values()) if isinstance(value, dict) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    return flat(map(leaves, value)) if isinstance(value, list | tuple) else [value]


def real_values(batch):
    if isinstance(batch, Padded):
        return leaves(batch.data[batch.mask.expand(batch.data.shape[: batch.mask.ndim])])
    if type(batch) in (dict, tuple):
        return flat(map(real_values, batch.values() if type(batch) is dict else batch))
    return leaves(batch)


@settings(max_examples=4 * settings().max_examples)
@given(FIELDS.flatmap(lambda values: st.lists(values, min_size=1, max_size=4)), st.booleans())
@pytest.mark.filterwarnings("error")
def test_if_the_report_is_ok_its_collator_takes_any_batch_and_loses_no_value(values, is_named):
    dataset = [{"x": value} for value in values] if is_named else values
    report = check_dataset(dataset)
    assert str(report)
    sizes = range(1, len(dataset) + 1) if report.ok else ()
    for samples in flat(permutations(dataset, size) for size in sizes):
        batch = report.collator()(list(samples))
        assert Counter(real_values(batch)) == Counter(leaves(samples))


@pytest.mark.slow
def test_a_table_with_its_columns_in_another_order_is_named():
    tables = [
        pd.DataFrame(np.ones((n + 2, 2)), columns=[*names])
        for n, names in enumerate(["ab", "ba", "ab"])
    ]
    [problem] = check_dataset(tables).problems
    assert (problem.indices, "'b', 'a'" in problem.message) == ([1], True)
