"""A flat row's step with the model's own attention and by groups, beside a bucketed batch.

python -m benchmarks.flat_attention [--device cuda]

`batch_by_length` attends by groups on a CPU alone. This shows what that would be worth elsewhere.
"""

import argparse
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import BinPackSampler, BucketSampler, hf, to_device
from seqbatch._hf.attention import attending_by_groups

BATCHES = 4


def llama(width, layers):
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 64,
        num_hidden_layers=layers,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def first_batches(lengths, sampler, collate, device):
    """And their real tokens."""
    rng = np.random.default_rng(0)
    chosen = list(sampler)[:BATCHES]
    rows = [[rng.integers(1, 8192, lengths[index]) for index in batch] for batch in chosen]
    batches = [collate([{"input_ids": ids, "labels": ids} for ids in some]) for some in rows]
    return to_device(batches, device), sum(lengths[batch].sum() for batch in chosen)


def steps(model, batches, attention):
    for batch in batches:
        with attention():
            loss = model(**batch).loss
            loss.backward()
    loss.item()  # which waits for the device


def compare(model, lengths, max_tokens):
    ways = [
        (BucketSampler, hf.TokenCollator(0), nullcontext),
        (BinPackSampler, hf.FlatCollator(), nullcontext),
        (BinPackSampler, hf.FlatCollator(), partial(attending_by_groups, model)),
    ]
    contenders = []
    tokens = []
    for kind, collate, attention in ways:
        sampler = kind(lengths, max_tokens=max_tokens)
        batches, real = first_batches(lengths, sampler, collate, model.device)
        contenders.append(partial(steps, model, batches, attention))
        tokens.append(real)
    speeds = np.array(tokens) / race(*contenders, rounds=2)
    return [f"{speed:,.0f} ({speed / speeds[0]:.2f}×)" for speed in speeds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    if device == "cpu":
        model = llama(128, 2)
        caps = (512, 2048)
        name = "flat attention on the CPU"
    else:
        model = llama(1024, 8).to(device, torch.bfloat16)
        caps = (2048, 8192, 32768)
        name = f"flat attention on {torch.cuda.get_device_name()}"
    kinds = {
        "UD sentences": np.tile(corpora.other_shapes()["UD sentences"], 10),
        "IMDB, cut at 512": np.minimum(corpora.shared()["IMDB"], 512),
    }
    rows = [
        [kind, f"{cap:,}", *compare(model, lengths, cap)]
        for kind, lengths in kinds.items()
        for cap in caps
    ]
    publish(name, ["lengths", "`max_tokens`", "bucketed", "flat", "flat, by groups"], rows)


if __name__ == "__main__":
    main()
