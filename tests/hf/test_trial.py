"""What the trial run repairs and refuses."""

import copy
import random
from unittest import mock

import accelerate
import datasets
import numpy as np
import peft
import pytest
import torch
import transformers
import trl
from hf.one_step import SAMPLES, arguments, error_after, gpt2, relabelled
from tiny import (
    HAS_OLD_TRANSFORMERS,
    bert,
    causal_model,
    llava,
    token_samples,
    tokenizer,
    wav2vec2,
    whisper,
)
from torch.nn import functional
from torch.utils.data import SequentialSampler
from transformers import Trainer

from seqbatch import BucketSampler, hf
from seqbatch._hf.padded import decoder_inputs
from seqbatch._hf.repairs import Repaired

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::UserWarning:.*test_trial")]

PAD = hf.TokenCollator(0)
RNG = np.random.default_rng(0)
TAGGED = relabelled(lambda n, ids: [token % 2 for token in ids])
SPOKEN = [
    {"input_values": RNG.normal(size=200 + 40 * n).astype("f"), "labels": [5, 6, 7, 8][: 1 + n % 4]}
    for n in range(6)
]
TRANSCRIBED = [
    {"input_features": RNG.normal(size=(8, 40)).astype("f"), "labels": [3, *range(9, 11 + n)]}
    for n in range(6)
]


def error_of(trainer, batch, max_tokens=20, **options):
    twin = copy.deepcopy(trainer.model)
    return error_after(hf.batch_by_length(trainer, max_tokens, **options), twin, batch)


def preference_trainer(folder):
    rows = [{"prompt": "2 ", "chosen": "4 " * n, "rejected": "3 "} for n in range(1, 9)]
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    models = (causal_model("llama") for _ in range(2))
    return trl.DPOTrainer(*models, arguments(folder, kind=trl.DPOConfig), **data)


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    return peft.get_peft_model(causal_model("llama"), config)


@pytest.mark.parametrize(
    ("task", "model_type", "expected"),
    [
        *(("causal", name, "equal") for name in ("bart", "mamba", "whisper")),
        *(("causal, packed", name, "equal") for name in ("gemma2", "qwen2_moe")),
        ("causal, packed", "falcon", "refused" if HAS_OLD_TRANSFORMERS else "equal"),
        *(("causal, packed", name, "refused") for name in ("lfm2", "llama4_text", "pegasus")),
        *((task, "modernbert", "equal") for task in ("masked", "classifying", "tagging")),
        *((task, "fnet", "equal") for task in ("masked", "classifying", "tagging")),
        *(("sequence to sequence", name, "equal") for name in ("mbart", "t5")),
        *(("speech, CTC", name, "equal") for name in ("hubert", "wavlm")),
        *(("speech, CTC", name, "equal") for name in ("data2vec-audio", "wav2vec2-conformer")),
        ("answering", "bert", "equal"),
        ("speech to text", "whisper", "equal"),
    ],
)
def test_a_step_is_that_of_the_samples_alone_or_is_refused(task, model_type, expected):
    from benchmarks.architectures import outcome

    assert outcome(task, model_type)[0] == expected


@pytest.mark.parametrize("collator", [None, PAD])
def test_a_flat_batch_brings_its_images(tmp_path, collator):
    samples = []
    for sample in SAMPLES[:6]:
        ids = [63] * 4 + sample["input_ids"]
        image = RNG.normal(size=(3, 8, 8)).astype("f")
        samples.append({"input_ids": ids, "labels": [-100] * 4 + ids[4:], "pixel_values": image})
    trainer = Trainer(llava(), arguments(tmp_path), train_dataset=samples, data_collator=collator)
    assert error_of(trainer, PAD(samples), 30, packed=True) < 1e-4


