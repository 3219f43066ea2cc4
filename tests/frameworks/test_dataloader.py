import pytest
from torch.utils.data import DataLoader, dataloader

from seqbatch import BucketSampler


def test_the_installed_version_has_each_name():
    batches = iter(DataLoader(range(9)))
    assert isinstance(batches, dataloader._BaseDataLoaderIter)
    assert batches._next_data().tolist() == [0]


@pytest.mark.slow
def test_workers_whose_loop_we_cannot_follow_are_refused(monkeypatch):
    monkeypatch.delattr(dataloader, "_BaseDataLoaderIter")
    sampler = BucketSampler(range(1, 9), 2)
    assert len(list(DataLoader(range(8), batch_sampler=sampler))) == 4
    with pytest.raises(RuntimeError, match="this version of torch"):
        list(DataLoader(range(8), batch_sampler=sampler, num_workers=1))
