"""The lengths are those that decide a batch's size, or a warning names a key that would be."""

import re
import warnings
from collections import namedtuple

import numpy as np
import pyarrow
import pytest
import torch
from torch.utils.data import ConcatDataset

from seqbatch import (
    BinPackSampler,
    BinPackStream,
    BucketSampler,
    BucketStream,
    Pad,
    PadCollator,
    scan_lengths,
)
from seqbatch.bench import benchmark

pytestmark = pytest.mark.filterwarnings("error")

LENGTHS = [1 + number * 7 % 15 for number in range(40)]
Counted = namedtuple("Counted", "steps size")


def ids(length, pad_id=0):
    return [*range(10, 10 + length), *[pad_id] * (17 - length)]


POOR = {  # a sample of some real length, and the key that it is measured by
    "padded, with its length in a tensor": (
        lambda n: (torch.zeros(15, 20), torch.tensor([n])),
        None,
    ),
    "that tensor as the key": (lambda n: (torch.zeros(15, 20), torch.tensor([n])), 1),
    "padded, with its length": (lambda n: Counted(np.ones((15, 2)), n), None),
    "padded, with a mask": (
        lambda n: {"input_ids": [3] * 15, "attention_mask": [1] * n + [0] * (15 - n)},
        "input_ids",
    ),
    "padded tokens alone": (lambda n: ids(n, pad_id=2), None),
    "padded frames, with a class": (
        lambda n: (np.pad(np.ones((n, 3)), ((0, 17 - n), (0, 0))), 0),
        None,
    ),
}
CHOSEN = {  # a sample of some real length, and the arguments that measure that
    "channels first": (lambda n: np.ones((1, n)), "axis=1"),
    "with a transcript": (lambda n: (torch.ones(2, n), [3] * (1 + n % 2)), "key=0, axis=1"),
    "a constant first": (lambda n: {"voice": np.ones(4), "x": np.ones((n, 3))}, 'key="x"'),
    "text before its spectrogram": (lambda n: ([4] * (1 + n // 6), np.ones((n, 80))), "key=1"),
    "with time last": (lambda n: ([4] * (1 + n // 6), np.ones((80, n))), "key=1, axis=1"),
}
USERS = {
    "sampler": lambda samples, key: BucketSampler.from_dataset(samples, 4, key=key),
    "stream": lambda samples, key: list(BucketStream(samples, 4, key=key)),
}


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize("case", POOR)
def test_the_key_that_is_named_gives_the_real_lengths(case, user):
    make, key = POOR[case]
    samples = [*map(make, LENGTHS)]
    with pytest.warns(UserWarning, match="pass key=") as caught:
        USERS[user](samples, key)
    [warning] = caught
    advice = re.search(r"pass (key=.*?)(; to keep|\.$)", str(warning.message))[1]
    assert scan_lengths(samples, **eval(f"dict({advice})")).tolist() == LENGTHS


def test_the_benchmark_says_where_the_key_goes():
    with pytest.warns(UserWarning, match=r"key=lambda.*lengths=scan_lengths"):
        benchmark([*map(ids, LENGTHS)], lambda batch: None, batch_size=4, seconds=0.05)


@pytest.mark.parametrize("case", CHOSEN)
def test_the_field_and_axis_that_vary_are_measured_and_logged(case, caplog, tmp_path):
    make, arguments = CHOSEN[case]
    samples = [*map(make, LENGTHS)]
    for _ in range(2):
        assert scan_lengths(samples, cache=tmp_path / "lengths").tolist() == LENGTHS
    assert [f"with {arguments}," in message for message in caplog.messages] == [True, True]
    assert BucketSampler.from_dataset(samples, max_tokens=30).lengths.tolist() == LENGTHS
    named = eval(f"dict({arguments})")
    for stream in (BucketStream, BinPackStream):
        chosen, asked = (stream(samples, max_tokens=30, **given) for given in ({}, named))
        assert [[*map(id, batch)] for batch in chosen] == [[*map(id, batch)] for batch in asked]


@pytest.mark.parametrize("key", ["x", lambda sample: sample["x"], ("x", "y")])
def test_the_axis_is_found_for_a_key_and_where_one_sample_alone_differs(key):
    sizes = [7 if index == 301 else 5 for index in range(500)]
    lengths = scan_lengths([{"x": np.ones((1, n)), "y": [1, 2]} for n in sizes], key=key)
    assert lengths.reshape(500, -1)[:, 0].tolist() == sizes


PAIRS = [{"source": [1] * (5 + n % 5), "target": [1] * (1 + n % 4)} for n in range(500)]
PAIRS[301]["target"] = [1] * 20
CAPPED = {
    "buckets": lambda data: BucketSampler.from_dataset(data, max_tokens=40),
    "shapes": lambda data: BucketSampler.from_dataset(data, max_tokens=40, shapes=3),
    "cost": lambda data: BucketSampler.from_dataset(data, max_tokens=40, cost=lambda n: n),
    "boundaries": lambda data: BucketSampler.from_dataset(data, max_tokens=40, boundaries=[7]),
    "bins": lambda data: BinPackSampler.from_dataset(data, max_tokens=40),
}


@pytest.mark.parametrize("form", [list, pyarrow.Table.from_pylist])
@pytest.mark.parametrize("sampler", CAPPED)
def test_max_tokens_caps_a_field_that_is_longer_in_one_sample(sampler, form):
    lengths = CAPPED[sampler](form(PAIRS)).lengths
    pairs = scan_lengths(PAIRS, key=("source", "target"))
    assert np.array_equal(lengths, pairs if sampler == "buckets" else pairs.max(axis=1))
    assert CAPPED[sampler](form(PAIRS[:300])).lengths.tolist() == pairs[:300, 0].tolist()


def test_a_stream_caps_a_field_that_is_longer_only_later():
    for batch in BucketStream(PAIRS, max_tokens=40):
        assert len(batch) * max(len(row) for pair in batch for row in pair.values()) <= 40


@pytest.mark.parametrize("form", [list, pyarrow.Table.from_pylist])
def test_a_sample_may_lack_a_field_that_was_chosen(form):
    rows = [*PAIRS, {"source": [1], "target": None}, {"source": [1, 2]}]
    assert CAPPED["buckets"](form(rows)).lengths[-2:].tolist() == [[1, 0], [2, 0]]


def test_a_cache_made_without_a_cap_does_not_break_one(tmp_path, rebuilds):
    assert scan_lengths(PAIRS, cache=tmp_path / "lengths").shape == (500,)
    options = {"max_tokens": 40, "cache": tmp_path / "lengths"}
    with rebuilds("another field"):
        assert BucketSampler.from_dataset(PAIRS, **options).lengths.max() == 20
    assert BucketSampler.from_dataset(PAIRS, **options).lengths.max() == 20


def test_a_constant_field_that_is_always_the_longer_stays_under_the_cap():
    samples = [(ids(17), [1] * n) for n in LENGTHS]
    with pytest.warns(UserWarning, match="pass key=1"):
        assert set(BucketSampler.from_dataset(samples, max_tokens=40).lengths) == {17}


def test_a_part_with_lengths_of_its_own_keeps_them():
    class Knowing(list):
        lengths = (8, 9)

    joined = ConcatDataset([Knowing([None, None]), [np.ones((1, n)) for n in LENGTHS]])
    assert scan_lengths(joined).tolist() == [8, 9, *LENGTHS]


@pytest.mark.parametrize("user", USERS)
@pytest.mark.parametrize(
    "make",
    [
        lambda n: (np.ones(n * 160), [3] * (16 - n)),
        lambda n: {"input_ids": [1] * n, "attention_mask": [1] * n, "label": n % 2},
        lambda n: ([1] * n, np.ones((n, 300))),
        lambda n: ([1] * n, np.ones((3, 32, 32))),
        lambda n: (np.arange(12.0).reshape(4, 3), n % 3),
        lambda n: (torch.ones(n, 2, dtype=torch.bfloat16, requires_grad=True), "name"),
    ],
)
def test_ordinary_samples_get_no_warning(make, user):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        USERS[user]([*map(make, LENGTHS)], None)
    assert not caught


def test_naming_the_small_field_keeps_it():
    assert (
        scan_lengths([([4] * n, np.ones((9 * n, 80))) for n in LENGTHS], key=0).tolist() == LENGTHS
    )


@pytest.mark.parametrize("word", [7, "word"])
def test_a_key_or_a_rule_by_position_makes_fields_of_a_list_of_lists(word):
    samples = [[[word] * 3, [1, 2, 3]], [[word], [4]]]
    assert scan_lengths(samples, key=0).tolist() == scan_lengths(samples, key=-1).tolist() == [3, 1]
    words, tags = PadCollator({0: list, 1: Pad(pad_value=-100)})(samples)
    assert words == [[word] * 3, [word]]
    assert tags.data.tolist() == [[1, 2, 3], [4, -100, -100]]
    pieces = BinPackStream(samples, max_tokens=2, key=1, oversize="split")
    assert sorted(sample[1] for batch in pieces for sample in batch) == [[1, 2], [3], [4]]
    with pytest.raises(ValueError, match="Its fields are: 0, 1"):
        scan_lengths(samples, key=2)
