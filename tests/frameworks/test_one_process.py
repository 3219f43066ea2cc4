from itertools import islice

import lightning
import pytest
from frameworks.job_lightning import Recording, fit
from support import flat, spread_lengths
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import BucketSampler, PadCollator

LENGTHS = spread_lengths(40)
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::torchdata"),
]


class FixedShapes(Recording):
    def __init__(self):
        super().__init__()
        self.sampler = BucketSampler.from_dataset(self.dataset, 8, shapes=3, heaviest_first=True)
        self.shapes = set()

    def train_dataloader(self):
        collate = PadCollator(shapes=self.sampler.shapes)
        return DataLoader(self.dataset, batch_sampler=self.sampler, collate_fn=collate)

    def training_step(self, batch):
        self.shapes.add(batch["steps"].data.shape[:2])
        return super().training_step(batch)


def test_lightning_keeps_fixed_shapes_and_resumes_with_them(tmp_path):
    module = FixedShapes()
    whole = fit(module, tmp_path, every=5)
    assert module.shapes == set(module.sampler.shapes)
    assert fit(FixedShapes(), tmp_path, resume=15) == whole[15:]


def test_fabric_keeps_a_resumed_position_and_goes_on_from_its_epoch():
    sampler = BucketSampler(LENGTHS, 4)
    sampler.set_epoch(2)
    sampler.resume(sampler.state_after(3))
    loader = DataLoader(range(40), batch_sampler=sampler, collate_fn=list)
    loader = lightning.Fabric(accelerator="cpu").setup_dataloaders(loader)
    assert list(loader) == list(sampler.plan(2))[3:]
    assert [list(loader), list(loader)] == [list(sampler.plan(epoch)) for epoch in (3, 4)]


def stateful_loader(workers=0, batch_size=4, **options):
    sampler = BucketSampler(LENGTHS, batch_size, **options)
    return StatefulDataLoader(
        range(40), batch_sampler=sampler, num_workers=workers, collate_fn=list
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_torchdata_resumes_at_every_step(workers):
    loader = stateful_loader(workers)
    list(loader)
    batches = iter(loader)
    states = [loader.state_dict()] + [loader.state_dict() for _ in batches] + [loader.state_dict()]
    second, third = (list(loader.batch_sampler.plan(epoch)) for epoch in (1, 2))
    for steps, state in enumerate(states):
        resumed = stateful_loader(workers)
        resumed.load_state_dict(state)
        if steps <= 10:  # the last state is from after the loop had ended
            assert list(resumed) == second[steps:]
        assert list(resumed) == third


def test_torchdata_resumes_on_another_world_size_and_with_another_batch_size():
    loaders = [stateful_loader(rank=rank, world_size=2) for rank in range(2)]
    seen = flat(flat(islice(loader, 2) for loader in loaders))
    for loader in (stateful_loader(), stateful_loader(batch_size=5)):
        loader.load_state_dict(loaders[0].state_dict())
        assert sorted(seen + flat(loader)) == list(range(40))


class Wrapper:
    def __init__(self):
        self.inner = BucketSampler(LENGTHS, 4)

    def __iter__(self):
        yield from self.inner


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_behind_a_wrapper_resumes_only_in_a_known_epoch(workers):
    def wrapped():
        options = {"num_workers": workers, "collate_fn": list}
        return StatefulDataLoader(range(40), batch_sampler=Wrapper(), **options)

    loader = wrapped()
    list(loader)
    batches = iter(loader)
    next(batches)
    unknown = wrapped()
    known = wrapped()
    for again in (unknown, known):
        again.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match=r"sampler\.set_epoch\(epoch\)"):
        list(unknown)
    known.batch_sampler.inner.set_epoch(1)
    assert list(known) == list(batches)