def test_pairs_of_answers_are_not_packed(tmp_path):
    with pytest.raises(ValueError, match=r"several rows of each sample.*Leave out packed"):
        hf.batch_by_length(preference_trainer(tmp_path), 40, packed=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("given", "expected"), [(None, [6, 7, -100]), ([5, 6, 7], [6, 7, -100]), ([6, 7, 8], [6, 7, 8])]
)
def test_a_model_that_does_not_shift_gets_the_next_tokens(tmp_path, dtype, given, expected):
    sample = {"input_ids": [5, 6, 7]} | ({"labels": given} if given else {})
    model = causal_model("bart", decoder_layers=1, decoder_attention_heads=2).to(dtype)
    trainer = hf.batch_by_length(Trainer(model, arguments(tmp_path), train_dataset=[sample]), 9)
    [batch] = trainer.get_train_dataloader()
    assert (
        batch["labels"].tolist() == trainer.data_collator([sample])["labels"].tolist() == [expected]
    )


@pytest.mark.parametrize("collator", [None, PAD, lambda samples: PAD(samples)])
def test_whispers_decoder_gets_its_start_token_once(tmp_path, collator):
    options = {"train_dataset": TRANSCRIBED, "data_collator": collator}
    expected = PAD([{**sample, "labels": sample["labels"][1:]} for sample in TRANSCRIBED])
    assert error_of(Trainer(whisper(), arguments(tmp_path), **options), expected, 120) < 1e-4


def test_the_token_collator_gives_whisper_its_start_token_once():
    batch = hf.TokenCollator(model=whisper())(TRANSCRIBED[:2])
    assert batch["decoder_input_ids"].tolist() == [[3, 9, 10], [3, 9, 10]]
    assert batch["labels"].tolist() == [[9, 10, -100], [9, 10, 11]]


@pytest.mark.parametrize("has_inputs", [False, True])
def test_a_start_token_that_the_collator_adds_is_taken_off(tmp_path, has_inputs):
    def add_start(samples):
        batch = PAD([{**sample, "labels": [3, *sample["labels"]]} for sample in samples])
        return batch | (decoder_inputs(model, batch["labels"]) if has_inputs else {})

    model = whisper()
    samples = [{**sample, "labels": sample["labels"][1:]} for sample in TRANSCRIBED]
    trainer = Trainer(model, arguments(tmp_path), add_start, samples)
    assert error_of(trainer, PAD(samples), 120) < 1e-4


def test_only_the_rows_that_begin_with_the_start_token_lose_it():
    samples = [{"input_ids": [5], "labels": labels} for labels in ([3, 7, 8], [9, 3])]
    labels = Repaired(PAD, start_token=3)(samples)["labels"]
    assert labels.tolist() == [[7, 8, -100], [9, 3, -100]]


def test_the_cap_counts_whispers_frames_with_any_collator(tmp_path, caplog):
    for collator in (None, PAD, hf.TokenCollator(model=whisper())):
        trainer = Trainer(whisper(), arguments(tmp_path), collator, TRANSCRIBED)
        with caplog.at_level("INFO", "seqbatch"):
            assert len(hf.batch_by_length(trainer, 80).get_train_dataloader()) == 3
    assert caplog.text.count("max_tokens=80 counts the audio's frames") == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda: (bert("BertForTokenClassification"), TAGGED, tokenizer(), 20),
        lambda: (wav2vec2(), SPOKEN, transformers.Wav2Vec2FeatureExtractor(), 900),
        lambda: (
            whisper(),
            [{**sample, "labels": sample["labels"][1:]} for sample in TRANSCRIBED],
            transformers.WhisperFeatureExtractor(feature_size=8),
            120,
        ),
    ],
)
def test_a_processor_that_cannot_pad_the_labels_gets_a_collator(tmp_path, make):
    model, samples, processor, cap = make()
    trainer = Trainer(model, arguments(tmp_path), train_dataset=samples, processing_class=processor)
    assert error_of(trainer, PAD(samples), cap) < 1e-4


def test_a_collator_that_only_stacks_keeps_its_own_labels(tmp_path):
    def stack(samples):
        ids = torch.tensor([sample["input_ids"] for sample in samples])
        return {"input_ids": ids, "labels": 1 - ids % 2}

    model = bert("BertForTokenClassification")
    trainer = Trainer(model, arguments(tmp_path), train_dataset=SAMPLES, data_collator=stack)
    assert error_of(trainer, PAD(relabelled(lambda n, ids: [1 - t % 2 for t in ids]))) < 1e-4


