import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader, stateful_dataloader
from torchdata.stateful_dataloader.sampler import _BatchSamplerIterator

from seqbatch import BucketSampler, BucketStream
from seqbatch._frameworks.torchdata import is_finished_on_resuming

pytestmark = pytest.mark.filterwarnings("ignore:::torchdata")


def test_the_installed_version_has_each_name():
    loader = StatefulDataLoader(range(4))
    assert (loader.next_iter_state, loader._initial_iter_for_state_dict) == (None, False)
    batches = iter(loader)
    assert isinstance(batches, stateful_dataloader._StatefulBaseDataLoaderIter)
    assert isinstance(batches._sampler_iter, _BatchSamplerIterator)
    assert batches._sampler_iter.sampler is loader.sampler
    assert len(list(batches)) == batches._num_yielded
    assert loader.state_dict()["_iterator_finished"] is True


def test_a_sampler_in_the_wrong_argument_is_noticed():
    with pytest.raises(TypeError, match="as sampler="):
        next(iter(StatefulDataLoader(torch.ones(8), sampler=BucketSampler([1] * 8, 2))))


def test_a_loader_whose_iterator_we_do_not_know_is_refused(monkeypatch):
    monkeypatch.delattr(stateful_dataloader, "_StatefulBaseDataLoaderIter")
    of_sampler = StatefulDataLoader(range(8), batch_sampler=BucketSampler([1] * 8, 2))
    of_stream = StatefulDataLoader(BucketStream([[1]] * 8, 2), batch_size=None)
    for loader in (of_sampler, of_stream):
        with pytest.raises(RuntimeError, match=r"torchdata.*_StatefulBaseDataLoaderIter"):
            next(iter(loader))


def test_a_state_that_does_not_say_whether_it_is_finished_is_refused():
    loader = StatefulDataLoader(range(4))
    loader.load_state_dict({"_num_yielded": 1})
    with pytest.raises(RuntimeError, match=r"torchdata.*_iterator_finished"):
        is_finished_on_resuming(loader)
