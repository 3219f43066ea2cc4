import json
from pathlib import Path

import exact_lightning
import pytest
from frameworks.job_accelerate import LENGTHS, MAX_TOKENS
from frameworks.job_lightning import Recording, fit
from support import ROOT, flat, torchrun

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]


def results(folder, pattern):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(pattern))]


def test_a_killed_job_restarts_on_another_world_size(tmp_path):
    assert torchrun(2, HERE / "job_ddp.py", tmp_path, 4, check=False).returncode
    torchrun(3, HERE / "job_ddp.py", tmp_path)
    before, after = results(tmp_path, "2-*.json"), results(tmp_path, "3-*.json")
    assert [len(rank) for rank in before] == [3, 3]
    assert [len(rank) for rank in after] == [len(after[0])] * 3
    assert sorted(flat(flat(before + after))) == list(range(96))


@pytest.fixture(scope="module")
def loss_on_one_process():
    return pytest.approx(exact_lightning.main(1), abs=2e-6)


@pytest.fixture(scope="module")
def accelerated(tmp_path_factory):
    """Each rank's outcome of each scenario in job_accelerate.py, from one launch."""
    folder = tmp_path_factory.mktemp("accelerate")
    torchrun(2, HERE / "job_accelerate.py", folder)
    return results(folder, "*.json")


def epochs_of(ranks, scenario):
    return list(zip(*(rank[scenario]["epochs"] for rank in ranks), strict=True))


@pytest.mark.parametrize(("scenario", "count"), [("plain", 4), ("fixed_shapes", 3)])
def test_accelerate_gives_each_sample_once_in_equal_steps(accelerated, scenario, count):
    epochs = epochs_of(accelerated, scenario)
    assert len(epochs) == count
    for mine, theirs in epochs:
        assert len(mine) == len(theirs)
        assert sorted(flat(mine + theirs)) == list(range(101))


def test_accelerate_gives_new_batches_in_each_epoch(accelerated):
    assert len({str(epoch) for epoch in epochs_of(accelerated, "plain")}) == 4


def test_accelerate_keeps_the_cap(accelerated):
    batches = flat(flat(epochs_of(accelerated, "plain")))
    assert max(len(batch) * LENGTHS[batch].max() for batch in batches) <= MAX_TOKENS


@pytest.mark.parametrize(
    ("scenario", "epochs"),
    [
        ("without_accelerator", slice(0, 1)),
        ("arguments_after_prepare", slice(0, 1)),
        ("resume", slice(2, 4)),
        ("resume_with_stateful_workers", slice(2, 4)),
        ("resume_of_a_subclass", slice(2, 4)),
        ("loaders_state_and_epoch", slice(2, 4)),
        ("skip_first_batches", slice(2, 3)),
        ("skip_and_then_set_epoch", slice(2, 3)),
        ("save_state_and_skip", slice(1, 3)),
        ("save_state_of_a_stateful_loader", slice(1, 3)),
        ("epoch_set_on_the_sampler", slice(2, 4)),
        ("rank_given_too", slice(0, 1)),
        ("a_look_on_one_rank", slice(0, 2)),
    ],
)
def test_accelerate_gives_the_batches_of_a_plain_run_without_a_word(accelerated, scenario, epochs):
    assert epochs_of(accelerated, scenario) == epochs_of(accelerated, "plain")[epochs]
    assert accelerated[0][scenario]["said"] == ""


def test_tensor_parallel_ranks_get_the_same_whole_epochs(accelerated):
    epochs = epochs_of(accelerated, "tensor_parallel")
    assert len(epochs) == 2
    for mine, theirs in epochs:
        assert mine == theirs
        assert sorted(flat(mine)) == list(range(101))


def test_the_recipe_for_accelerate_has_the_loss_of_one_process(accelerated, loss_on_one_process):
    assert epochs_of(accelerated, "exact_recipe") == [([loss_on_one_process],) * 2]


@pytest.mark.parametrize(
    ("scenario", "fix"),
    [
        ("loaders_state", "sampler.set_epoch(epoch)"),
        ("skip_in_an_unknown_epoch", "sampler.set_epoch(epoch)"),
        ("skip_other_batches", "sampler.state_after(steps)"),
        ("resume_and_skip", "only one way"),
        ("not_prepared", "accelerator.prepare(loader)"),
        ("other_rank_given", "Leave out both"),
        ("other_seeds", "the same seed"),
        ("dispatch", "dispatch_batches=False"),
        ("wrong_argument", "batch_sampler="),
    ],
)
def test_a_use_of_accelerate_that_would_lose_samples_names_its_fix(accelerated, scenario, fix):
    assert [fix in rank[scenario]["said"] for rank in accelerated] == [True, True]


@pytest.mark.parametrize(
    "scenario", ["gathered_by_tokens", "gathered_singly", "gathered_in_bins", "dispatched_evenly"]
)
def test_gather_for_metrics_gives_each_sample_once(accelerated, scenario):
    [(mine, theirs)] = epochs_of(accelerated, scenario)
    assert mine == theirs
    assert sorted(mine) == list(range(100 if scenario == "dispatched_evenly" else 101))
    assert accelerated[0][scenario]["said"] == ""


def test_an_unprepared_loader_on_the_main_process_gives_each_sample_once(accelerated):
    [(mine, theirs)] = epochs_of(accelerated, "evaluated_on_main")
    assert (sorted(flat(mine)), theirs) == (list(range(101)), [])


def test_lightning_ddp_shards_and_resumes(tmp_path, loss_on_one_process):
    alone = fit(Recording(), tmp_path / "alone", every=4)
    torchrun(2, HERE / "job_lightning.py", tmp_path)
    first, (other, other_rest, other_grown, *_) = results(tmp_path, "*.json")
    one, rest, grown, loss = first
    assert loss == loss_on_one_process
    assert sorted(flat(alone[:4] + grown[:4] + other_grown[:4])) == list(range(96))
    assert (grown[4:], other_grown[4:]) == (one[6:], other[6:])
    epochs = [flat(one[start : start + 6] + other[start : start + 6]) for start in (0, 6, 12)]
    assert all(sorted(epoch) == list(range(96)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert (rest, other_rest) == (one[8:], other[8:])


def test_the_distributed_examples_run(tmp_path):
    examples = ROOT / "examples"
    assert "epoch 2" in torchrun(2, examples / "with_torchrun.py", tmp_path / "saved.pt").stdout
    assert "epoch 2" in torchrun(2, examples / "with_accelerate.py").stdout
