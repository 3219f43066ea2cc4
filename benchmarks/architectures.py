"""Tiny models built from configs: is an accumulated step that of the samples alone?

python -m benchmarks.architectures [WORD ...]

With words, only those tasks and model types are run, and the docs stay as they are.
"""

import copy
import sys
import tempfile
import warnings
from collections import defaultdict

import numpy as np
import torch
import transformers
from torch.nn import functional

from benchmarks.harness import publish
from seqbatch import hf

TOLERANCE = 1e-3  # of the step's norm
VOCABULARY = 96
LENGTHS = (5, 17, 8, 12, 6, 21, 9, 14, 7, 11)
CAUSAL = """bart bert biogpt bloom codegen cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode
gpt_neo gpt_neox gpt_oss gptj granite lfm2 llama llama4_text mamba marian mistral mixtral mpt olmo2
opt pegasus phi phi3 qwen2 qwen2_moe qwen3 roberta smollm3 stablelm starcoder2 whisper xglm"""
ENCODERS = "albert bert convbert deberta-v2 distilbert electra fnet modernbert mpnet roberta"
TASKS = {  # the class after AutoModelFor, and the model types
    "causal": ("CausalLM", CAUSAL),
    "causal, packed": ("CausalLM", CAUSAL),
    "masked": ("MaskedLM", ENCODERS),
    "classifying": ("SequenceClassification", f"{ENCODERS} gpt2 llama"),
    "tagging": ("TokenClassification", f"{ENCODERS} gpt2 llama"),
    "answering": ("QuestionAnswering", f"{ENCODERS} gpt2"),
    "sequence to sequence": ("Seq2SeqLM", "bart blenderbot m2m_100 marian mbart mt5 pegasus t5"),
    "speech, CTC": ("CTC", "data2vec-audio hubert wav2vec2 wav2vec2-conformer wavlm"),
    "speech to text": ("SpeechSeq2Seq", "whisper"),
}
SIZES = {
    32: "hidden_size d_model embedding_size intermediate_size ffn_dim d_ff hidden_dim"
    " word_embed_proj_dim encoder_ffn_dim decoder_ffn_dim moe_intermediate_size pooler_hidden_size"
    " shared_expert_intermediate_size intermediate_size_mlp output_hidden_size",
    4: "num_attention_heads encoder_attention_heads decoder_attention_heads num_local_experts"
    " num_experts rotary_dim num_conv_pos_embedding_groups",
    8: "head_dim d_kv sliding_window window_size attention_chunk_size floor_scale num_mel_bins"
    " num_conv_pos_embeddings",
    2: "num_hidden_layers encoder_layers decoder_layers num_decoder_layers num_key_value_heads"
    " num_experts_per_tok",
    VOCABULARY: "vocab_size decoder_vocab_size",
    20: "max_source_positions",
    1: "pad_token_id",
    3: "bos_token_id eos_token_id decoder_start_token_id cls_token_id sep_token_id",
}
OWN_OPTIONS = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2": {"full_attn_idxs": [1]},
    "llama4_text": {"no_rope_layer_interval": 2},
    "mamba": {"intermediate_size": 64},
    "qwen2_moe": {"use_sliding_window": True},
    "t5": {"decoder_start_token_id": 1},
    # The large models' layer norm. wav2vec2 keeps the group norm of the base models.
    "hubert": {"feat_extract_norm": "layer"},
    "wavlm": {"feat_extract_norm": "layer", "ctc_loss_reduction": "mean"},
}
RANDOMNESS = ("drop", "jitter", "apply_spec_augment", "mask_time_prob")


def without_randomness(config):
    """The options that switch off its dropout and the like."""
    return {
        name: type(value)(0)
        for name, value in config.to_dict().items()
        if any(word in name for word in RANDOMNESS) and isinstance(value, float | bool)
    }


