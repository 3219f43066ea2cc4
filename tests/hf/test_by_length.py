import copy
from functools import partial

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl
from hf.one_step import SAMPLES, TASKS, arguments, error_after, error_of_one_step, gpt2, relabelled
from tiny import bart, bert, causal_model, token_samples, tokenizer
from transformers import Trainer

from seqbatch import Windows, hf

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("error::seqbatch.SeqbatchWarning"),
]


@pytest.mark.parametrize(("max_tokens", "accumulate"), [(20, 20), (500, 1)])
@pytest.mark.parametrize("task", TASKS)
def test_one_step_equals_that_on_one_padded_batch(tmp_path, task, max_tokens, accumulate):
    assert error_of_one_step(tmp_path, task, max_tokens, accumulate) < 1e-4


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("kind", [list, datasets.Dataset.from_list])
def test_windows_of_long_documents_train_as_samples_do(tmp_path, kind, packed):
    ids = [list(range(1, n)) for n in (40, 6, 23)]
    windows = Windows(kind([{"input_ids": row, "labels": row} for row in ids]), 10, overlap=1)
    model = causal_model("llama")
    twin = copy.deepcopy(model)
    trainer = Trainer(model, arguments(tmp_path), train_dataset=windows)
    hf.batch_by_length(trainer, 20, packed=packed)
    assert error_after(trainer, twin, hf.TokenCollator(0)(list(windows))) < 1e-4


def texts(sample):
    return " ".join(map(str, sample["input_ids"][:-1]))


@pytest.mark.parametrize("packed", [False, True])
def test_sft_trains_on_its_completions_alone(tmp_path, packed):
    rows = [{"prompt": "2 3 ", "completion": texts(sample) + " "} for sample in SAMPLES]
    model = causal_model("llama")
    twin, config = copy.deepcopy(model), arguments(tmp_path, kind=trl.SFTConfig)
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    trainer = hf.batch_by_length(trl.SFTTrainer(model, config, **data), 24, packed=packed)
    assert max(batch["input_ids"].numel() for batch in trainer.get_train_dataloader()) <= 24
    ids = [sample["input_ids"] for sample in SAMPLES]
    expected = [{"input_ids": [2, 3, *row], "labels": [-100, -100, *row]} for row in ids]
    assert error_after(trainer, twin, hf.TokenCollator(0)(expected)) < 1e-4


def test_dpo_keeps_its_cap(tmp_path):
    rows = [{"prompt": "2 ", "chosen": texts(sample) + " ", "rejected": "3 "} for sample in SAMPLES]
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    models = (causal_model("llama") for _ in range(2))
    trainer = trl.DPOTrainer(*models, arguments(tmp_path, kind=trl.DPOConfig), **data)
    batches = list(hf.batch_by_length(trainer, 40).get_train_dataloader())
    assert 30 < max(batch["input_ids"].numel() for batch in batches) <= 40
    assert trainer.train().training_loss == pytest.approx(np.log(2))


def choices():
    rows = [{"input_ids": [sample["input_ids"], [1]], "label": 0} for sample in SAMPLES]
    return bert("BertForMultipleChoice"), rows, None


@pytest.mark.parametrize(
    "make",
    [
        lambda: (causal_model(), SAMPLES, hf.TokenCollator(0, multiple_of=8)),
        lambda: (bart(), relabelled(lambda n, ids: [7] * (20 - n)), None),
        choices,
    ],
)
@pytest.mark.filterwarnings("error:Every sample has size")
def test_the_cap_holds_for_the_tensors_that_reach_the_model(tmp_path, make):
    model, samples, collator = make()
    trainer = Trainer(model, arguments(tmp_path), train_dataset=samples, data_collator=collator)
    batches = list(hf.batch_by_length(trainer, 40).get_train_dataloader())
    assert 30 < max(value.numel() for batch in batches for value in batch.values()) <= 40
    assert sum(len(batch["input_ids"]) for batch in batches) == len(samples)
    assert np.isfinite(trainer.train().training_loss)


