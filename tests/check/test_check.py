import numpy as np
import pytest
import torch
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
