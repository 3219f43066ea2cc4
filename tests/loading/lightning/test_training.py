import shutil
import warnings
from functools import partial

import pytest
import torch
from lightning.pytorch.tuner import Tuner
from loading.lightning.modules import LENGTHS, fit, recorder, sampled, stateful, streamed, trainer
from support import FROZEN, flat
from torchdata.stateful_dataloader import StatefulDataLoader

from seqbatch import BucketSampler, even_steps

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:::lightning", "ignore:::pytorch_lightning"),
    pytest.mark.filterwarnings("ignore:::torchdata", "error::seqbatch.SeqbatchWarning"),
]

EACH_STEP = {"every_n_train_steps": 1}
LOADERS = {
    "sampler": sampled,
    "workers": partial(sampled, workers=1),
    "stateful": stateful,
    "stateful workers": partial(stateful, workers=1),
    "stream": streamed,
    "stream in workers": partial(streamed, workers=2),
    "stateful stream": partial(streamed, workers=2, kind=StatefulDataLoader),
    "even": lambda: even_steps(streamed()),
    "even and stateful": lambda: even_steps(streamed(kind=StatefulDataLoader)),
    "prefetched": lambda: even_steps(streamed(kind=StatefulDataLoader), prefetched=1),
}


def assert_three_whole_epochs(batches):
    samples = flat(batches)
    epochs = [tuple(samples[start : start + 24]) for start in range(0, len(samples), 24)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(24))] * 3
    assert len(set(epochs)) == 3


@pytest.mark.parametrize("name", LOADERS)
def test_a_restart_in_mid_epoch_or_at_its_last_step_is_exact(tmp_path, name):
    make = LOADERS[name]
    whole = fit(make(), tmp_path, saving=EACH_STEP)
    assert_three_whole_epochs(whole)
    for stop in (1, 6, 8, 11):
        assert fit(make(), tmp_path, resume=stop) == whole[stop:]


@pytest.mark.parametrize("name", ["workers", "stateful", "stream", "even and stateful"])
@pytest.mark.parametrize(
    ("saving", "stops", "options"),
    [
        ({}, [6], {}),
        ({}, [12], {"max_steps": 18}),
        ({"save_on_train_epoch_end": False}, [6], {"validates": True}),
        ({}, [9, 12], {"validates": True, "val_check_interval": 3}),
        (EACH_STEP, [6, 8], {"reload_dataloaders_every_n_epochs": 1}),
    ],
)
def test_a_restart_is_exact_whenever_it_was_saved(tmp_path, name, saving, stops, options):
    make = LOADERS[name]
    whole = fit(make(), tmp_path, saving=saving, **options)
    assert_three_whole_epochs(whole)
    for stop in stops:
        assert fit(make(), tmp_path, resume=stop, **options) == whole[stop:]


@pytest.mark.parametrize("name", ["sampler", "stateful stream", "even and stateful"])
def test_a_run_that_is_restarted_after_every_step_is_exact(tmp_path, name):
    make = LOADERS[name]
    whole = fit(make(), tmp_path / "whole")
    seen = fit(make(), tmp_path, saving=EACH_STEP, max_steps=5)
    for stop in range(5, 9):
        seen += fit(make(), tmp_path, resume=stop, saving=EACH_STEP, max_steps=stop + 1)
    assert seen + fit(make(), tmp_path, resume=9) == whole


@pytest.mark.parametrize("name", ["sampler", "stream", "even and stateful"])
def test_an_epoch_that_max_steps_has_cut_short_goes_on(tmp_path, name):
    make = LOADERS[name]
    whole = fit(make(), tmp_path / "whole")
    fit(make(), tmp_path, max_steps=2)
    assert fit(make(), tmp_path, resume=2) == whole[2:]
    stopped = trainer(max_steps=8)
    stopped.fit(recorder(), make())
    stopped.save_checkpoint(tmp_path / "8.ckpt")
    assert fit(make(), tmp_path, resume=8) == whole[8:]


@pytest.mark.parametrize("make", [sampled, stateful])
@pytest.mark.parametrize("batch_size", [2, 12])
def test_another_batch_size_goes_on_with_the_samples_not_yet_seen(tmp_path, make, batch_size):
    whole = fit(make(), tmp_path, saving=EACH_STEP, validates=True)
    for stop in (4, 6):
        rest = fit(make(batch_size=batch_size), tmp_path, resume=stop, validates=True)
        assert_three_whole_epochs(whole[:stop] + rest)


@pytest.mark.parametrize("name", ["stateful", "stateful stream"])
def test_a_learning_rate_search_before_a_fit_and_a_validation_after_it_do_no_harm(tmp_path, name):
    made = trainer(default_root_dir=tmp_path)
    module = recorder(lr=0.1)
    loader = LOADERS[name]()
    Tuner(made).lr_find(module, loader, num_training=8, update_attr=False)
    module.seen.clear()
    made.fit(module, loader)
    assert_three_whole_epochs(module.seen)
    made.validate(module, sampled(), verbose=False)
    made.save_checkpoint(tmp_path / "18.ckpt")
    assert len(flat(fit(LOADERS[name](), tmp_path, resume=18, max_epochs=4))) == 24


@pytest.mark.parametrize("name", ["sampler", "stream", "stream in workers", "even and stateful"])
def test_batches_whose_gradients_a_checkpoint_lacks_come_again(tmp_path, name):
    options = {"validates": True, "val_check_interval": 5, "accumulate_grad_batches": 3}
    whole = fit(LOADERS[name](), tmp_path, saving={"save_on_train_epoch_end": False}, **options)
    for step in (1, 3):  # each saved after two batches of the next optimizer step
        assert fit(LOADERS[name](), tmp_path, resume=step, **options) == whole[3 * step :]


