"""Attention by groups, beside each document alone."""

import json

import peft
import pytest
import torch
import transformers
from hf.one_step import SAMPLES, arguments, error_after
from hypothesis import given, settings
from hypothesis import strategies as st
from support import python
from tiny import HAS_OLD_TRANSFORMERS, causal_model, token_samples
from torch.nn import functional
from transformers import Trainer

from seqbatch import BinPackSampler, hf
from seqbatch._hf.attention import attending_by_groups

pytestmark = pytest.mark.slow

CHECKPOINTING = "gradient_checkpointing" if HAS_OLD_TRANSFORMERS else "activation_checkpointing"
SHARP = {"initializer_range": 0.3}  # so that attention is far from even
WINDOW = {"sliding_window": 3, **SHARP}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


def with_lora():
    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(causal_model("llama", **SHARP), config)


def with_checkpointing():
    model = causal_model("mistral", **WINDOW).train()
    getattr(model, f"{CHECKPOINTING}_enable")()
    return model


MODELS = {
    "grouped keys": lambda: causal_model("llama", num_key_value_heads=1, **SHARP),
    "a window": lambda: causal_model("mistral", num_key_value_heads=1, **WINDOW),
    "a window in the mask alone": lambda: causal_model(
        "qwen2_moe", use_sliding_window=True, **WINDOW, **EXPERTS
    ),
    "chunks": lambda: causal_model(
        "llama4_text", attention_chunk_size=4, intermediate_size_mlp=8, head_dim=8, **SHARP
    ),
    "no boundaries passed on": lambda: causal_model("stablelm", **SHARP),
    "scaled by layer": lambda: causal_model(scale_attn_by_inverse_layer_idx=True, **SHARP),
    "LoRA": with_lora,
    "checkpointing": with_checkpointing,
}
if HAS_OLD_TRANSFORMERS:
    del MODELS["chunks"]  # they count from the start of the row there, and not of each document


@pytest.fixture(autouse=True)
def _grouping_rows_of_30_tokens(monkeypatch):
    monkeypatch.setattr("seqbatch._hf.trial.packing._SHORTEST_GROUPED", 30)


@pytest.fixture
def widths(monkeypatch):
    """The steps of each call of attention."""
    found = []
    own = functional.scaled_dot_product_attention

    def attend(query, *others, **options):
        found.append(query.shape[2])
        return own(query, *others, **options)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", attend)
    return found


def logits_and_gradients(model, batches):
    logits = torch.cat([model(**batch).logits[0] for batch in batches])
    model.zero_grad()
    logits.float().sin().mean().backward()
    return logits, [one.grad for one in model.parameters() if one.grad is not None]


def flat_and_alone(model, lengths):
    documents = [torch.randint(64, (length,)) for length in lengths]
    batch = hf.FlatCollator()([{"input_ids": ids} for ids in documents])
    with attending_by_groups(model):
        flat = logits_and_gradients(model, [batch])
    alone = [{"input_ids": ids[None], "use_cache": False} for ids in documents]
    return flat, logits_and_gradients(model, alone)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=8)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.sampled_from([1, 800, 10**6]))
def test_a_flat_row_equals_each_document_alone(monkeypatch, widths, name, lengths, call_cost):
    monkeypatch.setattr("seqbatch._nn.attention.CALL_COST", call_cost)
    widths.clear()
    torch.testing.assert_close(*flat_and_alone(MODELS[name](), lengths), atol=2e-5, rtol=1e-4)
    assert max(widths) <= max(lengths)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_close_as_rounding(dtype):
    model = MODELS["a window"]().to(dtype)
    rounding = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(*flat_and_alone(model, [2, 9, 5]), atol=rounding, rtol=rounding)


def test_another_model_in_the_step_keeps_its_own_attention(widths):
    with attending_by_groups(causal_model()):
        causal_model()(**hf.FlatCollator()(SAMPLES[:2]))
    assert set(widths) == {7}


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_training_attends_by_groups_and_builds_no_mask(tmp_path, widths, checkpoints, dtype):
    options = arguments(tmp_path, **{CHECKPOINTING: checkpoints})
    trainer = Trainer(causal_model("llama").to(dtype), options, train_dataset=SAMPLES)
    hf.batch_by_length(trainer, 40, packed=True).train()
    assert max(widths) <= 10
    trainer.model(**hf.FlatCollator()(SAMPLES[:4]))
    assert widths[-1] == 18


def test_a_short_row_keeps_its_whole_mask(tmp_path, widths):
    trainer = Trainer(causal_model("llama"), arguments(tmp_path), train_dataset=SAMPLES)
    hf.batch_by_length(trainer, 20, packed=True)
    widths.clear()
    trainer.train()
    assert max(widths) > max(len(sample["input_ids"]) for sample in SAMPLES)


def test_a_sampler_of_the_users_attends_by_groups_too(tmp_path, widths):
    options = {"train_dataset": SAMPLES, "data_collator": hf.FlatCollator()}
    trainer = Trainer(causal_model("llama"), arguments(tmp_path), **options)
    hf.use_sampler(trainer, BinPackSampler.from_dataset(SAMPLES, max_tokens=40)).train()
    assert max(widths) <= 10


def test_a_model_that_differs_by_groups_keeps_its_own_attention(tmp_path, monkeypatch, widths):
    own = transformers.AttentionInterface()["sdpa"]

    def wrong_in_groups(module, query, *others, **options):
        output, weights = own(module, query, *others, **options)
        return output * len(query), weights

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", wrong_in_groups)
    trainer = Trainer(causal_model("llama"), arguments(tmp_path), train_dataset=SAMPLES)
    hf.batch_by_length(trainer, 40, packed=True)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", own)
    widths.clear()
    assert error_after(trainer, causal_model("llama"), hf.TokenCollator(0)(SAMPLES)) < 1e-4
    assert max(widths) > 30


def test_the_saved_model_generates_without_seqbatch(tmp_path):
    trainer = Trainer(causal_model("llama"), arguments(tmp_path), train_dataset=token_samples(9))
    hf.batch_by_length(trainer, 40, packed=True).train()
    trainer.save_model(tmp_path)
    code = (
        "import sys; sys.modules['seqbatch'] = None; import torch, transformers;"
        f"model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r});"
        "print(model.generate(torch.tensor([[5, 6]]), max_new_tokens=4).tolist())"
    )
    expected = trainer.model.generate(torch.tensor([[5, 6]]), max_new_tokens=4).tolist()
    assert json.loads(python("-c", code).stdout) == expected
