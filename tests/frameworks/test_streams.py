import json
import random
from itertools import islice
from pathlib import Path

import pytest
import torch
import with_parquet
import with_webdataset
from support import ROOT, flat, python, torchrun

HERE = Path(__file__).parent
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::torchdata")]


def outcome(folder):
    steps = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return steps, torch.load(folder / "checkpoint.pt", weights_only=True)["model"]


def test_a_job_that_is_killed_again_and_again_ends_as_an_unbroken_one(tmp_path):
    for name in ("unbroken", "killed"):
        with_parquet.write_shards(tmp_path / name)
    torchrun(2, HERE / "job_parquet.py", tmp_path / "unbroken")
    steps, weights = outcome(tmp_path / "unbroken")
    for epoch in range(3):
        new = [batch for number, batch, weight in flat(steps) if number == epoch and weight]
        assert sorted(flat(new)) == list(range(320))

    repeat = next(at for at, (_, _, weight) in enumerate(steps[1], 1) if not weight)
    last_of_epoch = sum(number == 0 for number, _, _ in steps[0])
    later = random.Random(0).sample(range(last_of_epoch + 1, len(steps[0])), 2)
    for stop in [repeat, repeat + 2, last_of_epoch, *sorted(later)]:
        done = torchrun(2, HERE / "job_parquet.py", tmp_path / "killed", stop, check=False)
        assert "SIGKILL" in done.stderr
        assert "read again" not in done.stderr
    torchrun(2, HERE / "job_parquet.py", tmp_path / "killed")
    found_steps, found_weights = outcome(tmp_path / "killed")
    assert found_steps == steps
    torch.testing.assert_close(found_weights, weights, rtol=0, atol=0)


def test_the_parquet_example_runs(tmp_path):
    assert "of them repeats" in torchrun(2, ROOT / "examples" / "with_parquet.py", tmp_path).stdout


def test_lightning_resumes_a_stream_on_two_ranks(tmp_path):
    torchrun(2, HERE / "job_stream_lightning.py", tmp_path)


def test_webdataset_resumes_in_a_later_epoch(tmp_path):
    def indices(batches):
        return [batch[1].tolist() for batch in batches]

    shown = python(ROOT / "examples" / "with_webdataset.py", tmp_path).stdout
    assert "96 different ones" in shown
    steps = with_webdataset.make_steps(tmp_path)
    first_epoch = indices(steps)
    batches = iter(steps)
    seen = indices(islice(batches, 7))
    restarted = with_webdataset.make_steps(tmp_path)
    restarted.load_state_dict(steps.state_dict())
    rest = indices(restarted)
    assert rest == indices(batches)
    assert seen + rest != first_epoch
    assert indices(restarted) == indices(steps)
