"""`evaluate` and `predict` run on batches of like length, and each sample has its own result."""

import os
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pytest
import torch
import transformers
from hf import job_evaluation as job
from hf.job_evaluation import SAMPLES, as_stream, assert_rows, each_alone, trainer_for
from hf.one_step import TASKS, arguments, gpt2
from hypothesis import given
from hypothesis import strategies as st
from support import torchrun
from tiny import causal_model, wav2vec2

from seqbatch import hf
from seqbatch._hf.evaluation.batches import Share
from seqbatch._hf.evaluation.results import Result, join

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("task", ["padded", "packed", "classification", "tagging", "translation"])
def test_each_sample_has_its_own_result_in_order(tmp_path, task):
    job.check_task(tmp_path, task)


@pytest.mark.parametrize("form", [as_stream, datasets.Dataset.from_list])
def test_any_kind_of_set_serves(tmp_path, form, monkeypatch):
    monkeypatch.setattr("seqbatch._hf.evaluation.batches._WINDOW", 1)
    job.check_task(tmp_path, "tagging", form)


def test_two_ranks_give_what_one_does(tmp_path):
    torchrun(2, Path(job.__file__), tmp_path)


@pytest.mark.parametrize("form", [list, as_stream])
def test_metrics_by_batch_get_the_trainers_own_batches(tmp_path, form):
    job.check_metrics_by_batch(tmp_path, form)


def test_generation_also_keeps_to_the_trainers_batch_size(tmp_path):
    job.check_generation(tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [("SFT", {}), ("SFT", {"padding_free": True, "max_length": None}), ("DPO", {})],
)
def test_trls_loss_and_metrics_are_those_of_one_batch(tmp_path, kind, options):
    job.check_trl(tmp_path, kind, **options)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_pairs_of_answers_come_where_the_trainers_own_batches_put_them(tmp_path):
    own, ours = (job.trl_trainer(tmp_path, "DPO", 8, per_device_eval_batch_size=4) for _ in "ab")
    job.watched(hf.batch_by_length(ours, 30))
    wanted, found = (trainer.predict(trainer.eval_dataset).label_ids for trainer in (own, ours))
    np.testing.assert_array_equal(found.clip(0), wanted.clip(0))
    assert max(map(np.prod, ours.shapes)) <= 30


def test_rows_that_cannot_be_traced_keep_the_trainers_batches(tmp_path):
    def each_twice(samples):
        return hf.TokenCollator(0)([sample for sample in samples for _ in range(2)])

    trainer = trainer_for(tmp_path, gpt2(), SAMPLES, {"data_collator": each_twice})
    assert trainer.predict(SAMPLES).label_ids[:, 0].tolist() == np.arange(1, 24).repeat(2).tolist()


def test_the_users_functions_get_every_sample_in_order(tmp_path):
    def measure(found):
        assert_rows(found.predictions, [one.argmax(axis=1) for one in logits])
        assert_rows(found.inputs, [sample["input_ids"] for sample in SAMPLES])
        return {"count": np.int64(len(found.label_ids)), "eval_named": 1}

    logits, _ = each_alone(gpt2(), SAMPLES)
    given = {"compute_metrics": measure, "preprocess_logits_for_metrics": lambda x, _: x.argmax(2)}
    options = {"include_for_metrics": ["inputs"], "eval_accumulation_steps": 2}
    trainer = trainer_for(tmp_path, gpt2(), SAMPLES, given, **options)
    metrics = trainer.evaluate(SAMPLES)
    assert (metrics["eval_count"], metrics["eval_named"]) == (23, 1)
    assert max(map(np.prod, trainer.shapes)) <= job.CAP
    for loader in trainer.get_eval_dataloader(SAMPLES), trainer.callback_handler.eval_dataloader:
        assert torch.cat([one["labels"][:, 0] for one in loader]).tolist() == list(range(1, 24))


def test_losses_for_metrics_are_each_samples_own_at_a_batch_size_of_one(tmp_path):
    found = []
    given = {"compute_metrics": lambda given: found.extend(given.losses) or {}}
    options = {"include_for_metrics": ["loss"], "per_device_eval_batch_size": 1}
    trainer = trainer_for(tmp_path, gpt2(), SAMPLES, given, **options)
    trainer.evaluate(SAMPLES)
    assert found == pytest.approx([each_alone(trainer.model, [one])[1] for one in SAMPLES])


def test_batches_that_are_not_joined_are_the_trainers_own(tmp_path):
    output = trainer_for(tmp_path, gpt2(), SAMPLES, eval_do_concat_batches=False).predict(SAMPLES)
    assert [one[:, 0].tolist() for one in output.label_ids][1] == list(range(9, 17))


@pytest.mark.filterwarnings("ignore:Left padding")
def test_left_padded_prompts_end_in_one_column(tmp_path):
    model = causal_model("llama", initializer_range=1.0, eos_token_id=None)
    given = arguments(
        tmp_path, 1, transformers.Seq2SeqTrainingArguments, predict_with_generate=True
    )
    trainer = transformers.Seq2SeqTrainer(model, given, hf.TokenCollator(0, side="left"), SAMPLES)
    prompts = [{"input_ids": sample["input_ids"][:-1]} for sample in SAMPLES]
    found = hf.batch_by_length(trainer, 16).predict(prompts, max_new_tokens=3).predictions
    alone = [model.generate(torch.tensor([one["input_ids"]]), max_new_tokens=3) for one in prompts]
    assert found[:, 8:11].tolist() == [one[0, -3:].tolist() for one in alone]


