import accelerate
import pytest
from accelerate import data_loader
from support import flat, spread_lengths
from torch.utils.data import DataLoader

from seqbatch import BucketSampler
from seqbatch._frameworks.accelerate import has_accelerator

pytestmark = pytest.mark.slow

CLASSES = (
    *("BatchSamplerShard", "SkipBatchSampler"),
    *("DataLoaderShard", "DataLoaderDispatcher", "SkipDataLoader"),
)


def shards(kind):
    """The loaders of two ranks. Planned for one, their 9 batches would be filled up to 10."""
    samplers = (BucketSampler(spread_lengths(90), 10) for _ in range(2))
    halves = (kind(one, 2, rank, even_batches=False) for rank, one in enumerate(samplers))
    return [DataLoader(range(90), batch_sampler=half, collate_fn=list) for half in halves]


def test_the_installed_version_has_each_name():
    assert all(isinstance(getattr(data_loader, name), type) for name in CLASSES)
    shard = shards(data_loader.BatchSamplerShard)[1].batch_sampler
    assert (shard.process_index, shard.num_processes, shard.even_batches) == (1, 2, False)
    prepared = data_loader.DataLoaderShard(range(4))
    assert (prepared.iteration, prepared.remainder) == (0, -1)
    assert data_loader.SkipBatchSampler([], 3).skip_batches == 3
    assert has_accelerator() == accelerate.state.is_initialized()


@pytest.fixture
def renamed():
    kind = data_loader.BatchSamplerShard
    kind.__name__ = "Renamed"
    yield kind
    kind.__name__ = "BatchSamplerShard"


def test_the_shard_class_is_known_whatever_it_calls_itself(renamed):
    one, other = map(list, shards(renamed))
    assert len(one) == len(other)
    assert sorted(flat(one + other)) == list(range(90))


def test_a_shard_class_that_we_do_not_know_is_refused(renamed, monkeypatch):
    monkeypatch.delattr(data_loader, "BatchSamplerShard")
    with pytest.raises(RuntimeError, match=r"accelerate \(its Renamed reads.*Upgrade seqbatch"):
        list(shards(renamed)[0])
