"""Score sentences in sorted batches, and get unpadded results back in the original order.

python examples/inference.py "A sentence." "Another, longer sentence."
"""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

from seqbatch import PadCollator, map_batches


def token_log_probabilities(model, sequences, pad_token_id, max_tokens=1024):
    """For each sequence of tokens, a tensor with a score for every token after its first."""

    def score(tokens):
        inputs = tokens.slice(None, -1)
        targets = tokens.slice(1)
        logits = model(inputs.data, attention_mask=inputs.mask.long()).logits
        scores = logits.log_softmax(dim=-1).gather(2, targets.data[..., None])
        return targets.with_data(scores[..., 0])

    collator = PadCollator(pad_value=pad_token_id)
    return map_batches(
        score, sequences, max_tokens=max_tokens, collate_fn=collator, device=model.device
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model).eval()
    sequences = tokenizer([tokenizer.bos_token + text for text in args.sentences])["input_ids"]
    scored = token_log_probabilities(model, sequences, tokenizer.eos_token_id)
    for sentence, scores in zip(args.sentences, scored, strict=True):
        print(f"{scores.mean():7.2f} over {len(scores):3} tokens  {sentence}")
