import json
import shutil
from pathlib import Path

import pytest
from hf.job_resume import SAMPLES, prepared, samples_of
from hf.test_trial import preference_trainer
from support import FROZEN, torchrun

from seqbatch import hf
from seqbatch._loading.samplers.run import place_by_old_plan

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::seqbatch.SeqbatchWarning")]

SAVING = {"save_strategy": "steps", "save_steps": 1}
EACH_ONCE = list(range(len(SAMPLES)))


@pytest.fixture(autouse=True)
def without_collecting(monkeypatch):
    """Trainer collects garbage as it begins a run, which takes longer than these runs do."""
    monkeypatch.setattr("gc.collect", int)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    trainer = prepared(tmp_path_factory.mktemp("whole"), 96, **SAVING)
    trainer.train()
    return trainer


def checkpoint(trainer, step):
    return f"{trainer.args.output_dir}/checkpoint-{step}"


def resumed(folder, path, cap, **options):
    trainer = prepared(folder, cap, **options)
    trainer.train(str(path))
    return trainer


def assert_two_epochs(samples):
    assert len(samples) == 2 * len(SAMPLES)
    assert sorted(samples[: len(SAMPLES)]) == sorted(samples[len(SAMPLES) :]) == EACH_ONCE


def with_state(folder, whole, step, change):
    path = Path(shutil.copytree(checkpoint(whole, step), folder / "copy")) / "trainer_state.json"
    state = json.loads(path.read_text())
    change(state)
    path.write_text(json.dumps(state))
    return path.parent


@pytest.mark.parametrize(("cap", "accumulate"), [(96, 2), (48, 2), (192, 2), (96, 3), (1500, 1)])
def test_every_checkpoint_resumes_with_the_samples_that_are_left(tmp_path, whole, cap, accumulate):
    for step in range(1, whole.state.global_step):
        rest = resumed(tmp_path, checkpoint(whole, step), cap, accumulate=accumulate)
        assert_two_epochs(samples_of(whole, step) + samples_of(rest))
        assert rest.state.epoch == 2
        assert rest.state.global_step == rest.state.max_steps
        assert rest.lr_scheduler.get_last_lr()[0] == 0
        if (cap, accumulate) == (96, 2):
            assert rest.model.bias == whole.model.bias


def test_a_resumed_run_resumes_again_also_with_workers(tmp_path, whole):
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    second = resumed(tmp_path, checkpoint(whole, 2), 48, **SAVING, **options)
    for step, cap in (4, 48), (4, 150), (second.state.global_step - 2, 30):
        third = resumed(tmp_path, checkpoint(second, step), cap)
        assert_two_epochs(samples_of(whole, 2) + samples_of(second, step) + samples_of(third))


def test_max_steps_is_kept_under_another_cap(tmp_path, whole):
    rest = resumed(tmp_path, checkpoint(whole, 2), 400, max_steps=30)
    assert list(rest.seen) == list(range(2, 30))
    assert_two_epochs((samples_of(whole, 2) + samples_of(rest))[:400])


def test_a_later_run_of_that_trainer_has_whole_epochs(tmp_path, whole):
    trainer = resumed(tmp_path, checkpoint(whole, 2), 96, max_steps=3)
    trainer.args.max_steps = -1
    trainer.seen.clear()
    trainer.train()
    assert samples_of(trainer) == samples_of(whole)


def test_other_data_in_mid_epoch_is_refused_with_the_way_on(tmp_path, whole):
    with pytest.raises(ValueError, match=r"does not fit this dataset.*ignore_data_skip"):
        resumed(tmp_path, checkpoint(whole, 2), 96, samples=SAMPLES[::-1])
    rest = resumed(tmp_path, checkpoint(whole, 2), 96, samples=SAMPLES[::-1], ignore_data_skip=True)
    assert sorted(samples_of(rest)[:200]) == EACH_ONCE


def test_ignore_data_skip_begins_the_checkpoints_own_epoch_under_any_cap(tmp_path, whole):
    assert_two_epochs(
        samples_of(resumed(tmp_path, checkpoint(whole, 4), 1500, ignore_data_skip=True))
    )


def test_two_ranks_resume_one_and_back_and_are_exact_by_rows_and_in_metrics(tmp_path, whole):
    shutil.copytree(checkpoint(whole, 3), tmp_path / "checkpoint-3")
    torchrun(2, Path(__file__).with_name("job_resume.py"), tmp_path)
    found = json.loads((tmp_path / "found.json").read_text())
    assert_two_epochs(samples_of(whole, 3) + found["all"])
    rest = resumed(tmp_path, tmp_path / "two" / "checkpoint-5", 96)
    assert_two_epochs(samples_of(whole, 3) + found["before 5"] + samples_of(rest))
    assert found["error by rows"] < 1e-4
    assert found["error in predicting"] < 1e-5
    preferring = preference_trainer(tmp_path)
    preferring.model.lm_head.weight.data *= 3
    hf.batch_by_length(preferring, 1000).train()
    margins = preferring.state.log_history[-1]["rewards/margins"]
    assert found["margins"] == pytest.approx(margins, rel=1e-4)


def test_the_first_format_resumes(tmp_path, whole):
    frozen = json.loads((FROZEN / "trainer-sampler-state-1.json").read_text())
    path = with_state(tmp_path, whole, 3, lambda s: s["stateful_callbacks"].update(frozen["saved"]))
    assert_two_epochs(frozen["seen"] + samples_of(resumed(tmp_path, path, 48)))


def test_a_newer_format_is_refused(tmp_path, whole):
    def change(state):
        state["stateful_callbacks"]["seqbatch_sampler"]["format_version"] = 2

    with pytest.raises(ValueError, match="upgrade seqbatch"):
        resumed(tmp_path, with_state(tmp_path, whole, 3, change), 96)


def without_our_state(state):
    del state["stateful_callbacks"]["seqbatch_sampler"]


def test_a_checkpoint_with_only_a_count_resumes_under_the_same_plan(tmp_path, whole):
    path = with_state(tmp_path, whole, 3, without_our_state)
    with pytest.warns(UserWarning, match="taken to be those of seqbatch 0.3.0"):
        rest = samples_of(resumed(tmp_path, path, 96))
    sampler = whole.get_train_dataloader().batch_sampler
    seen = place_by_old_plan(sampler._place()[1], 0, 6).done.nonzero()[0].tolist()
    assert_two_epochs(seen + rest)
    with pytest.raises(ValueError, match=r"another number of batches.*ignore_data_skip"):
        resumed(tmp_path, path, 48)


def test_at_the_end_of_an_epoch_it_resumes_under_any_plan(tmp_path, whole):
    path = with_state(tmp_path, whole, whole.state.global_step // 2, without_our_state)
    assert sorted(samples_of(resumed(tmp_path, path, 48))) == EACH_ONCE
