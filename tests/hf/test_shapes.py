import copy

import pytest
import transformers
from hf.one_step import arguments, error_after, gpt2
from hf.test_trial import SPOKEN, TRANSCRIBED, preference_trainer
from tiny import bart, bert, causal_model, token_samples, tokenizer, wav2vec2, whisper
from transformers import Trainer

from seqbatch import hf

pytestmark = pytest.mark.slow

SAMPLES = token_samples(23)
PAD = hf.TokenCollator(0)


def relabelled(label):
    return [{**sample, "labels": label(n, sample["input_ids"])} for n, sample in enumerate(SAMPLES)]


def shapes_in(trainer):
    loader = trainer.get_train_dataloader()
    batches = [batch for _ in range(3) for batch in loader]
    return {tuple(tuple(value.shape) for value in batch.values()) for batch in batches}


CASES = {  # the model, its samples, its collator and the cap
    "ours": lambda: (gpt2(), SAMPLES, None, 30),
    "a function": lambda: (gpt2(), SAMPLES, lambda samples: PAD(samples), 30),
    "tagging": lambda: (
        bert("BertForTokenClassification"),
        relabelled(lambda n, ids: [token % 2 for token in ids]),
        transformers.DataCollatorForTokenClassification(tokenizer()),
        30,
    ),
    "translation": lambda: (bart(), relabelled(lambda n, ids: [7] * (11 - n % 9)), None, 30),
    "choices": lambda: (
        bert("BertForMultipleChoice", classifier_dropout=0, initializer_range=0.5),
        [{"input_ids": [sample["input_ids"], [1]], "label": 0} for sample in SAMPLES],
        None,
        60,
    ),
    "CTC": lambda: (wav2vec2(), SPOKEN, None, 900),
    "Whisper": lambda: (
        whisper(),
        [{**sample, "labels": sample["labels"][1:]} for sample in TRANSCRIBED],
        None,
        160,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_any_collator_gives_few_shapes_and_the_same_step(tmp_path, case):
    model, samples, collator, cap = CASES[case]()
    twin = copy.deepcopy(model)
    trainer = Trainer(model, arguments(tmp_path), train_dataset=samples, data_collator=collator)
    hf.batch_by_length(trainer, cap, shapes=3)
    assert len(shapes_in(trainer)) <= 3
    assert error_after(trainer, twin, PAD(samples)) < 1e-4


def test_pairs_of_answers_have_few_shapes_within_the_cap(tmp_path):
    shapes = shapes_in(hf.batch_by_length(preference_trainer(tmp_path), 60, shapes=2))
    assert len(shapes) <= 2
    assert all(rows * width <= 60 for fields in shapes for rows, width in fields)


def test_a_collator_that_pads_on_the_left_is_widened_there(tmp_path):
    words = tokenizer()
    words.padding_side = "left"
    samples = relabelled(lambda n, ids: n % 2)
    config = causal_model("llama").config
    model = transformers.LlamaForSequenceClassification(config)
    trainer = Trainer(model, arguments(tmp_path), train_dataset=samples, processing_class=words)
    batches = list(hf.batch_by_length(trainer, 30, shapes=2).get_train_dataloader())
    assert {batch["input_ids"].shape[1] for batch in batches} == {9}
    assert all(batch["attention_mask"][:, -1].all() for batch in batches)


def test_shapes_are_refused_when_packed(tmp_path):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=SAMPLES)
    with pytest.raises(TypeError, match="shapes is for padded batches"):
        hf.batch_by_length(trainer, 30, packed=True, shapes=2)


@pytest.mark.parametrize("packed", [False, True])
def test_the_heaviest_batch_can_come_first(tmp_path, packed):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=token_samples(45))
    hf.batch_by_length(trainer, 47, packed=packed, heaviest_first=True)
    sizes = [batch["input_ids"].numel() for batch in trainer.get_train_dataloader()]
    assert max(sizes[:3]) == max(sizes)
