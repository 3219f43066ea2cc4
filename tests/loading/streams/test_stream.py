import logging
import time
from itertools import repeat
from pathlib import Path

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sources import Source
from support import flat, spread_lengths
from torch.utils.data import DataLoader

from seqbatch import BucketStream, PadCollator


@given(
    st.lists(st.integers(0, 20), max_size=80),
    st.sampled_from([(4, None), (None, 20), (None, 500), (3, 40)]),
    st.integers(4, 30),
)
def test_every_sample_comes_once_through_a_bounded_buffer(lengths, caps, buffer_size):
    source, seen, sizes = Source(lengths), [], []
    for batch in BucketStream(source, caps[0], max_tokens=caps[1], buffer_size=buffer_size):
        assert source.read - len(seen) <= buffer_size
        assert 0 < len(batch) <= (caps[0] or 99)
        assert len(batch) * max(len(sample["x"]) for sample in batch) <= (caps[1] or 999)
        seen += [sample["index"] for sample in batch]
        sizes.append(len(batch))
    assert sorted(seen) == list(range(len(lengths)))
    assert caps[1] or len(sizes) == -(-len(lengths) // 4)


def test_a_stream_pads_little():
    lengths = spread_lengths(20_000)
    batches = list(BucketStream(lengths.tolist(), max_tokens=2500, key=int, buffer_size=4000))
    assert lengths.sum() / sum(len(batch) * max(batch) for batch in batches) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
)
def test_epochs_advance_or_are_set_in_workers_too(options):
    stream = BucketStream(Source(spread_lengths(80)), 4)
    loader = DataLoader(stream, batch_size=None, collate_fn=PadCollator(), **options)

    def one_pass():
        torch.manual_seed(0)  # which gives every pass's workers the same seeds
        batches = list(loader)
        return set(flat(b["epoch"].tolist() for b in batches)), [
            b["index"].tolist() for b in batches
        ]

    passes = [one_pass() for _ in range(3)]
    assert [epochs for epochs, _ in passes] == [{0}, {1}, {2}]
    assert all(sorted(flat(order)) == list(range(80)) for _, order in passes)
    assert len({str(order) for _, order in passes}) == 3
    stream.set_epoch(1)
    assert one_pass() == passes[1]


@pytest.mark.parametrize(
    ("oversize", "batches"), [("alone", [[2, 3], [11], [12]]), ("skip", [[2, 3]])]
)
@pytest.mark.filterwarnings("error")
def test_samples_over_the_cap_go_alone_or_are_skipped(oversize, batches, caplog):
    stream = BucketStream([3, 11, 12, 2], max_tokens=10, key=int, oversize=oversize)
    with caplog.at_level(logging.INFO, "seqbatch"):
        assert sorted(map(sorted, stream)) == batches
    [message] = caplog.messages
    assert "sample 1 of the stream has length 11" in message


@pytest.mark.slow
def test_a_streaming_hugging_face_dataset_shards_itself():
    table = datasets.Dataset.from_dict({"ids": [[n] * (1 + n % 7) for n in range(60)]})
    stream = BucketStream(table.to_iterable_dataset(num_shards=4).shuffle(seed=0), max_tokens=30)
    loader = DataLoader(stream, batch_size=None, collate_fn=PadCollator(), num_workers=2)
    for _ in range(2):
        assert sorted(flat(batch["ids"].data[:, 0].tolist() for batch in loader)) == list(range(60))


def test_bad_streams_are_explained():
    with pytest.raises(
        ValueError, match="sample 1 of the stream has length 11, over max_tokens=10"
    ):
        list(BucketStream(Source([3, 11]), max_tokens=10))
    with pytest.raises(ValueError, match="no process group"):
        iter(BucketStream([], 8, rank=1))
    with pytest.raises(ValueError, match="cannot hold one batch"):
        BucketStream([], 8, buffer_size=4)
    spent = BucketStream(iter([[1], [2]]), 2)
    assert len(list(spent)) == 1
    with pytest.raises(ValueError, match="nothing left for epoch 1"):
        list(spent)


@pytest.mark.parametrize("source", ["data.parquet", b"data.parquet", Path("data.parquet")])
def test_a_path_is_no_source(source):
    with pytest.raises(TypeError, match="Open the file first"):
        BucketStream(source, 20, key=len)


@pytest.mark.parametrize("ring", [1, 3])
def test_a_source_that_overwrites_its_samples_is_refused(ring):
    def in_one_dict():
        sample = {}
        for number in range(6):
            sample["ids"] = [number] * (1 + number)
            yield sample

    def in_few_arrays():
        arrays = [torch.zeros(3) for _ in range(ring)]
        return ({"steps": arrays[number % ring].fill_(number)} for number in range(6))

    for source in (in_one_dict(), in_few_arrays()):
        with pytest.raises(ValueError, match="Yield a new dict and new arrays"):
            list(BucketStream(source, 2))
    assert len(flat(BucketStream(repeat({"ids": [1]}, 6), 2))) == 6


def test_a_loop_that_catches_errors_gets_one_for_each_bad_sample_and_all_the_others():
    batches = iter(BucketStream([[1], None, [1] * 9, [2], [1] * 8, [3]], max_tokens=4))
    for _ in range(3):
        with pytest.raises(ValueError, match="of the stream"):
            next(batches)
    assert sorted(flat(batches)) == [[1], [2], [3]]


class SharedEpoch:
    """It adds the difference to shared memory, as `datasets` does, but slowly enough to collide."""

    def __init__(self):
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()

    def set_epoch(self, epoch):
        difference = epoch - int(self.epoch)
        time.sleep(0.2)
        self.epoch += difference

    def __iter__(self):
        return ([number, int(self.epoch)] for number in range(8))


@pytest.mark.slow
def test_workers_do_not_set_the_epoch_of_a_shared_source_at_once():
    stream = BucketStream(SharedEpoch(), 2)
    loader = DataLoader(stream, batch_size=None, num_workers=2, collate_fn=list)
    for epoch in range(2):
        samples = sorted(sample for batch in loader for sample in batch)
        assert samples == [[number, epoch] for number in range(8)]