def test_the_seed_is_the_trainers_and_options_pass_through(tmp_path):
    def first_tokens(seed, **options):
        trainer = Trainer(causal_model(), arguments(tmp_path, seed=seed), train_dataset=SAMPLES)
        loader = hf.batch_by_length(trainer, 20, **options).get_train_dataloader()
        return [batch["input_ids"][:, 0].tolist() for batch in loader]

    assert first_tokens(1) == first_tokens(1) != first_tokens(2)
    alone = first_tokens(1, weights=[1, 1] + [0] * 10, cost=lambda n: 0 * n + 20)
    assert sorted(alone) == [[1]] * 6 + [[2]] * 6


@pytest.mark.parametrize("collator", [hf.TokenCollator(0), hf.FlatCollator()])
def test_beside_flat_batches_evaluation_has_a_row_for_each_sample(tmp_path, collator):
    samples = token_samples(21)
    options = {"train_dataset": samples, "data_collator": collator}
    trainer = Trainer(causal_model("llama"), arguments(tmp_path), **options)
    loss = trainer.model(**hf.TokenCollator(0)(samples)).loss.item()
    hf.batch_by_length(trainer, 30, packed=True)
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    last = torch.tensor([samples[-1]["input_ids"]])
    predictions = trainer.predict(samples).predictions
    assert len(predictions) == 21
    np.testing.assert_allclose(predictions[-1], trainer.model(last).logits[0].detach(), atol=1e-5)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
def test_a_completion_mask_is_not_stripped_as_unused(tmp_path, form, packed):
    samples = form([{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}])
    trainer = Trainer(causal_model(), arguments(tmp_path), train_dataset=samples)
    [batch] = hf.batch_by_length(trainer, 9, packed=packed).get_train_dataloader()
    assert batch["labels"].tolist() == [[-100, -100, 7]]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "collator",
    [
        hf.TokenCollator(0),
        hf.TokenCollator(0, side="left"),
        transformers.DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=4),
    ],
)
def test_a_completion_mask_is_applied_for_a_collator_that_ignores_it(tmp_path, collator, packed):
    samples = [
        {**one, "completion_mask": [0, 0] + [1] * (len(one["labels"]) - 2)} for one in SAMPLES
    ]
    expected = hf.TokenCollator(0)(relabelled(lambda n, ids: [-100, -100, *ids[2:]]))
    trainer = Trainer(gpt2(), arguments(tmp_path), collator, datasets.Dataset.from_list(samples))
    hf.batch_by_length(trainer, 24, packed=packed)
    loss = trainer.evaluate(samples)["eval_loss"]
    assert loss == pytest.approx(gpt2()(**expected).loss.item(), rel=1e-5)
    assert error_after(trainer, gpt2(), expected) < 1e-4


def test_a_completion_mask_that_does_not_line_up_is_refused(tmp_path):
    def adding_a_token(samples):
        ids = [[1, *sample["input_ids"]] for sample in samples]
        return hf.TokenCollator(0)([{"input_ids": row, "labels": row} for row in ids])

    samples = [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]
    with pytest.raises(ValueError, match=r"ignores completion_mask.*to -100 yourself"):
        hf.batch_by_length(Trainer(gpt2(), arguments(tmp_path), adding_a_token, samples))