def test_a_loss_that_is_a_sum_is_given_for_each_sample(tmp_path):
    rng = np.random.default_rng(0)
    clips = [
        {"input_values": rng.normal(size=80 + 24 * (n % 4)).astype("f4"), "labels": [1 + n, 2]}
        for n in range(7)
    ]
    trainer = trainer_for(tmp_path, wav2vec2(), clips, cap=400)
    alone = [trainer.model.eval()(**hf.TokenCollator()([clip])).loss.item() for clip in clips]
    assert trainer.evaluate(clips)["eval_loss"] == pytest.approx(np.mean(alone), rel=1e-5)


def test_a_users_loss_is_divided_by_its_own_batchs_terms(tmp_path):
    def summed(outputs, labels, num_items_in_batch):
        pairs = outputs.logits[:, :-1].transpose(1, 2), labels[:, 1:]
        return torch.nn.functional.cross_entropy(*pairs, reduction="sum") / num_items_in_batch

    trainer = trainer_for(tmp_path, gpt2(), SAMPLES, {"compute_loss_func": summed})
    assert trainer.evaluate(SAMPLES)["eval_loss"] == pytest.approx(each_alone(gpt2(), SAMPLES)[1])


class Counted(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


def test_each_set_of_a_run_is_measured_once(tmp_path):
    sets = {"few": Counted(SAMPLES[:5]), "all": Counted(SAMPLES), "stream": as_stream(SAMPLES)}
    options = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 2, "learning_rate": 0}
    trainer = trainer_for(tmp_path, gpt2(), SAMPLES, {"eval_dataset": sets}, **options)
    trainer.train()
    sets["all"].reads = 0
    metrics = trainer.evaluate()
    assert sets["all"].reads == 23
    for name, samples in sets.items():
        wanted = each_alone(gpt2(), list(samples))[1]
        assert metrics[f"eval_{name}_loss"] == pytest.approx(wanted, rel=1e-5)


def with_process_id(samples):
    batch = hf.TokenCollator(0)(samples)
    return {**batch, "token_type_ids": torch.full_like(batch["input_ids"], os.getpid())}


def test_persistent_workers_stay_with_their_own_set(tmp_path):
    def see(_, __, inputs):
        workers.add(inputs.pop("token_type_ids")[0, 0].item())

    workers = set()
    model = gpt2()
    model.register_forward_pre_hook(see, with_kwargs=True)
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    given = {"data_collator": with_process_id, "eval_dataset": SAMPLES}
    trainer = trainer_for(tmp_path, model, SAMPLES, given, **options)
    losses = [trainer.evaluate(one)["eval_loss"] for one in (None, SAMPLES[:3], None)]
    wanted = [each_alone(gpt2(), one)[1] for one in (SAMPLES, SAMPLES[:3], SAMPLES)]
    assert (losses, len(workers - {os.getpid()})) == (pytest.approx(wanted, rel=1e-5), 2)


def test_a_sample_over_the_cap_goes_alone_and_labels_may_be_missing(tmp_path):
    model, samples, *_ = TASKS["translation"]()
    trainer = trainer_for(tmp_path, model, samples, cap=(24, 24))
    output = trainer.predict([{"input_ids": [5] * length} for length in (3, 40, 4)])
    assert (len(output.predictions[0]), output.label_ids) == (3, None)
    assert sorted(trainer.shapes) == [(1, 40), (2, 4)]
    assert "test_loss" not in output.metrics


@pytest.mark.parametrize("form", [list, lambda _: as_stream(SAMPLES).take(0)])
def test_an_empty_set_has_no_loss(tmp_path, form):
    assert "eval_loss" not in trainer_for(tmp_path, gpt2(), SAMPLES).evaluate(form([]))


def test_a_trainer_with_its_own_sampler_for_evaluation_keeps_it(tmp_path):
    class Backwards(transformers.Trainer):
        def _get_eval_sampler(self, dataset):
            return range(4, 0, -1)

    trainer = hf.batch_by_length(Backwards(gpt2(), arguments(tmp_path), None, SAMPLES), 24)
    assert trainer.predict(SAMPLES).label_ids[:, 0].tolist() == [5, 4, 3, 2]


def test_predictions_that_are_no_tensors_are_refused(tmp_path):
    given = {"preprocess_logits_for_metrics": lambda logits, _: "words"}
    with pytest.raises(TypeError, match="must be tensors, but one is a str"):
        trainer_for(tmp_path, gpt2(), SAMPLES, given).predict(SAMPLES)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=9), st.booleans(), st.data())
def test_joined_results_are_those_of_one_batch(lengths, is_left, data):
    def padded(indices):
        rows = [torch.full((lengths[index], 2), index) for index in indices]
        return torch.nn.utils.rnn.pad_sequence(rows, True, -100, "left" if is_left else "right")

    order = data.draw(st.permutations(range(len(lengths))))
    cuts = data.draw(st.sets(st.integers(1, 8)))
    results = []
    for indices in filter(len, np.split(order, sorted(cuts))):
        outputs = {
            "steps": padded(indices),
            "others": (torch.tensor(indices).repeat_interleave(3),),
        }
        width = outputs["steps"].shape[1] * is_left
        results.append(Result(Share(indices, 1, is_left), width, 0, 0, outputs))
    wanted = {"steps": padded(sorted(order)), "others": (torch.arange(3 * len(order)) // 3,)}
    torch.testing.assert_close(join(results, SimpleNamespace(eval_batch_size=4)), wanted)
