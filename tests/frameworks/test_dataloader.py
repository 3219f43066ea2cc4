import pytest
from torch.utils.data import DataLoader, dataloader

from seqbatch import BucketSampler
from seqbatch._frameworks.dataloader import batches_given


def test_the_installed_version_has_each_name():
    batches = iter(DataLoader(range(9)))
    assert isinstance(batches, dataloader._BaseDataLoaderIter)
    next(batches)
    assert batches_given(vars(batches)) == 1


@pytest.mark.slow
def test_without_the_count_of_batches_only_a_resumed_epoch_is_refused(monkeypatch):
    monkeypatch.delattr(dataloader, "_BaseDataLoaderIter")
    sampler = BucketSampler(range(1, 9), 2)
    loader = DataLoader(range(8), batch_sampler=sampler, num_workers=1)
    assert len(list(loader)) == 4
    sampler.set_epoch(1)
    sampler.resume(sampler.state_after(1))
    assert len(list(loader)) == 3
    with pytest.raises(RuntimeError, match="this version of torch"):
        sampler.set_epoch(1)