def test_sft_may_be_told_to_train_on_its_prompts_too(tmp_path):
    rows = [{"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]}]
    config = arguments(tmp_path, kind=trl.SFTConfig, completion_only_loss=False)
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    trainer = hf.batch_by_length(trl.SFTTrainer(causal_model("llama"), config, **data))
    [batch] = trainer.get_train_dataloader()
    assert batch["labels"][0, 1:].tolist() == [6, 7]


LENGTHS = np.random.default_rng(0).lognormal(2.5, 0.7, 1000).astype(int) + 2


class Counting(torch.utils.data.Dataset):
    reads = 0

    def __len__(self):
        return len(LENGTHS)

    def __getitem__(self, index):
        self.reads += 1
        return {"input_ids": [5] * LENGTHS[index]}


@pytest.mark.parametrize("options", [{}, {"packed": True}, {"cost": lambda n: n + n**2 / 50}])
@pytest.mark.parametrize("size", [1, 32])
def test_the_default_cap_gives_about_the_trainers_steps(tmp_path, caplog, size, options):
    args = arguments(tmp_path, per_device_train_batch_size=size)
    with caplog.at_level("INFO", "seqbatch"):
        trainer = hf.batch_by_length(Trainer(gpt2(), args, train_dataset=Counting()), **options)
    [cap] = [record.args[0] for record in caplog.records if "takes max_tokens" in record.msg]
    if size == 1:
        assert cap == options.get("cost", int)(LENGTHS.max())
    else:
        assert len(trainer.get_train_dataloader()) == pytest.approx(1000 / size, rel=0.1)


def test_a_batch_size_alone_sets_no_cap(tmp_path):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=Counting())
    assert len(hf.batch_by_length(trainer, batch_size=50).get_train_dataloader()) == 20


def test_given_lengths_spare_the_reading_and_give_the_same_batches(tmp_path):
    def prepared(**options):
        trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=Counting())
        return hf.batch_by_length(trainer, 200, **options)

    given = prepared(lengths=LENGTHS)
    assert given.train_dataset.reads < 250
    pairs = zip(given.get_train_dataloader(), prepared().get_train_dataloader(), strict=True)
    assert all(torch.equal(one["labels"], other["labels"]) for one, other in pairs)
    with pytest.raises(ValueError, match=r"999 entries.*1,000 samples"):
        prepared(lengths=LENGTHS[1:])
    with pytest.raises(ValueError, match="lengths are not this dataset's"):
        prepared(lengths=LENGTHS[::-1])


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ([{"text": "a"}], "fields are text.*Tokenize it first"),
        (datasets.Dataset.from_list([{"text": "a"}]), "Tokenize it first"),
        (SAMPLES, "sample 6 has length 9.*oversize="),
        ([{"input_ids": [[1, 2]]}, {"input_ids": [[3]]}], "an extra axis"),
        ([], "has no samples"),
        (None, "To evaluate without training"),
        ({"train": SAMPLES}, "Pass one split"),
    ],
)
def test_what_cannot_be_batched_says_what_to_do(tmp_path, dataset, message):
    trainer = Trainer(causal_model(), arguments(tmp_path), train_dataset=dataset)
    with pytest.raises((ValueError, TypeError), match=message):
        hf.batch_by_length(trainer, 8)


def test_a_flat_collator_gives_flat_batches_within_the_cap_also_after_a_second_call(tmp_path):
    options = {"train_dataset": SAMPLES, "data_collator": hf.FlatCollator()}
    trainer = Trainer(causal_model(), arguments(tmp_path), **options)
    for cap in (36, 20):
        batches = list(hf.batch_by_length(trainer, cap).get_train_dataloader())
        assert {len(batch["input_ids"]) for batch in batches} == {1}
        assert cap - 3 < max(batch["input_ids"].numel() for batch in batches) <= cap


def test_a_second_call_weights_no_loss_twice(tmp_path):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=SAMPLES)
    hf.batch_by_length(trainer, 40)
    trainer.training_step = partial(trainer.training_step)  # a wrapper of the user's
    hf.batch_by_length(trainer, 20)
    assert error_after(trainer, gpt2(), hf.TokenCollator(0)(SAMPLES)) < 1e-4


def test_a_loader_without_set_sampler_still_gets_its_epochs(tmp_path, monkeypatch):
    """accelerate wraps it so on a TPU."""
    monkeypatch.delattr("accelerate.data_loader.DataLoaderShard.set_sampler")
    trainer = Trainer(causal_model(), arguments(tmp_path), train_dataset=token_samples(40))
    loader = hf.batch_by_length(trainer, 20).get_train_dataloader()

    def first_tokens(epoch):
        loader.set_epoch(epoch)
        return [batch["input_ids"][:, 0].tolist() for batch in loader]

    assert first_tokens(3) != first_tokens(4) != first_tokens(3) == first_tokens(3)


@pytest.mark.parametrize("collator", [None, transformers.DataCollatorForSeq2Seq(tokenizer())])
def test_predictions_are_as_before_with_the_trainers_own_collator(tmp_path, collator):
    extra = {"seq_lengths": [3]} if collator else {}
    samples = [{"input_ids": [n, 6, 7], "labels": [n, 6, 7], **extra} for n in (1, 2)]
    options = {"train_dataset": samples, "data_collator": collator}
    trainer = Trainer(causal_model(), arguments(tmp_path), **options)
    before = trainer.predict(samples)
    after = hf.batch_by_length(trainer, 9, packed=True).predict(samples)
    np.testing.assert_equal(after[:2], before[:2])
