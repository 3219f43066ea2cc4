import json
from pathlib import Path

import pytest
import torch
from hf.job_weights import STEEPNESS, WAYS, Bias, check, train
from support import FROZEN, torchrun
from torch import nn

from seqbatch import UnbiasedLoss

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", WAYS)
def test_steps_clipping_logs_and_a_resume_are_those_of_a_weighted_loop(tmp_path, way):
    check(tmp_path, way)


def test_the_same_holds_on_two_ranks(tmp_path):
    torchrun(2, Path(__file__).with_name("job_weights.py"), tmp_path)


@pytest.mark.parametrize("way", WAYS)
def test_a_model_with_an_unbiased_loss_is_weighted_once(tmp_path, way):
    check(tmp_path, way, lambda: Bias(UnbiasedLoss(nn.BCEWithLogitsLoss())))


@pytest.mark.parametrize("way", WAYS)
def test_a_classifier_learns_the_true_share_of_its_labels(tmp_path, way):
    options = {"learning_rate": 0.02, "lr_scheduler_type": "linear", "max_steps": 280}
    # A large step's weighted gradient is over this threshold, and its plain gradient is not.
    trainer = train(tmp_path, way, accumulate=1, save_strategy="no", max_grad_norm=3, **options)
    assert (STEEPNESS * trainer.model.bias).sigmoid().item() == pytest.approx(0.5, abs=0.03)


def test_a_second_run_starts_a_new_mean(tmp_path):
    trainer = train(tmp_path, "batch_by_length")
    first = trainer.model.bias.clone()
    trainer.model.load_state_dict(Bias().state_dict())
    trainer.train()
    torch.testing.assert_close(trainer.model.bias, first)


@pytest.mark.parametrize("frozen", [None, "trainer-loss-weights-1.json"])
def test_a_checkpoint_resumes_with_a_frozen_mean_or_with_none(tmp_path, frozen):
    train(tmp_path, "batch_by_length", max_steps=3)
    path = tmp_path / "checkpoint-3" / "trainer_state.json"
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["seqbatch_loss_weights"]
    state["stateful_callbacks"] |= json.loads((FROZEN / frozen).read_text()) if frozen else {}
    path.write_text(json.dumps(state))
    resumed = train(tmp_path, "batch_by_length", resume=3, max_steps=4)
    terms = len(resumed.steps[0])
    expected = [1, (30 + terms) / 4, 4] if frozen else [1, terms, 1]
    assert resumed.state.stateful_callbacks["seqbatch_loss_weights"] == expected
