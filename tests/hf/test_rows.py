"""A model that padding would change gives each sample what it gets alone."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
import transformers
from hf.one_step import SAMPLES, arguments, error_after, gpt2, relabelled
from hf.test_trial import PAD, SPOKEN, TAGGED
from tiny import bart, bert, tokenizer, wav2vec2
from torch.nn import functional
from transformers import Trainer

from seqbatch import BucketSampler, hf

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::seqbatch.SeqbatchWarning")]


def alone(model, sample):
    return model(**{name: torch.as_tensor(value)[None] for name, value in sample.items()})


def error_beside_samples_alone(trainer, twin, samples, terms=None):
    """`terms` gives a sample's number of loss terms. Without it, the loss is a sum."""
    weights = np.array([terms(one) for one in samples]) if terms else np.ones(len(samples))
    weights = weights / weights.sum() if terms else weights
    pairs = [(one, weight) for one, weight in zip(samples, weights, strict=True) if weight]
    loss = sum(alone(twin, sample).loss * weight for sample, weight in pairs)
    twin.forward = lambda: transformers.modeling_outputs.CausalLMOutput(loss, loss)
    return error_after(trainer, twin, {})


def count_tags(sample):
    return sum(label >= 0 for label in sample["labels"])


def fnet():
    return bert("FNetForTokenClassification")


def without_mask(samples):
    return {name: value for name, value in PAD(samples).items() if name != "attention_mask"}


@pytest.mark.parametrize("collator", [None, PAD, without_mask])
def test_wav2vec2_has_each_clips_own_loss_and_logits(tmp_path, collator, caplog):
    trainer = Trainer(wav2vec2("group"), arguments(tmp_path), collator, SPOKEN)
    with caplog.at_level("INFO", "seqbatch"):
        hf.batch_by_length(trainer, 1200)
    assert caplog.text.count("exact=False turns it off") == 1
    assert len(trainer.get_train_dataloader()) < len(SPOKEN)
    found = trainer.predict(SPOKEN)
    wanted = [alone(wav2vec2("group"), sample) for sample in SPOKEN]
    for logits, own in zip(found.predictions, wanted, strict=True):
        steps = own.logits.shape[1]
        np.testing.assert_allclose(logits[:steps], own.logits[0].detach(), atol=1e-5)
        assert (logits[steps:] == -100).all()
    mean = np.mean([own.loss.item() for own in wanted])
    assert found.metrics["test_loss"] == pytest.approx(mean, rel=1e-5)
    assert error_beside_samples_alone(trainer, wav2vec2("group"), SPOKEN) < 1e-4
    assert "generate" not in vars(trainer.model)


@pytest.mark.parametrize(
    ("collator", "options"),
    [
        (without_mask, {}),
        (hf.TokenCollator(0, multiple_of=16), {}),
        (hf.TokenCollator(0, side="left"), {"gradient_checkpointing": True}),
    ],
)
def test_a_tagger_counts_each_label_once_also_where_a_row_has_none(tmp_path, collator, options):
    samples = [*TAGGED, {"input_ids": [5] * 6, "labels": [-100] * 6}]
    trainer = hf.batch_by_length(Trainer(fnet(), arguments(tmp_path, **options), collator, samples))
    assert error_beside_samples_alone(trainer, fnet(), samples, count_tags) < 1e-4


