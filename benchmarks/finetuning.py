"""Real tokens per second in an epoch of Trainer, on a small Llama."""

import tempfile
from functools import partial

import finetune
import numpy as np
import transformers
from tagger import read_sentences
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from benchmarks import corpora
from benchmarks.harness import publish, race
from seqbatch import hf

VOCABULARY = 4096


def samples(lengths):
    rng = np.random.default_rng(0)
    rows = [rng.integers(1, VOCABULARY, length).tolist() for length in lengths]
    return [{"input_ids": row, "labels": row} for row in rows]


def trainer(folder, dataset, batch_size, batching):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    arguments = TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        train_sampling_strategy="group_by_length" if batching == "length-grouped" else "random",
        save_strategy="no",
        disable_tqdm=True,
        dataloader_pin_memory=False,
    )
    if batching in ("shuffled", "length-grouped"):
        made = Trainer(model, arguments, data_collator=hf.TokenCollator(0), train_dataset=dataset)
    else:
        budget = round(batch_size * np.mean([len(row["input_ids"]) for row in dataset]))
        made = finetune.make_trainer(model, dataset, 0, batching, arguments, budget)
    made.remove_callback(transformers.PrinterCallback)
    return made


def main():
    transformers.logging.set_verbosity_error()
    sentences = [len(sentence) + 1 for sentence in read_sentences(corpora.DATA / "ud" / "dev.tsv")]
    reviews = np.minimum(corpora.shared()["IMDB"][:96], 512)
    cases = {
        "UD sentences, 32 a step": (sentences, 32),
        "UD sentences, 8 a step": (sentences, 8),
        "96 IMDB reviews, 3 a step": (reviews, 3),
    }
    kinds, rows = ("shuffled", "length-grouped", "bucketed", "packed"), []
    for name, (lengths, batch_size) in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            make = partial(trainer, folder, samples(lengths), batch_size)
            times = race(*(make(kind).train for kind in kinds), rounds=3)
        rows.append([name, *(f"{sum(lengths) / s:,.0f} ({times[0] / s:.2f}×)" for s in times)])
    publish("finetuning", ["data", *kinds], rows)


if __name__ == "__main__":
    main()
