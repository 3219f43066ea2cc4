"""Small transformers built from a config, and samples for them."""

import torch
import transformers


def causal_model(family="gpt2", attention="sdpa"):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    extra = {
        "intermediate_size": 32,
        "num_key_value_heads": 2,
        "ffn_dim": 32,
        "word_embed_proj_dim": 16,
    }
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(family, **sizes, **extra, **ids)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def token_samples(count):
    """Sample n starts with token n + 1, and ends with 0, which is also the pad id."""
    rows = [[n + 1, *range(50, 51 + n % 7), 0] for n in range(count)]
    return [{"input_ids": row, "labels": row} for row in rows]
