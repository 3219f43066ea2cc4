import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sources import Source
from support import flat, spread_lengths

from seqbatch import BinPackStream, BucketStream


def quadratic(n):
    return 1 + n + n**2 / 8


@given(
    st.lists(st.integers(0, 20), max_size=80),
    st.sampled_from([None, quadratic]),
    st.integers(1, 30),
)
def test_every_sample_comes_once_within_the_cap_and_the_buffer(lengths, cost, buffer_size):
    source = Source(lengths)
    seen = []
    cap = 75 if cost else 25
    for batch in BinPackStream(source, max_tokens=cap, cost=cost, buffer_size=buffer_size):
        assert source.read - len(seen) <= buffer_size
        assert batch
        assert sum((cost or int)(len(sample["x"])) for sample in batch) <= cap
        seen += [sample["index"] for sample in batch]
    assert sorted(seen) == list(range(len(lengths)))


@given(st.lists(st.integers(0, 20), max_size=80))
def test_buckets_keep_within_a_cost(lengths):
    batches = list(BucketStream(lengths, max_tokens=75, key=int, cost=quadratic, buffer_size=20))
    assert all(len(batch) * quadratic(max(batch)) <= 75 for batch in batches)
    assert sorted(flat(batches)) == sorted(lengths)


def test_bins_are_nearly_full_and_new_in_each_epoch():
    lengths = spread_lengths(12_000).tolist()
    stream = BinPackStream(lengths, max_tokens=2048, key=int, buffer_size=2000)
    batches = list(stream)
    assert sum(lengths) / (2048 * len(batches)) > 0.995
    assert list(stream) != batches


def test_a_sample_that_fits_with_no_other_does_not_wait_for_ever():
    source = Source([7] + [5] * 2000)
    for batch in BinPackStream(source, max_tokens=10, buffer_size=21):
        if batch[0]["index"] == 0:
            break
    assert source.read < 10 * 21


@given(
    st.lists(st.integers(0, 50), max_size=30), st.sampled_from([None, quadratic]), st.integers(1, 9)
)
def test_the_pieces_of_a_split_sample_join_up_to_it(lengths, cost, buffer_size):
    samples = [
        {"ids": list(range(n)), "more": {"tags": torch.arange(n)}, "index": at, "name": "a" * n}
        for at, n in enumerate(lengths)
    ]
    stream = BinPackStream(
        samples, max_tokens=12, oversize="split", cost=cost, buffer_size=buffer_size
    )
    batches = list(stream)
    assert all(sum((cost or int)(len(one["ids"])) for one in batch) <= 12 for batch in batches)
    pieces = sorted(flat(batches), key=lambda piece: piece["ids"])
    for sample in samples:
        own = [piece for piece in pieces if piece["index"] == sample["index"]]
        assert flat(piece["ids"] for piece in own) == sample["ids"]
        assert len(own) == max(-(-len(sample["ids"]) // (6 if cost else 12)), 1)
        assert all(piece["more"]["tags"].tolist() == piece["ids"] for piece in own)
        assert all(piece["name"] == sample["name"] for piece in own)


@pytest.mark.parametrize(
    ("sample", "options", "first"),
    [
        ("abcde", {"key": len}, "abc"),
        ({"text": "abcde", "n": 1}, {"key": "text"}, {"text": "abc", "n": 1}),
        (([1] * 5, list("abcde"), [9]), {}, ([1] * 3, list("abc"), [9])),
        (([[1] * 5] * 2, [2] * 5), {"axis": 1}, ([[1] * 3] * 2, [2] * 3)),
        ((np.ones((2, 5)), np.ones((5, 4))), {"axis": 1}, (np.ones((2, 3)), np.ones((3, 4)))),
        (([1] * 5, np.ones((4, 5))), {"key": 0}, ([1] * 3, np.ones((4, 3)))),
        ((np.ones((2, 5)), 7), {"axis": -1}, (np.ones((2, 3)), 7)),
    ],
)
def test_samples_of_any_structure_are_split(sample, options, first):
    pieces = flat(BinPackStream([sample], max_tokens=3, oversize="split", **options))
    assert len(pieces) == 2
    np.testing.assert_equal(max(pieces, key=lambda piece: len(repr(piece))), first)


@pytest.mark.parametrize(
    ("sample", "options", "message"),
    [
        ({"n": 5, "ids": [1] * 5}, {"key": "n"}, "not that of a field that can be cut"),
        (([1] * 5, np.ones((5, 5))), {}, "which axis of field 1"),
        ({"seconds": 5.5}, {"key": "seconds"}, "5.5, not a number of steps"),
        ([1] * 5, {"cost": lambda n: n + 9}, "even one step"),
        (([1], [1]), {"key": (0, 1)}, "one length for each sample"),
        ([1] * 5, {"oversize": "error"}, "sample 0 of the stream has length 5"),
        ([1], {"oversize": "error", "cost": lambda n: n + 9}, "has cost 10"),
        ([1], {"oversize": "cut"}, "split"),
    ],
)
def test_what_cannot_be_packed_is_explained(sample, options, message):
    with pytest.raises(ValueError, match=message):
        list(BinPackStream([sample], **{"max_tokens": 3, "oversize": "split", **options}))


def test_an_axis_of_fixed_size_is_not_cut_where_it_is_as_long_by_chance():
    samples = [([1] * n, np.ones((n, 5)), np.ones(5)) for n in (2, 5)]
    for ids, frames, voice in flat(BinPackStream(samples, max_tokens=3, oversize="split")):
        assert (frames.shape, voice.shape) == ((len(ids), 5), (5,))


def test_a_long_list_is_not_read_again_for_each_piece():
    class Counting(list):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    tokens = Counting(range(2000))
    assert len(flat(BinPackStream([tokens], max_tokens=4, oversize="split"))) == 500
    assert tokens.passes < 50


def test_a_pickle_goes_on_with_the_next_epoch():
    stream = BinPackStream(
        [[1] * n for n in range(30)], max_tokens=20, oversize="split", cost=np.abs
    )
    list(stream)
    assert list(pickle.loads(pickle.dumps(stream))) == list(stream)
