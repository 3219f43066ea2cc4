"""Real tokens per second with Trainer, and the collators against their peers.

python -m benchmarks.finetuning [collating] [training] [evaluating] [streaming]
"""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from bisect import bisect_left
from functools import partial
from pathlib import Path

import datasets
import finetune
import numpy as np
import transformers
from tagger import read_sentences
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import BinPackSampler, BinPackStream, BucketSampler, BucketStream, hf

VOCABULARY = 4096
PRETRAINED = "distilbert/distilgpt2"
SENTENCES = corpora.DATA / "ud" / "dev.tsv"
HELD_OUT = corpora.DATA / "ud" / "test.tsv"


def samples(lengths):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, VOCABULARY, length).tolist() for length in lengths]
    return [{"input_ids": row, "labels": row} for row in rows]


def sentences_of(path):
    return samples(len(sentence) + 1 for sentence in read_sentences(path))


def small_llama():
    transformers.set_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def equal_budget(lengths, steps, kind):
    """The least max_tokens at which an epoch has no more steps than Trainer's own."""
    budgets = range(max(lengths), 2 * sum(lengths) // steps + max(lengths))
    return budgets[
        bisect_left(budgets, True, key=lambda n: len(kind(lengths, max_tokens=n)) <= steps)
    ]


def trainer(folder, make_model, dataset, held_out, batch_size, epochs, batching):
    """A function that finishes the trainer. `batching` may be followed by " stream"."""
    batching, _, is_stream = batching.partition(" ")
    lengths = [len(row["input_ids"]) for row in dataset]
    steps = -(-len(dataset) // batch_size)
    kind = {"bucketed": BucketSampler, "packed": BinPackSampler}.get(batching)
    budget = kind and equal_budget(lengths, steps, kind)
    if is_stream:
        dataset = datasets.Dataset.from_list(dataset).to_iterable_dataset()
    if is_stream and kind:  # so that it takes one whole pass
        stream = {"bucketed": BucketStream, "packed": BinPackStream}[batching]
        steps = len(list(stream(dataset, max_tokens=budget, key="input_ids")))
    arguments = TrainingArguments(
        folder,
        num_train_epochs=epochs,
        max_steps=steps if is_stream else -1,
        per_device_train_batch_size=batch_size,
        per_device_eval_batch_size=batch_size,
        eval_strategy="epoch" if held_out else "no",
        train_sampling_strategy="group_by_length" if batching == "length-grouped" else "random",
        seed=0,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    made = Trainer(make_model(), arguments, hf.TokenCollator(0), dataset, held_out)
    made.remove_callback(transformers.PrinterCallback)
    if kind is None:
        return lambda: made
    return partial(hf.batch_by_length, made, budget, packed=batching == "packed")


class WaitForTurn(transformers.TrainerCallback):
    def __init__(self, pipe):
        self.pipe = pipe

    def on_step_end(self, *arguments, **options):
        self.pipe.send("stepped")
        self.pipe.recv()


def train_in_turns(pipe, *case):
    with tempfile.TemporaryDirectory() as folder:
        finish = trainer(folder, *case)
        pipe.send("ready")
        pipe.recv()
        made = finish()  # measuring and the trial are part of the run
        made.add_callback(WaitForTurn(pipe))
        made.train()
    pipe.send("done")


def race_by_step(case, kinds):
    """Each kind's seconds of training. They take turns at each step, so drift hits them alike."""
    context, spent = multiprocessing.get_context("fork"), {}
    for kind in kinds:
        pipe, theirs = context.Pipe()
        context.Process(target=train_in_turns, args=(theirs, *case, kind), daemon=True).start()
        theirs.close()
        pipe.recv()
        spent[pipe] = 0.0
    running = list(spent)
    while running:
        for pipe in np.random.default_rng().permutation(running):
            began = time.perf_counter()
            pipe.send("go")
            if pipe.recv() == "done":
                running.remove(pipe)
            spent[pipe] += time.perf_counter() - began
    return list(spent.values())


def training(tokenizer):
    sentences = sentences_of(SENTENCES), sentences_of(HELD_OUT)[::4]
    lengths = np.minimum(corpora.shared()["IMDB"][:120], 512)
    reviews = samples(lengths[:96]), samples(lengths[96:])
    text = [{**row, "labels": row["input_ids"]} for row in finetune.tokenize(SENTENCES, tokenizer)]
    pretrained = partial(AutoModelForCausalLM.from_pretrained, PRETRAINED)
    cases = {
        "UD sentences, 32 a step": (small_llama, *sentences, 32, 1),
        "UD sentences, 8 a step": (small_llama, *sentences, 8, 1),
        "96 IMDB reviews, 3 a step": (small_llama, *reviews, 3, 2),
        "96 IMDB reviews, 8 a step": (small_llama, *reviews, 8, 2),
        "distilgpt2 on 84 UD sentences, 8 a step": (pretrained, text[::24], text[8::96], 8, 1),
    }
    kinds, rows = ("shuffled", "length-grouped", "bucketed", "packed"), []
    for name, case in cases.items():
        tokens = case[-1] * sum(len(row["input_ids"]) for row in case[1])
        times = race_by_step(case, kinds)
        rows.append([name, *(f"{tokens / s:,.0f} ({times[0] / s:.2f}×)" for s in times)])
    publish("finetuning", ["data", *kinds], rows)


def evaluate_both_ways(folder):
    """On any number of ranks. The first writes each way's seconds, and how their results differ."""

    def evaluate(batching):
        made = trainer(folder, small_llama, training_set, held_out, 32, 1, batching)()
        made.preprocess_logits_for_metrics = lambda logits, _: logits.amax(dim=-1)
        made.compute_metrics = lambda given: found.update({batching: given}) or {}
        return lambda: made.evaluate(held_out[:])  # a new list, which must be measured

    training_set = sentences_of(SENTENCES)
    held_out = sentences_of(HELD_OUT)
    found = {}
    times = race(evaluate("shuffled"), evaluate("bucketed"), rounds=3)
    own, ours = found.values()
    np.testing.assert_array_equal(own.label_ids, ours.label_ids)
    gap = np.abs(own.predictions - ours.predictions)[own.label_ids != -100].max()
    if os.environ.get("RANK", "0") == "0":
        Path(folder, "found.json").write_text(json.dumps([*times, float(gap)]))


def evaluating(_):
    rows = []
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            run = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
            run += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            job = ["--nproc-per-node", str(ranks), "-m", "benchmarks.finetuning", "rank", folder]
            subprocess.run(run + job, check=True) if ranks > 1 else evaluate_both_ways(folder)
            own, ours, gap = json.loads(Path(folder, "found.json").read_text())
        rows.append([ranks, f"{own:.2f} s", f"{ours:.2f} s ({own / ours:.2f}×)", f"{gap:.0e}"])
    publish("finetuning-evaluation", ["ranks", "`Trainer`'s own", "bucketed", "difference"], rows)


def streaming(_):
    sentences = sentences_of(SENTENCES)
    tokens = sum(len(row["input_ids"]) for row in sentences)
    kinds = {"`Trainer`'s own": "own stream", "bucketed": "bucketed stream"}
    kinds["packed"] = "packed stream"
    rows = []
    for batch_size in (32, 8):
        times = race_by_step((small_llama, sentences, None, batch_size, 1), kinds.values())
        speeds = [f"{tokens / s:,.0f} ({times[0] / s:.2f}×)" for s in times]
        rows.append([f"UD sentences, {batch_size} a step", *speeds])
    publish("finetuning-stream", ["stream", *kinds], rows)


def collating(tokenizer):
    def as_given(row):
        return row

    def one_label(row):
        return {"input_ids": row["input_ids"], "label": 0}

    def choices(row):
        return {"input_ids": [row["input_ids"], row["input_ids"][1:]], "label": 0}

    peers = {
        "WithPadding": one_label,
        "ForSeq2Seq": as_given,
        "ForTokenClassification": as_given,
        "ForMultipleChoice": choices,
        "WithFlattening": as_given,
    }
    rows = []
    for name, shape in peers.items():
        kind, is_flat = getattr(transformers, f"DataCollator{name}"), name == "WithFlattening"
        theirs = kind(return_flash_attn_kwargs=True) if is_flat else kind(tokenizer)
        ours = hf.FlatCollator() if is_flat else hf.TokenCollator(0)
        rows.append([f"`DataCollator{name}`"])
        for lengths, rounds in [([128] * 64, 15), ([8192] + [8] * 1024, 15 if is_flat else 1)]:
            batch = [*map(shape, samples(lengths))]
            slow, fast = race(partial(theirs, batch), partial(ours, batch), rounds=rounds)
            rows[-1].append(f"{slow / fast:.1f}×")
    publish("hf-collators", ["peer", "64 of 128 tokens", "one of 8,192 and 1,024 of 8"], rows)


def main():
    words = AutoTokenizer.from_pretrained(PRETRAINED)
    words.pad_token = words.eos_token
    few = samples([8] * 8)
    with tempfile.TemporaryDirectory() as folder:
        trainer(folder, small_llama, few, few, 2, 1, "bucketed")().train()  # to warm up
    for part in (collating, training, evaluating, streaming):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part(words)


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    evaluate_both_ways(sys.argv[2]) if sys.argv[1:2] == ["rank"] else main()