def tiny_model(task, model_type):
    default = transformers.AutoConfig.for_model(model_type)
    aliases = default.attribute_map
    known = default.to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    options = {aliases.get(name, name): size for name, size in sizes.items()}
    options = {name: size for name, size in options.items() if name in known}
    options |= without_randomness(default)
    if task.startswith("causal") and "is_decoder" in known:
        options["is_decoder"] = True
    if task == "speech, CTC":
        options |= {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
    config = transformers.AutoConfig.for_model(
        model_type, **options | OWN_OPTIONS.get(model_type, {})
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{TASKS[task][0]}").from_config(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
        if isinstance(module, torch.nn.BatchNorm1d):  # in training, no sample has a result alone
            module.eval().train = lambda mode=True: None
    return model


def make_sample(task, length, rng):
    tokens = rng.integers(4, VOCABULARY, length).tolist()
    other = rng.integers(4, VOCABULARY, 2 + length * 7 % 5).tolist()
    if task.startswith("causal"):
        return {"input_ids": tokens}
    if task == "speech, CTC":
        return {"input_values": rng.normal(size=40 * length).astype("f"), "labels": other}
    if task == "speech to text":
        return {"input_features": rng.normal(size=(8, 40)).astype("f"), "labels": other}
    if task == "answering":
        return {"input_ids": tokens, "start_positions": 1, "end_positions": length - 2}
    labels = {
        "masked": [token if place % 3 == 1 else -100 for place, token in enumerate(tokens)],
        "classifying": length % 2,
        "tagging": [token % 2 for token in tokens],
        "sequence to sequence": other,
    }
    return {"input_ids": tokens, "labels": labels[task]}


def loss_alone(task, model, sample):
    """A sample's summed loss, and the number that a step divides it by."""
    batch = {name: torch.as_tensor(value)[None] for name, value in sample.items()}
    if task.startswith("causal"):
        logits = model(**batch, use_cache=False).logits[0, :-1]
        return functional.cross_entropy(logits, batch["input_ids"][0, 1:], reduction="sum"), len(
            logits
        )
    loss = model(**batch).loss
    if task == "speech, CTC":
        return loss, int(model.config.ctc_loss_reduction == "mean")
    terms = 1 if task == "answering" else int((batch["labels"] != -100).sum())
    return loss * terms, terms


def step_of_samples_alone(task, model, samples):
    losses, terms = zip(*(loss_alone(task, model, sample) for sample in samples), strict=True)
    (sum(losses) / max(sum(terms), 1)).backward()
    return [torch.zeros_like(one) if one.grad is None else one.grad for one in model.parameters()]


def outcome(task, model_type):
    """What `batch_by_length` did, and the error of its step."""
    rng = np.random.default_rng(0)
    samples = [make_sample(task, length, rng) for length in LENGTHS]
    model = tiny_model(task, model_type)
    twin = copy.deepcopy(model).train()
    expected = step_of_samples_alone(task, twin, samples)
    cap = {"speech, CTC": 40 * 64, "speech to text": 120}.get(task, 64)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        sgd = {"optim": "sgd", "learning_rate": 1, "max_grad_norm": 0, "max_steps": 1}
        quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(
            folder, gradient_accumulation_steps=len(samples), **sgd, **quiet
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=samples)
        trainer.remove_callback(transformers.PrinterCallback)
        warnings.simplefilter("always")
        try:
            hf.batch_by_length(trainer, cap, packed=task.endswith("packed"))
        except ValueError as error:
            return "refused", str(error)
        ours = [str(one.message) for one in caught if one.filename == __file__]
        trainer.train()
    moves = zip(twin.parameters(), model.parameters(), expected, strict=True)
    misses = torch.stack([(before - after - step).norm() for before, after, step in moves])
    error = (misses.norm() / torch.stack([step.norm() for step in expected]).norm()).item()
    if ours:
        return "warned", f"off by {error:.1e}. {' '.join(ours)}"
    return "equal" if error <= TOLERANCE else "wrong in silence", f"off by {error:.1e}"


def main():
    transformers.logging.set_verbosity_error()
    words = set(sys.argv[1:])
    kinds = ("equal", "warned", "refused", "wrong in silence")
    rows = []
    for task, (_, model_types) in TASKS.items():
        found = defaultdict(list)
        for model_type in model_types.split():
            if not words or words & {task, model_type}:
                kind, details = outcome(task, model_type)
                print(f"{task}, {model_type}: {kind}: {details:.200}", flush=True)
                found[kind].append(model_type)
        rows.append([task, *(", ".join(found[kind]) or "none" for kind in kinds)])
    publish("some architectures" if words else "architectures", ["head", *kinds], rows)
    if any(row[2] != "none" or row[4] != "none" for row in rows):
        sys.exit("A step was neither right nor refused.")


if __name__ == "__main__":
    main()
