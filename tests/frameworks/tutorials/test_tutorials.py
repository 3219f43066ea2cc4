"""Each framework's own kind of script, on two ranks with workers, killed at a random step."""

import json
import random
from pathlib import Path

import pytest
import torch
from frameworks.tutorials import common
from support import flat, torchrun

from seqbatch import PadCollator

STEPS = 5 * common.EPOCHS


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torchrun", "lightning", "accelerate"])
def test_no_sample_is_lost_or_repeated_and_the_results_are_those_of_one_process(
    tmp_path, framework
):
    fatal_step = random.Random(framework).randrange(STEPS // common.EPOCHS + 1, STEPS - 1)
    job = [Path(__file__).parent / f"job_{framework}.py", tmp_path, fatal_step]
    assert "SIGKILL" in torchrun(2, *job, check=False).stderr
    assert "SeqbatchWarning" not in torchrun(2, *job).stderr

    lines = flat(path.read_text().splitlines() for path in tmp_path.glob("rank-*.jsonl"))
    steps = [json.loads(line) for line in lines]
    for epoch in range(common.EPOCHS):
        seen = flat(batch for number, batch in steps if number == epoch)
        assert sorted(seen) == list(range(len(common.TRAINING)))

    result = torch.load(tmp_path / "result.pt", weights_only=True)
    model = common.make_model()
    model.load_state_dict(result["weights"])
    alone = [model.each_loss(PadCollator()([sample])).item() for sample in common.HELD_OUT]
    assert result["predictions"] == pytest.approx(alone, abs=1e-5)
    assert result["metric"] == pytest.approx(sum(alone) / len(alone), abs=1e-5)
