"""Small transformers built from a config, and samples for them."""

import tokenizers
import torch
import transformers

# Python 3.10 gets 5.20 at most.
HAS_OLD_TRANSFORMERS = tuple(map(int, transformers.__version__.split(".")[:2])) < (5, 27)


def causal_model(family="gpt2", attention="sdpa", **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 64}
    extra = {
        "intermediate_size": 32,
        "num_key_value_heads": 2,
        "ffn_dim": 32,
        "word_embed_proj_dim": 16,
    }
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(family, **sizes | extra | ids | options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention
    ).eval()


def token_samples(count):
    """Sample n starts with token n + 1, and ends with 0, which is also the pad id."""
    rows = [[n + 1, *range(50, 51 + n % 7), 0] for n in range(count)]
    return [{"input_ids": row, "labels": row} for row in rows]


def tokenizer():
    """Its words are the numbers from 1 to 63. A full stop, 0, pads and ends."""
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(n or "."): n for n in range(64)}, "1")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=".", eos_token="."
    )


def bert(task, **options):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    torch.manual_seed(0)
    kind = getattr(transformers, task)
    return kind(kind.config_class(intermediate_size=16, **sizes, **rates, **options))


def bart():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 64}
    widths = {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16, "dropout": 0}
    torch.manual_seed(0)
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, **widths))


def whisper():
    """It takes features of (8, 40). Its start token is 3."""
    sizes = {"d_model": 16, "vocab_size": 64, "num_mel_bins": 8, "max_source_positions": 20}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 16}
    ids = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 2, "decoder_start_token_id": 3}
    torch.manual_seed(0)
    return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **ids))


def wav2vec2(norm="layer"):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 64}
    front = {"conv_dim": (8, 8), "conv_stride": (4, 2), "conv_kernel": (8, 3)}
    config = transformers.Wav2Vec2Config(
        intermediate_size=16, feat_extract_norm=norm, **sizes, **front
    )
    config.update({name: 0.0 for name in config.to_dict() if "drop" in name})
    config.apply_spec_augment = False
    torch.manual_seed(0)
    return transformers.Wav2Vec2ForCTC(config)


def llava():
    """An image of (3, 8, 8) takes four places of token 63."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(
        image_size=8, patch_size=4, intermediate_size=16, **sizes
    )
    text = causal_model("llama").config
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=63)
    torch.manual_seed(0)
    return transformers.LlavaForConditionalGeneration(config)
