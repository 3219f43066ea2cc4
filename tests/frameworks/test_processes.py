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
    return pytest.approx(exact_lightning.main(1)["exact"], abs=2e-6)


def test_accelerate_gives_each_sample_once_or_says_why_not(tmp_path, loss_on_one_process):
    torchrun(2, HERE / "job_accelerate.py", tmp_path)
    one, other = results(tmp_path, "*.json")

    def epochs(name):
        return list(zip(one[name]["epochs"], other[name]["epochs"], strict=True))

    plain = epochs("plain")
    assert len({str(epoch) for epoch in plain}) == 4
    for mine, theirs in plain:
        assert len(mine) == len(theirs)
        assert sorted(flat(mine + theirs)) == list(range(101))
        assert all(len(batch) * LENGTHS[batch].max() <= MAX_TOKENS for batch in mine + theirs)
    assert len(epochs("fixed_shapes")) == 3
    for mine, theirs in epochs("fixed_shapes"):
        assert len(mine) == len(theirs)
        assert sorted(flat(mine + theirs)) == list(range(101))
    exact = {
        **dict.fromkeys(("without_accelerator", "arguments_after_prepare"), plain[:1]),
        **dict.fromkeys(("resume", "resume_with_stateful_workers"), plain[2:]),
        "resume_of_a_subclass": plain[2:],
        "loaders_state_and_epoch": plain[2:],
        "skip_first_batches": plain[2:3],
    }
    for name, expected in exact.items():
        assert (epochs(name), one[name]["said"]) == (expected, ""), name
    for mine, theirs in epochs("tensor_parallel"):
        assert (sorted(flat(mine)), mine) == (list(range(101)), theirs)
    assert epochs("exact_recipe") == [([loss_on_one_process],) * 2]
    for name, way_out in [
        ("exact_recipe", "Collect results with sampler.gather"),
        ("loaders_state", "loader.set_epoch(epoch)"),
        ("dispatch", "dispatch_batches=False"),
        ("wrong_argument", "batch_sampler="),
    ]:
        assert all(way_out in rank[name]["said"] for rank in (one, other)), name


def test_lightning_ddp_shards_resumes_and_names_its_flag(tmp_path, loss_on_one_process):
    alone = fit(Recording(), tmp_path / "alone", every=4)
    torchrun(2, HERE / "job_lightning.py", tmp_path)
    first, (other, other_rest, other_grown, *_) = results(tmp_path, "*.json")
    one, rest, grown, losses, error = first
    assert losses == dict.fromkeys(("running", "exact"), loss_on_one_process)
    assert sorted(flat(alone[:4] + grown[:4] + other_grown[:4])) == list(range(96))
    assert (grown[4:], other_grown[4:]) == (one[6:], other[6:])
    epochs = [flat(one[start : start + 6] + other[start : start + 6]) for start in (0, 6, 12)]
    assert all(sorted(epoch) == list(range(96)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert (rest, other_rest) == (one[8:], other[8:])
    assert "use_distributed_sampler=False" in error


def test_the_distributed_examples_run(tmp_path):
    examples = ROOT / "examples"
    assert "epoch 2" in torchrun(2, examples / "with_torchrun.py", tmp_path / "saved.pt").stdout
    assert "epoch 2" in torchrun(2, examples / "with_accelerate.py").stdout
