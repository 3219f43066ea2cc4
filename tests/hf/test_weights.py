import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from hf.job_weights import STEEPNESS, WAYS, Bias, Recording, check, train
from hf.one_step import SAMPLES, arguments, error_after, gpt2
from support import FROZEN, torchrun
from torch import nn
from transformers import Trainer

from seqbatch import UnbiasedLoss, hf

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


class WithOwnRule(Trainer):
    """Its `rule` makes the loss for the backward pass, out of calls of `compute`."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        def compute():
            return self.compute_loss(model, inputs, num_items_in_batch=num_items_in_batch)

        loss = self.rule(self, compute)
        self.accelerator.backward(loss)
        return loss.detach()


def with_rule(folder, rule, max_tokens=20, kind=WithOwnRule, **options):
    trainer = kind(gpt2(), arguments(folder, **options), train_dataset=SAMPLES)
    trainer.rule = rule
    return hf.batch_by_length(trainer, max_tokens)


RULES = {
    "never divides": lambda own, compute: compute(),
    "by this step's batches": lambda own, compute: (
        compute() / own.current_gradient_accumulation_steps
    ),
    "by a full step's batches": lambda own, compute: (
        compute() / own.args.gradient_accumulation_steps
    ),
    "in place": lambda own, compute: compute().div_(own.args.gradient_accumulation_steps),
    "a mean of two losses": lambda own, compute: (compute() + compute()) / 2,
}


def error_of(trainer):
    return error_after(trainer, gpt2(), hf.TokenCollator(0)(SAMPLES))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("accelerates_divisor", [1, 20])
def test_the_step_and_its_logged_loss_are_exact_however_the_trainer_divides(
    tmp_path, rule, accelerates_divisor
):
    trainer = with_rule(tmp_path, RULES[rule])
    trainer.accelerator.gradient_accumulation_steps = accelerates_divisor
    assert error_of(trainer) < 1e-4
    expected = gpt2()(**hf.TokenCollator(0)(SAMPLES)).loss.item()
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_factor_of_the_users_is_kept(tmp_path):
    assert (
        error_of(with_rule(tmp_path, lambda _, compute: compute() * 4, learning_rate=0.25)) < 1e-4
    )


def test_a_penalty_that_training_step_adds_counts_once_in_a_step(tmp_path):
    def penalised(own, compute):
        loss = compute() + own.model.transformer.ln_f.bias.sum()
        return loss / own.current_gradient_accumulation_steps

    plain = with_rule(tmp_path, RULES["never divides"])
    trainer = with_rule(tmp_path, penalised)
    plain.train()
    trainer.train()
    expected = plain.model.transformer.ln_f.bias - 1
    torch.testing.assert_close(trainer.model.transformer.ln_f.bias, expected)


@pytest.mark.parametrize("rule", [lambda _, loss: loss() / 3, lambda _, loss: loss().div_(3)])
def test_a_hidden_divisor_is_refused_before_the_first_step_of_any_run(tmp_path, rule):
    trainer = with_rule(tmp_path, RULES["never divides"], accumulate=3)
    trainer.train()
    trainer.rule = rule
    with pytest.raises(ValueError, match=r"loss by 0\.333 in a step of 3 batches"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_a_hidden_divisor_is_also_found_in_a_short_step(tmp_path):
    with pytest.raises(ValueError, match=r"loss by 0\.05 in"):
        with_rule(tmp_path, lambda _, compute: compute() / 20).train()


def test_a_release_of_trainer_that_scales_the_loss_in_any_way_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "training_step", WithOwnRule.training_step)
    with pytest.raises(ValueError, match=r"loss by 4 .* upgrade seqbatch"):
        with_rule(tmp_path, lambda _, compute: compute() * 4, kind=Trainer).train()


def test_a_direct_backward_pass_is_weighted_but_refused_with_accumulation(tmp_path, monkeypatch):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs)
        loss.backward()
        return loss.detach()

    expected = train(tmp_path, "batch_by_length", accumulate=1).model.bias
    monkeypatch.setattr(Recording, "training_step", training_step, raising=False)
    found = train(tmp_path, "batch_by_length", accumulate=1).model.bias
    torch.testing.assert_close(found, expected)
    with pytest.raises(ValueError, match=r"self\.accelerator\.backward"):
        train(tmp_path, "batch_by_length", accumulate=2)


def test_the_divisor_is_read_from_the_device_once_in_a_run(tmp_path, monkeypatch):
    trainer = with_rule(tmp_path, RULES["by this step's batches"], accumulate=3, max_steps=8)
    grad = Mock(wraps=torch.autograd.grad)
    monkeypatch.setattr(torch.autograd, "grad", grad)
    trainer.train()
    assert grad.call_count == 1


def from_logits(model, inputs):
    logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:]


def calling_the_model(folder, loss_of, **options):
    class Own(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = loss_of(self, model, inputs, num_items_in_batch)
            self.accelerator.backward(loss)
            return loss.detach()

    return hf.batch_by_length(Own(gpt2(), arguments(folder, **options), train_dataset=SAMPLES), 20)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda own, model, inputs, _: model(**inputs).loss / own.args.gradient_accumulation_steps,
        lambda own, model, inputs, items: model(**inputs, num_items_in_batch=items).loss,
        lambda own, model, inputs, _: nn.CrossEntropyLoss()(*from_logits(model, inputs)),
        lambda own, model, inputs, items: (
            nn.CrossEntropyLoss(reduction="sum")(*from_logits(model, inputs)) / items
        ),
    ],
)
def test_a_training_step_that_calls_the_model_itself_is_exact(tmp_path, loss_of):
    assert error_of(calling_the_model(tmp_path, loss_of)) < 1e-4


def test_such_a_step_is_refused_with_a_hidden_divisor_or_its_own_backward_pass(tmp_path):
    trainer = calling_the_model(tmp_path, lambda _, model, inputs, __: model(**inputs).loss / 20)
    with pytest.raises(ValueError, match=r"loss by 0\.05 in"):
        trainer.train()
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=SAMPLES)
    trainer.training_step = lambda model, inputs, _: model(**inputs).loss.detach()
    with pytest.raises(ValueError, match=r"neither compute_loss nor accelerator\.backward"):
        hf.batch_by_length(trainer, 20).train()