class OwnLoss(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"]).logits
        return functional.cross_entropy(logits.transpose(1, 2), inputs["labels"])


def test_it_holds_for_the_users_own_loss_and_sampler(tmp_path):
    trainer = OwnLoss(fnet(), arguments(tmp_path), PAD, TAGGED)
    hf.use_sampler(trainer, BucketSampler.from_dataset(TAGGED, 4))
    assert error_beside_samples_alone(trainer, fnet(), TAGGED, count_tags) < 1e-4


def test_exact_false_keeps_the_padded_batch(tmp_path):
    trainer = Trainer(fnet(), arguments(tmp_path), PAD, TAGGED)
    hf.batch_by_length(trainer, 500, exact=False)
    assert error_after(trainer, fnet(), PAD(TAGGED)) < 1e-4


def test_a_leak_is_refused_where_parameters_are_sharded(tmp_path):
    trainer = Trainer(fnet(), arguments(tmp_path), PAD, TAGGED)
    trainer.is_fsdp_enabled = True
    with pytest.raises(ValueError, match=r"parameters are sharded.*exact=False"):
        hf.batch_by_length(trainer)
    hf.batch_by_length(trainer, exact=False)


def test_a_leak_in_the_loss_itself_is_refused(tmp_path):
    def over_the_padding_too(outputs, labels, num_items_in_batch):
        return functional.cross_entropy(outputs.logits.transpose(1, 2), labels.clamp(min=0))

    model = bert("BertForTokenClassification")
    options = {"compute_loss_func": over_the_padding_too}
    with pytest.raises(ValueError, match=r"still differs.*exact=False"):
        hf.batch_by_length(Trainer(model, arguments(tmp_path), PAD, TAGGED, **options))


def left_padding(**options):
    words = tokenizer()
    words.padding_side = "left"
    return transformers.DataCollatorForSeq2Seq(words, **options)


@pytest.mark.parametrize("multiple", [None, 4])
@pytest.mark.parametrize(
    ("make", "samples"), [(gpt2, SAMPLES), (bart, relabelled(lambda n, ids: [7 + n] * (12 - n)))]
)
def test_left_padding_is_moved_to_the_right_with_no_need_for_rows(
    tmp_path, caplog, make, samples, multiple
):
    collator = left_padding(pad_to_multiple_of=multiple)
    trainer = Trainer(make(), arguments(tmp_path), collator, samples)
    with caplog.at_level("INFO", "seqbatch"):
        hf.batch_by_length(trainer, 40)
    assert "exact=False" not in caplog.text
    loss = trainer.evaluate(samples)["eval_loss"]
    assert loss == pytest.approx(make()(**PAD(samples)).loss.item(), rel=1e-5)
    assert error_after(trainer, make(), PAD(samples)) < 1e-4


def test_prompts_for_generation_keep_their_left_padding(tmp_path):
    kind = transformers.Seq2SeqTrainingArguments
    args = arguments(tmp_path, kind=kind, predict_with_generate=True)
    trainer = transformers.Seq2SeqTrainer(gpt2(), args, left_padding(), SAMPLES)
    hf.batch_by_length(trainer, 40)
    assert trainer.data_collator(SAMPLES[:2])["attention_mask"][0, 0] == 0
    assert error_after(trainer, gpt2(), PAD(SAMPLES)) < 1e-4


def test_an_encoder_that_leaks_generates_what_each_sample_does_alone(tmp_path):
    def leaking():
        model = bart().eval()
        layer = model.get_encoder().layernorm_embedding
        layer.register_forward_hook(lambda _, __, output: output + output.sum(1, keepdim=True))
        return model

    kind = transformers.Seq2SeqTrainingArguments
    args = arguments(tmp_path, kind=kind, predict_with_generate=True)
    model = leaking()
    states = {}
    model.get_encoder().register_forward_hook(
        lambda _, __, given, output: states.update(
            zip(given["input_ids"][:, 0].tolist(), output[0], strict=True)
        ),
        with_kwargs=True,
    )
    trainer = hf.batch_by_length(transformers.Seq2SeqTrainer(model, args, train_dataset=SAMPLES))
    states.clear()
    trainer.predict([{"input_ids": sample["input_ids"]} for sample in SAMPLES], max_new_tokens=2)
    for sample in SAMPLES:
        [wanted] = leaking().get_encoder()(torch.tensor([sample["input_ids"]]))[0]
        torch.testing.assert_close(states[sample["input_ids"][0]][: len(wanted)], wanted)


def test_a_clip_that_is_shorter_than_a_masked_span_trains(tmp_path):
    config = wav2vec2("group").config
    config.update({"apply_spec_augment": True, "mask_time_length": 30, "layerdrop": 0.5})
    trainer = Trainer(transformers.Wav2Vec2ForCTC(config), arguments(tmp_path), None, SPOKEN)
    assert np.isfinite(hf.batch_by_length(trainer).train().training_loss)


def test_batch_norm_takes_its_statistics_from_the_real_steps_of_the_batch(tmp_path):
    class Normed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = torch.nn.Embedding(64, 2)
            self.norm = torch.nn.BatchNorm1d(2, momentum=1)

        def forward(self, input_ids, labels):
            logits = self.norm(self.embed(input_ids).transpose(1, 2))
            return (functional.cross_entropy(logits, labels),)

    model = Normed()
    twin = copy.deepcopy(model)
    hf.batch_by_length(Trainer(model, arguments(tmp_path), without_mask, TAGGED), 500).train()
    joined = {name: [n for one in TAGGED for n in one[name]] for name in ("input_ids", "labels")}
    alone(twin, joined)[0].backward()
    torch.testing.assert_close(model.norm.running_mean, twin.norm.running_mean)
    torch.testing.assert_close(model.embed.weight, twin.embed.weight - twin.embed.weight.grad)
    args = arguments(tmp_path, gradient_checkpointing=True)
    with pytest.raises(ValueError, match=r"batch norm.*checkpointing.*exact=False"):
        hf.batch_by_length(Trainer(model, args, without_mask, TAGGED))


def with_noise(samples):
    batch = PAD(samples)
    return batch | {"input_values": batch["input_values"] * torch.rand_like(batch["input_values"])}


def with_random_targets(samples):
    targets = [torch.randint(4, 64, (random.randint(2, 8),)) for _ in samples]
    return PAD([one | {"labels": target} for one, target in zip(samples, targets, strict=True)])


@pytest.mark.parametrize(
    ("make", "collator", "samples"),
    [(wav2vec2, with_noise, SPOKEN), (bart, with_random_targets, SAMPLES)],
)
def test_a_collator_that_augments_at_random_is_no_leak(tmp_path, caplog, make, collator, samples):
    with caplog.at_level("INFO", "seqbatch"):
        hf.batch_by_length(Trainer(make(), arguments(tmp_path), collator, samples))
    assert "exact=False" not in caplog.text


def test_a_target_that_is_padded_with_real_labels_is_refused(tmp_path):
    def padding_with_ones(samples):
        batch = PAD(samples)
        return batch | {"labels": batch["labels"].clamp(min=1)}

    with pytest.raises(ValueError, match="still differs"):
        hf.batch_by_length(Trainer(bart(), arguments(tmp_path), padding_with_ones, SAMPLES))


def fresh_convbert():
    """Its leak is far under rounding at first, and grows in training."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "embedding_size": 16, "intermediate_size": 32, "vocab_size": 20}
    config = transformers.ConvBertConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    return transformers.ConvBertForSequenceClassification(config)


def classified(lengths):
    return [{"input_ids": [1 + (n + at) % 19 for at in range(n)], "labels": 0} for n in lengths]


def test_a_leak_that_is_as_small_as_rounding_at_first_is_found(tmp_path):
    model = fresh_convbert()
    trainer = Trainer(model, arguments(tmp_path), train_dataset=classified(range(10, 50)))
    hf.batch_by_length(trainer, 160)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    samples = classified([3, 4, 20])
    found = trainer.predict(samples).predictions
    wanted = torch.cat([alone(model.eval(), sample).logits for sample in samples])
    np.testing.assert_allclose(found, wanted.detach(), atol=1e-4)


def test_rounding_in_a_loss_near_zero_is_not_taken_for_a_dependence_on_the_batch(tmp_path):
    def loss_of(output, labels, **_):
        rounding = 1e-7 * (len(labels) > 1)
        return functional.cross_entropy(output.logits, labels) / 100 + rounding

    model = bert("BertForSequenceClassification")
    samples = classified(range(10, 20))
    trainer = Trainer(model, arguments(tmp_path), train_dataset=samples, compute_loss_func=loss_of)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hf.batch_by_length(trainer, 160)
    assert not [one for one in caught if "rest of its batch" in str(one.message)]
