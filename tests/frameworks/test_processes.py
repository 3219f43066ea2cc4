import json
from pathlib import Path

from support import ROOT, flat, torchrun

HERE = Path(__file__).parent


def results(folder, pattern):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(pattern))]


def test_a_killed_job_restarts_on_another_world_size(tmp_path):
    assert torchrun(2, HERE / "job_ddp.py", tmp_path, 4, check=False).returncode
    torchrun(3, HERE / "job_ddp.py", tmp_path)
    before, after = results(tmp_path, "2-*.json"), results(tmp_path, "3-*.json")
    assert [len(rank) for rank in before] == [3, 3]
    assert [len(rank) for rank in after] == [len(after[0])] * 3
    assert sorted(flat(flat(before + after))) == list(range(96))


def test_accelerate_shards_once(tmp_path):
    torchrun(2, HERE / "job_accelerate.py", tmp_path)
    one, other = results(tmp_path, "*.json")
    for epoch in (0, 1):
        assert len(one[epoch]) == len(other[epoch])
        assert sorted(flat(one[epoch] + other[epoch])) == list(range(8))
        assert all(
            len(b) * [2, 2, 2, 2, 4, 4, 8, 8][max(b)] <= 8 for b in one[epoch] + other[epoch]
        )
    assert one[0] != one[1]
    assert (one[2], other[2]) == (one[1][1:], other[1][1:])


def test_lightning_ddp_shards_resumes_and_names_its_flag(tmp_path):
    torchrun(2, HERE / "job_lightning.py", tmp_path)
    (one, rest, error), (other, other_rest, _) = results(tmp_path, "*.json")
    epochs = [flat(one[start : start + 6] + other[start : start + 6]) for start in (0, 6, 12)]
    assert all(sorted(epoch) == list(range(96)) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    assert (rest, other_rest) == (one[8:], other[8:])
    assert "use_distributed_sampler=False" in error


def test_the_distributed_examples_run(tmp_path):
    examples = ROOT / "examples"
    assert "epoch 2" in torchrun(2, examples / "with_torchrun.py", tmp_path / "saved.pt").stdout
    assert "epoch 2" in torchrun(2, examples / "with_accelerate.py").stdout
