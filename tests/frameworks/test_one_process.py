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


class WithoutHooks(Recording):
    on_save_checkpoint = lightning.LightningModule.on_save_checkpoint
    on_load_checkpoint = lightning.LightningModule.on_load_checkpoint


class Stateful(WithoutHooks):
    def train_dataloader(self):
        options = {"collate_fn": PadCollator(), "num_workers": self.num_workers}
        return StatefulDataLoader(self.dataset, batch_sampler=self.sampler, **options)


def three_epochs():
    sampler = Recording().sampler
    return flat(sampler.plan(epoch) for epoch in range(3))


@pytest.mark.parametrize("workers", [0, 2])
def test_lightning_gives_three_orders_with_no_callback(tmp_path, workers):
    assert fit(WithoutHooks(workers), tmp_path) == three_epochs()
    if workers:
        with pytest.warns(UserWarning, match="had begun epoch 0 when epoch 2"):
            assert sorted(flat(fit(WithoutHooks(workers), tmp_path, resume=24))) == list(range(96))
    else:
        assert fit(WithoutHooks(), tmp_path, resume=12) == three_epochs()[12:]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "every", "stop"),
    [(Recording, None, 12), (Recording, 5, 15), (Recording, 6, 24), (Stateful, 5, 15)],
)
def test_lightning_resumes_from_its_checkpoint(tmp_path, kind, workers, every, stop):
    fit(kind(workers), tmp_path, every=every)
    assert fit(kind(workers), tmp_path, resume=stop) == three_epochs()[stop:]


def test_a_stateful_loader_saved_at_an_epochs_last_step_gets_a_warning(tmp_path):
    fit(Stateful(), tmp_path, every=6)
    with pytest.warns(UserWarning, match="state_after"):
        fit(Stateful(), tmp_path, resume=24)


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


class Uncorrected(Recording):
    def on_load_checkpoint(self, checkpoint):
        self.sampler.resume(checkpoint["sampler"])


@pytest.mark.parametrize("workers", [0, 2])
def test_lightning_with_fewer_steps_in_an_epoch_loses_nothing_or_warns(tmp_path, workers, recwarn):
    def rest_of_the_job(kind, stop):
        module = kind(workers)
        module.sampler = BucketSampler.from_dataset(module.dataset, 16)
        return flat(whole[:stop] + fit(module, tmp_path, resume=stop))

    whole = fit(Recording(), tmp_path, every=4)
    for kind, stop in [(Recording, 4), (Recording, 8), (Uncorrected, 8)]:
        assert sorted(rest_of_the_job(kind, stop)) == sorted([*range(96)] * 3)
    assert not [warning for warning in recwarn if "will train" in str(warning.message)]
    with pytest.warns(UserWarning, match="only 2 of the 4 batches left in epoch 0"):
        assert len(rest_of_the_job(Uncorrected, 4)) == 3 * 96 - 2 * 16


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


def test_torchdata_resumes_on_another_world_size_and_with_other_options():
    loaders = [stateful_loader(rank=rank, world_size=2) for rank in range(2)]
    seen = flat(flat(islice(loader, 2) for loader in loaders))
    same, changed = stateful_loader(), stateful_loader(batch_size=5)
    for loader in (same, changed):
        loader.load_state_dict(loaders[0].state_dict())
    assert sorted(seen + flat(same)) == list(range(40))
    assert sorted(seen + flat(changed)) == list(range(40))
