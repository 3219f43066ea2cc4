import inference
import numpy as np
import pytest
import torch
import transformers
from tiny import causal_model, token_samples
from torch.nn.functional import cross_entropy

from seqbatch import hf

SAMPLES = token_samples(5)


def alone(model):
    """Each sample's logits, and the loss summed over all."""
    rows = [torch.tensor(sample["input_ids"]) for sample in SAMPLES]
    logits = [model(row[None]).logits[0] for row in rows]
    losses = [
        cross_entropy(one[:-1], row[1:], reduction="sum")
        for one, row in zip(logits, rows, strict=True)
    ]
    return torch.cat(logits), sum(losses)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "gpt_neox"])
@pytest.mark.parametrize("collator", [hf.TokenCollator(0, multiple_of=8), hf.FlatCollator()])
def test_a_batch_equals_each_sample_alone(collator, family, attention):
    model, batch = causal_model(family, attention), collator(SAMPLES)
    output = model(**batch)
    real = batch.get("attention_mask", torch.ones_like(batch["input_ids"])).bool()
    summed = output.loss * (batch["labels"][:, 1:] != -100).sum()
    torch.testing.assert_close((output.logits[real], summed), alone(model))


def test_a_cache_would_let_flat_samples_mix():
    model = causal_model()
    logits = model(**{**hf.FlatCollator()(SAMPLES), "use_cache": True}).logits[0]
    assert not torch.allclose(logits, alone(model)[0], atol=1e-4)


def test_flat_batches_match_those_of_transformers():
    theirs = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(SAMPLES)
    ours = hf.FlatCollator()([*SAMPLES, {"input_ids": [], "labels": []}])
    torch.testing.assert_close({name: ours[name] for name in theirs}, theirs)
    assert hf.FlatCollator()([[5, 6], [7]])["input_ids"].tolist() == [[5, 6, 7]]


def test_left_padding_generates_what_each_prompt_would():
    model, prompts = causal_model(), [[5, 6, 7, 8], [9]]
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    together = model.generate(**hf.TokenCollator(0, side="left")(prompts), **options)
    for row, prompt in zip(together, prompts, strict=True):
        assert torch.equal(row[-4:], model.generate(torch.tensor([prompt]), **options)[0, -4:])
    with pytest.warns(UserWarning, match="Left padding with labels"):
        hf.TokenCollator(0, side="left")(SAMPLES)


@pytest.mark.parametrize(
    ("name", "labels", "expected"),
    [
        ("labels", [[1, 2], [3]], [[1, 2], [3, -100]]),
        ("labels", [np.uint8([1]), np.uint8([2, 3, 4])], [[1, -100, -100], [2, 3, 4]]),
        ("label", [np.int32(1), np.int32(0)], [1, 0]),
        ("labels", [0.5, 1.5], [0.5, 1.5]),
        ("labels", [[1.0, 0.0, 1.0]] * 2, [[1.0, 0.0, 1.0]] * 2),
    ],
)
def test_labels_of_every_kind(name, labels, expected):
    rows = [
        {"input_ids": ids, "token_type_ids": [1] * len(ids), name: label}
        for ids, label in zip([[5, 9], [9]], labels, strict=True)
    ]
    batch = hf.TokenCollator(9)(rows)
    torch.testing.assert_close(batch["labels"], torch.tensor(expected))
    assert batch["input_ids"].tolist() == [[5, 9], [9, 9]]
    assert batch["attention_mask"].tolist() == batch["token_type_ids"].tolist() == [[1, 1], [1, 0]]


def test_inference_comes_back_unpadded_and_in_order():
    model, rows = causal_model(), [sample["input_ids"] for sample in SAMPLES]
    scores = inference.token_log_probabilities(model, rows, 0, max_tokens=14)
    assert [len(one) for one in scores] == [len(row) - 1 for row in rows]
    torch.testing.assert_close(-torch.cat(scores).sum(), alone(model)[1])


@pytest.mark.parametrize(
    ("collator", "sample", "message"),
    [
        (hf.TokenCollator(0), {"text": "a"}, "Tokenize the dataset"),
        (hf.TokenCollator(0), {"input_ids": [[1, 2]]}, "return_tensors"),
        (hf.TokenCollator(0), {"input_ids": [1, 2], "attention_mask": [1]}, "1 for 2 tokens"),
        (hf.FlatCollator(), {"input_ids": [1, 2], "labels": [1]}, "1 for 2 tokens"),
        (hf.FlatCollator(), {"input_ids": [1, 2], "labels": 1}, "Use TokenCollator"),
        (hf.FlatCollator(), {"input_ids": [1, 0], "attention_mask": [1, 0]}, "padded already"),
    ],
)
def test_samples_that_do_not_fit_are_explained(collator, sample, message):
    with pytest.raises(ValueError, match=message):
        collator([sample])


def test_a_missing_pad_id_is_explained():
    with pytest.raises(ValueError, match="eos_token_id"):
        hf.TokenCollator(None)
