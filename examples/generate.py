"""Continue many prompts in sorted batches, with a decoder-only model or an encoder-decoder.

python examples/generate.py "Once upon a time" "The capital of France is"
python examples/generate.py --model google-t5/t5-small "translate English to German: Good morning."
"""

import argparse

from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from seqbatch import hf, map_batches


def continuations(model, tokenizer, prompts, batch_size=16, max_new_tokens=20):
    """The text that the model gives each prompt, in the order of the prompts."""
    is_decoder_only = not model.config.is_encoder_decoder
    # GPT-2 has no pad token, and `generate` needs one to fill up the rows that end early.
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def generate(batch):
        output = model.generate(
            **batch, max_new_tokens=max_new_tokens, pad_token_id=tokenizer.pad_token_id
        )
        # The output begins with the padded prompt, or with the decoder's start token.
        start = batch["input_ids"].shape[1] if is_decoder_only else 1
        return tokenizer.batch_decode(output[:, start:], skip_special_tokens=True)

    # A decoder-only model continues from the last column, so no padding may come after a prompt.
    collator = hf.TokenCollator(tokenizer, side="left" if is_decoder_only else "right")
    tokens = tokenizer(prompts, return_token_type_ids=False)
    return map_batches(
        generate, tokens, batch_size=batch_size, collate_fn=collator, device=model.device
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    has_encoder = AutoConfig.from_pretrained(args.model).is_encoder_decoder
    kind = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    model = kind.from_pretrained(args.model).eval()
    texts = continuations(model, AutoTokenizer.from_pretrained(args.model), args.prompts)
    for prompt, text in zip(args.prompts, texts, strict=True):
        print(f"{prompt!r} -> {text!r}")