def test_other_data_needs_a_checkpoint_from_the_end_of_an_epoch(tmp_path):
    steps = len(sampled())
    fit(sampled(), tmp_path, saving=EACH_STEP, max_steps=steps + 1)
    with pytest.raises(ValueError, match="from a checkpoint at the end of an epoch"):
        fit(sampled(samples=10), tmp_path, resume=2)
    seen = fit(sampled(samples=10), tmp_path, resume=steps, max_epochs=2)
    assert sorted(index for batch in seen for index in batch) == [*range(10)]


def test_a_stream_in_other_workers_is_refused(tmp_path):
    fit(streamed(), tmp_path, saving=EACH_STEP, max_steps=2)
    with pytest.raises(ValueError, match="Resume with the same"):
        fit(streamed(workers=2), tmp_path, resume=2)


def test_several_loaders_and_a_limit_resume_too(tmp_path):
    def make():
        return [sampled(), sampled(samples=8)]

    options = {"limit_train_batches": 5, "accumulate_grad_batches": 1}
    whole = fit(make(), tmp_path, saving=EACH_STEP, **options)
    for stop in (2, 3, 5, 9):
        assert fit(make(), tmp_path, resume=stop, **options) == whole[stop:]


@pytest.mark.parametrize("name", ["workers", "stream"])
def test_a_look_before_the_fit_changes_nothing(tmp_path, name):
    loader = LOADERS[name]()
    next(iter(loader))
    assert fit(loader, tmp_path) == fit(LOADERS[name](), tmp_path)


def test_the_other_package_name_resumes_too_and_is_not_told_that_it_cannot(tmp_path):
    options = {"package": "pytorch_lightning"}
    whole = fit(sampled(), tmp_path, saving=EACH_STEP, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert fit(sampled(), tmp_path, resume=8, **options) == whole[8:]
    assert not [one for one in caught if "resumable" in str(one.message)]


def with_old_hooks(sampler):
    """As the manual of release 0.3.0 had them."""

    def training_step(self, batch):
        self.steps += 1
        return type(self).__mro__[1].training_step(self, batch)

    def on_load_checkpoint(self, checkpoint):
        sampler.resume(state := checkpoint["sampler"])
        if not state["finished"]:
            left = sum(1 for _ in sampler)
            sampler.resume(state)
            counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]
            shift = len(sampler) - left - counts["ready"]
            counts.update({name: count + shift for name, count in counts.items()})

    return recorder(
        steps=0,
        training_step=training_step,
        on_train_epoch_start=lambda self: setattr(self, "steps", 0),
        on_save_checkpoint=lambda self, to: to.update(sampler=sampler.state_after(self.steps)),
        on_load_checkpoint=on_load_checkpoint,
    )


def fit_with_old_hooks(loader, folder, **options):
    return fit(loader, folder, module=with_old_hooks(loader.batch_sampler), **options)


def as_of_the_last_release(folder):
    for path in folder.glob("*.ckpt"):
        checkpoint = torch.load(path, weights_only=True)
        del checkpoint["seqbatch"]
        torch.save(checkpoint, path)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_old", [False, True])
def test_a_module_with_hooks_of_its_own_still_resumes_exactly(tmp_path, workers, is_old):
    whole = fit_with_old_hooks(sampled(workers=workers), tmp_path, saving=EACH_STEP)
    if is_old:
        as_of_the_last_release(tmp_path)
    for stop in (6, 8):
        assert fit_with_old_hooks(sampled(workers=workers), tmp_path, resume=stop) == whole[stop:]
    rest = fit_with_old_hooks(sampled(8, workers), tmp_path, resume=2)
    assert_three_whole_epochs(whole[:2] + rest)


@pytest.mark.parametrize("name", ["workers", "stream", "stream in workers"])
def test_a_checkpoint_with_only_lightnings_counts_resumes(tmp_path, name):
    whole = fit(LOADERS[name](), tmp_path, saving=EACH_STEP)
    as_of_the_last_release(tmp_path)
    for stop in (6, 8):
        assert fit(LOADERS[name](), tmp_path, resume=stop) == whole[stop:]


@pytest.mark.parametrize("name", ["sampler", "stream"])
def test_a_stored_checkpoint_still_resumes(tmp_path, name):
    shutil.copy(FROZEN / f"lightning-{name}-1.ckpt", tmp_path / "8.ckpt")
    seen = torch.load(tmp_path / "8.ckpt", weights_only=True)["seen"]
    assert_three_whole_epochs(seen + fit(LOADERS[name](), tmp_path, resume=8))


def test_only_resuming_a_fit_restores_a_position(tmp_path):
    fit_with_old_hooks(sampled(), tmp_path, saving=EACH_STEP, max_steps=2)
    loader = sampled()
    loaded = type(with_old_hooks(loader.batch_sampler)).load_from_checkpoint(tmp_path / "2.ckpt")
    assert_three_whole_epochs(fit(loader, tmp_path / "new", module=loaded))
    other = with_old_hooks(BucketSampler(LENGTHS[:9], 4))
    found = trainer().validate(other, sampled(), ckpt_path=tmp_path / "2.ckpt", verbose=False)
    assert found == [{"mean": 11.5}]
