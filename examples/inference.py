"""Score sentences in sorted batches, and get unpadded results back in the original order.

python examples/inference.py "A sentence." "Another, longer sentence."
"""

import argparse

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from seqbatch import BucketSampler, Padded, hf


@torch.no_grad()
def token_log_probabilities(model, sequences, pad_token_id, max_tokens=1024):
    """For each sequence of tokens, a tensor with a score for every token after its first."""
    sampler = BucketSampler.from_dataset(sequences, max_tokens=max_tokens, shuffle=False)
    loader = DataLoader(sequences, batch_sampler=sampler, collate_fn=hf.TokenCollator(pad_token_id))
    results = []
    for batch in loader:
        scores = model(**batch).logits[:, :-1].log_softmax(dim=-1)
        scores = scores.gather(2, batch["input_ids"][:, 1:, None])[..., 0]
        results += Padded.from_lengths(scores, batch["attention_mask"].sum(dim=1) - 1).unbind()
    return sampler.plan().restore(results)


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
