"""The trainer's own features stay true: its log and auto_find_batch_size."""

import datasets
import pytest
from hf.one_step import arguments, gpt2
from hf.test_trial import preference_trainer
from tiny import causal_model, token_samples
from transformers import Trainer, TrainingArguments

from seqbatch import hf
from seqbatch._hf.counts import Repeat

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:.*test_features")]

SAMPLES = token_samples(45)
FORMS = [list, lambda samples: datasets.Dataset.from_list(samples).to_iterable_dataset()]


class Recording(Trainer):
    most_tokens = 10_000

    def training_step(self, model, inputs, *others):
        if inputs["input_ids"].numel() > self.most_tokens:
            raise RuntimeError("CUDA out of memory.")
        self.seen.append(inputs)
        return super().training_step(model, inputs, *others)


def recording(folder, dataset=SAMPLES, **options):
    options = {"max_steps": 4, "save_strategy": "no", "disable_tqdm": True} | options
    trainer = Recording(gpt2(), TrainingArguments(folder, use_cpu=True, **options))
    trainer.train_dataset = dataset
    trainer.seen = []
    return trainer


def samples_counted(metrics):
    return metrics["train_samples_per_second"] * metrics["train_runtime"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("packed", [False, True])
def test_samples_per_second_count_real_samples(tmp_path, form, packed):
    trainer = hf.batch_by_length(recording(tmp_path, form(SAMPLES)), 25, packed=packed)
    for _ in range(2):
        trainer.seen.clear()
        metrics = trainer.train().metrics
        samples = sum((batch["input_ids"] == 50).sum().item() for batch in trainer.seen)
        assert samples_counted(metrics) == pytest.approx(samples, abs=0.01)


def test_a_pair_of_answers_is_one_sample(tmp_path):
    metrics = hf.batch_by_length(preference_trainer(tmp_path), 40).train().metrics
    assert samples_counted(metrics) == pytest.approx(8, abs=0.01)


def test_each_log_has_the_padding_since_the_last(tmp_path):
    trainer = recording(tmp_path, logging_steps=2)
    hf.batch_by_length(trainer, 40, bucket_size=45).train()
    masks = [batch["attention_mask"] for batch in trainer.seen]
    expected = [
        1 - (one.sum() + other.sum()).item() / (one.numel() + other.numel())
        for one, other in (masks[:2], masks[2:])
    ]
    assert 0 < expected[0] != expected[1]
    assert [log["padding"] for log in trainer.state.log_history[:2]] == pytest.approx(expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("packed", [False, True])
def test_auto_find_batch_size_lowers_the_cap_and_a_resume_keeps_it(tmp_path, form, packed):
    def train(most_tokens, resume=None):
        options = {"auto_find_batch_size": True, "save_strategy": "steps", "save_steps": 2}
        trainer = recording(tmp_path, form(SAMPLES), per_device_train_batch_size=1, **options)
        trainer.most_tokens = most_tokens
        hf.batch_by_length(trainer, 45, packed=packed).train(resume)
        return [batch["input_ids"].tolist() for batch in trainer.seen]

    steps = train(most_tokens=30)[-4:]
    assert max(len(rows) * len(rows[0]) for rows in steps) > 22
    assert train(10_000, str(tmp_path / "checkpoint-2")) == steps[2:]


def test_the_trial_shortens_a_row_that_does_not_fit_in_memory(tmp_path):
    def refuse_long_rows(_, __, inputs):
        if inputs["input_ids"].numel() > 40:
            raise RuntimeError("CUDA out of memory.")

    trainer = recording(tmp_path, auto_find_batch_size=True)
    trainer.model.register_forward_pre_hook(refuse_long_rows, with_kwargs=True)
    assert hf.batch_by_length(trainer, 55, packed=True).train().global_step == 4


def test_a_repeated_batch_counts_for_nothing_in_the_log(tmp_path):
    trainer = Trainer(causal_model(), arguments(tmp_path), train_dataset=SAMPLES)
    hf.batch_by_length(trainer, 20)
    padded, full = (
        hf.TokenCollator(0)([{"input_ids": [5] * n, "labels": [5] * n} for n in lengths])
        for lengths in ([4, 2], [4, 4])
    )
    trainer.get_batch_samples(iter([padded, Repeat(full)]), 2, "cpu")
    trainer.log({"learning_rate": 0.1})
    assert trainer.state.log_history[-1]["padding"] == 0.25


def test_a_failure_in_our_logging_ends_no_run(tmp_path, monkeypatch):
    trainer = hf.batch_by_length(recording(tmp_path, logging_steps=1), 40)
    for name in ("count_slots", "data_parallel_size"):
        monkeypatch.setattr(f"seqbatch._hf.log.{name}", lambda _: 1 / 0)
    assert trainer.train().global_step == 4


def test_trls_metrics_are_those_of_one_large_batch(tmp_path):
    def logged(cap):
        trainer = preference_trainer(tmp_path)
        trainer.model.lm_head.weight.data *= 3
        hf.batch_by_length(trainer, cap).train()
        return trainer.state.log_history[-1]

    small = logged(20)
    large = logged(1000)
    for name in ("rewards/margins", "logps/chosen", "num_tokens"):
        assert small[name] == pytest.approx(large[name], rel=1e-4)