def test_a_collator_that_cannot_be_made_to_pad_is_refused(tmp_path):
    def stack_twice(samples):
        return {"input_ids": torch.tensor([sample["input_ids"] for sample in samples] * 2)}

    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=SAMPLES, data_collator=stack_twice)
    with pytest.raises(ValueError, match="cannot put samples of different lengths"):
        hf.batch_by_length(trainer, 60)


def test_an_extra_axis_is_named_by_the_flat_collator():
    with pytest.raises(ValueError, match=r"an extra axis: its shape is \(1, 3\)"):
        hf.FlatCollator()([{"input_ids": torch.ones(1, 3)}, {"input_ids": torch.ones(1, 2)}])


@pytest.mark.parametrize(
    "form", [list, lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset()]
)
def test_a_sampler_that_repeats_samples_is_refused(tmp_path, form):
    class Repeating(Trainer):
        def _get_train_sampler(self, dataset=None):
            return trl.trainer.utils.RepeatSampler(dataset, mini_repeat_count=2)

    trainer = Repeating(gpt2(), arguments(tmp_path), train_dataset=form(SAMPLES))
    with pytest.raises(TypeError, match="Repeating depends on its own sampler, which repeats"):
        hf.batch_by_length(trainer, 20)


@pytest.mark.parametrize(
    ("methods", "options", "reason"),
    [
        ({"_get_train_sampler": lambda _, data: SequentialSampler(data)}, {}, "keeps the order"),
        ({"_get_train_sampler": lambda _, data: [3, 1, 2]}, {}, "leaves samples out"),
        ({}, {"train_sampling_strategy": "sequential"}, "keeps the order"),
    ],
)
def test_an_order_or_a_choice_of_its_own_is_refused(tmp_path, methods, options, reason):
    trainer = type("Own", (Trainer,), methods)(gpt2(), arguments(tmp_path, **options), PAD, SAMPLES)
    with pytest.raises(TypeError, match=f"Own depends on its own sampler, which {reason}"):
        hf.use_sampler(trainer, BucketSampler.from_dataset(SAMPLES, 2))


def test_kto_is_refused_as_it_pairs_neighbours(tmp_path):
    rows = [{"prompt": "2 ", "completion": "4 " * n, "label": n % 2 == 0} for n in range(1, 9)]
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    models = (causal_model("llama") for _ in range(2))
    trainer = trl.KTOTrainer(*models, arguments(tmp_path, kind=trl.KTOConfig), **data)
    with pytest.raises(TypeError, match="KTOTrainer depends on its own sampler"):
        hf.batch_by_length(trainer)


def test_a_loader_of_its_own_may_leave_the_tokenizing_to_the_collator(tmp_path):
    def tokenizing(samples):
        ids = [list(map(int, sample["text"].split())) for sample in samples]
        return PAD([{"input_ids": row, "labels": row} for row in ids])

    texts = [{"text": " ".join(map(str, sample["input_ids"]))} for sample in SAMPLES]
    kind = type("Own", (Trainer,), {"get_train_dataloader": lambda _: []})
    trainer = kind(gpt2(), arguments(tmp_path), tokenizing, datasets.Dataset.from_list(texts))
    with pytest.warns(UserWarning, match="replaces Own's own get_train_dataloader"):
        assert error_of(trainer, PAD(SAMPLES)) < 1e-4


def test_batches_that_the_trainer_would_split_among_devices_are_refused(tmp_path, monkeypatch):
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=SAMPLES)
    trainer.args._n_gpu = 2
    with pytest.raises(ValueError, match=r"nn\.DataParallel.*torchrun"):
        hf.batch_by_length(trainer)
    trainer.args._n_gpu = 0
    config = accelerate.ParallelismConfig(cp_size=2)
    monkeypatch.setattr(accelerate.Accelerator, "parallelism_config", config)
    with pytest.raises(ValueError, match="context or sequence parallelism"):
        hf.batch_by_length(trainer)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("way", ["is_fsdp_enabled", "is_deepspeed_enabled"])
def test_a_model_that_is_still_on_the_host_is_tried_on_short_samples(tmp_path, way, packed):
    samples = [{"input_ids": [5, 6] * n, "labels": [-100] * n + [7] * n} for n in (90, 200, 300)]
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=samples)
    setattr(trainer, way, True)
    widths = []
    layer = trainer.model.get_input_embeddings()
    layer.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    with mock.patch.object(trainer, "_prepare_inputs", dict):  # it would ask DeepSpeed
        hf.batch_by_length(trainer, 4000, packed=packed)
    assert 0 < max(widths) <= 64


class Tagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = bert("BertForTokenClassification")

    def forward(self, input_ids, attention_mask, tag_labels):
        return self.bert(input_ids, attention_mask, labels=tag_labels)


def test_labels_of_another_name_are_counted(tmp_path):
    samples = [{"input_ids": one["input_ids"], "tag_labels": one["labels"]} for one in TAGGED]
    trainer = Trainer(Tagger(), arguments(tmp_path), train_dataset=samples)
    assert error_of(trainer, PAD(samples)) < 1e-4


def test_prompt_tuning_has_a_term_for_the_first_token_too(tmp_path):
    trainer = Trainer(prompt_tuned(), arguments(tmp_path), train_dataset=SAMPLES)
    assert error_of(trainer, PAD(SAMPLES)) < 1e-4


def summed_loss(outputs, labels):
    logits = outputs.logits[:, :-1].flatten(0, 1)
    return functional.cross_entropy(logits, labels[:, 1:].flatten(), reduction="sum")


class Dividing(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return summed_loss(model(**inputs), labels) / num_items_in_batch


class DividingAsDeclared(Trainer):
    loss_is_scaled_for_ga = True

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss / self.current_gradient_accumulation_steps


class Stepping(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model, inputs) / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "function"),
    [
        *((kind, None) for kind in (Dividing, DividingAsDeclared, Stepping)),
        (Trainer, lambda *two, num_items_in_batch: summed_loss(*two) / num_items_in_batch),
    ],
)
def test_a_loss_of_the_users_is_exact(tmp_path, kind, function, packed):
    trainer = kind(gpt2(), arguments(tmp_path), train_dataset=SAMPLES, compute_loss_func=function)
    assert error_of(trainer, PAD(SAMPLES), packed=packed) < 1e-4


@pytest.mark.parametrize("is_set_later", [False, True])
def test_a_loss_that_is_set_on_the_trainer_is_tried_and_used(tmp_path, is_set_later):
    def scaled_sum(model, inputs, return_outputs=False, num_items_in_batch=None):
        return summed_loss(model(**inputs), inputs["labels"]) / terms

    terms = sum(len(sample["labels"]) - 1 for sample in SAMPLES)
    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=SAMPLES)
    calls = [lambda: setattr(trainer, "compute_loss", scaled_sum)]
    calls.insert(0 if is_set_later else 1, lambda: hf.batch_by_length(trainer, 20))
    for call in calls:
        call()
    assert error_after(trainer, gpt2(), PAD(SAMPLES)) < 1e-4
    assert trainer.compute_loss is scaled_sum


def test_a_loss_that_does_not_add_up_gets_a_warning(tmp_path):
    def root(outputs, labels, num_items_in_batch):
        return summed_loss(outputs, labels).sqrt()

    trainer = Trainer(gpt2(), arguments(tmp_path), train_dataset=SAMPLES, compute_loss_func=root)
    with pytest.warns(UserWarning, match="depends on the rest of its batch"):
        hf.batch_by_length(trainer, 20)


def test_class_weights_count_by_their_sum(tmp_path):
    def weighted(outputs, labels, num_items_in_batch=None):
        return functional.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 9.0]))

    samples = relabelled(lambda n, ids: int(len(ids) > 5))
    model = bert("BertForSequenceClassification")
    twin = copy.deepcopy(model)
    labels = PAD(samples)["labels"]
    twin.register_forward_hook(lambda _, __, out: setattr(out, "loss", weighted(out, labels)))
    trainer = Trainer(model, arguments(tmp_path), PAD, samples, compute_loss_func=weighted)
    assert error_after(hf.batch_by_length(trainer, 20), twin, PAD(samples)) < 1e-4


