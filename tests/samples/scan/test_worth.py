"""Lengths that are not worth bucketing by get a warning, with a key that would be."""

import re
import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch

from seqbatch import BinPackStream, BucketSampler, BucketStream, Pad, PadCollator, scan_lengths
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
    "an embedding first": (lambda n: {"voice": np.ones(64), "x": np.ones((n, 3))}, None),
    "text before its spectrogram": (lambda n: ([4] * (1 + n % 3), np.ones((n, 80))), None),
    "the same, with time last": (lambda n: ([4] * (1 + n % 3), np.ones((80, n))), None),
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
    samples = [([4] * (1 + n % 3), np.ones((n, 80))) for n in LENGTHS]
    with pytest.warns(UserWarning, match=r"key=1.*lengths=scan_lengths"):
        benchmark(samples, lambda batch: None, batch_size=4, seconds=0.05)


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