def test_a_model_that_cannot_be_tried_is_refused_unless_its_loss_is_known(tmp_path):
    def trainer_of(model, samples):
        model.register_forward_pre_hook(lambda module, _: None if module.training else 1 / 0)
        return Trainer(model, arguments(tmp_path), train_dataset=samples)

    assert error_of(trainer_of(gpt2(), SAMPLES), PAD(SAMPLES)) < 1e-4
    for model, samples, packed in (gpt2(), SAMPLES, True), (Tagger().bert, TAGGED, False):
        trainer = trainer_of(model, samples)
        refusal = "could not verify" if packed else "failed on a few training samples"
        with pytest.raises(ValueError, match=rf"{refusal}.*ZeroDiv.*exact=False"):
            hf.batch_by_length(trainer, 20, packed=packed)
        assert error_of(trainer, PAD(samples), packed=packed, exact=False) < 1e-4


def test_labels_under_another_name_are_named_as_a_cause(tmp_path):
    samples = [{"input_ids": one["input_ids"], "tags": one["labels"]} for one in TAGGED]
    trainer = Trainer(Tagger().bert, arguments(tmp_path), train_dataset=samples)
    with pytest.raises(ValueError, match=r'did not return a loss.*named "labels"'):
        hf.batch_by_length(trainer)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (prompt_tuned, "see each other"),
        (
            lambda: causal_model(
                "gpt_neo", "eager", attention_types=[[["global"], 2]], max_position_embeddings=32
            ),
            "fails on a flat row",
        ),
        (
            lambda: causal_model(
                "llama4_text", floor_scale=32, no_rope_layer_interval=1, intermediate_size_mlp=16
            ),
            "other positions",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_what_goes_wrong_only_in_a_long_row_is_refused(tmp_path, make, cause):
    trainer = Trainer(make(), arguments(tmp_path), train_dataset=token_samples(40))
    with pytest.raises(ValueError, match=cause):
        hf.batch_by_length(trainer, 120, packed=True)


@pytest.mark.parametrize("seed", [None, 3])
def test_a_collator_that_masks_at_random_passes_and_all_is_left_as_found(tmp_path, seed):
    words = tokenizer()
    words.mask_token = "63"
    collator = transformers.DataCollatorForLanguageModeling(words, mlm_probability=0.5, seed=seed)
    samples = [{"input_ids": sample["input_ids"]} for sample in SAMPLES]
    model = bert("BertForMaskedLM")
    trainer = Trainer(model, arguments(tmp_path), train_dataset=samples, data_collator=collator)
    before = torch.get_rng_state(), random.getstate(), dict(vars(collator))
    hf.batch_by_length(trainer, 24).get_train_dataloader()
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1:] == (random.getstate(), vars(collator))
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_trial_adds_nothing_to_a_trainers_metrics(tmp_path):
    trainer = hf.batch_by_length(preference_trainer(tmp_path), 40)
    assert not any(trainer._metrics.values())


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_collator_may_change_its_samples(tmp_path, is_stream):
    def popping(samples):
        labels = torch.tensor([sample.pop("labels") for sample in samples])
        for sample in samples:
            sample["input_ids"].append(9)
        return {**PAD(samples), "labels": labels}

    rows = relabelled(lambda n, ids: n % 2)
    dataset = datasets.Dataset.from_list(rows)
    dataset = dataset.to_iterable_dataset() if is_stream else dataset
    model = bert("BertForSequenceClassification")
    trainer = Trainer(model, arguments(tmp_path), train_dataset=dataset, data_collator=popping)
    assert error_of(trainer, popping(copy.deepcopy(rows))) < 1e-4


def test_samples_that_are_padded_already_get_a_warning(tmp_path):
    rows = [{"input_ids": [5, 6, 0, 0], "attention_mask": [1, 1, 0, 0], "label": 1}] * 4
    trainer = Trainer(
        bert("BertForSequenceClassification"), arguments(tmp_path), train_dataset=rows
    )
    with pytest.warns(UserWarning, match="padded already"):
        hf.batch_by_length(trainer, 20)


def test_padding_on_the_left_predicts_no_shifted_label():
    collate = Repaired(hf.TokenCollator(0, side="left"), shifts_labels=True)
    samples = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7], [8, 9])]
    with pytest.warns(UserWarning, match="Left padding"):
        labels = collate(samples)["labels"]
    assert labels.tolist() == [[6, 7, -100], [-100, 9, -100]]
