"""A packed step's time and memory as its row grows, and what the trial run costs beside it."""

import ctypes
import tempfile
import time
from functools import partial

import numpy as np
import transformers

from benchmarks import corpora
from benchmarks.finetuning import samples, small_llama
from benchmarks.harness import publish
from benchmarks.memory import M_MMAP_THRESHOLD, MIB, peak_of
from seqbatch import hf


def cost_of(function):
    """Its seconds, and the bytes by which the process grows at its peak."""
    began = time.perf_counter()
    peak = peak_of(lambda _: function(), None)
    return time.perf_counter() - began, peak


def trial_and_step(folder, dataset, max_tokens, packed):
    """The first holds all of `batch_by_length`, so also the measuring."""
    arguments = transformers.TrainingArguments(folder, use_cpu=True)
    trainer = transformers.Trainer(small_llama(), arguments, train_dataset=dataset)
    options = {"packed": packed, "heaviest_first": True}
    trial = cost_of(partial(hf.batch_by_length, trainer, max_tokens, **options))
    batch = next(iter(trainer.get_train_dataloader()))
    trainer.current_gradient_accumulation_steps = 1
    return trial, cost_of(partial(trainer.training_step, trainer.model, batch))


def main(folder):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**14)  # so that freed tensors go back at once
    dataset = samples(np.minimum(corpora.shared()["IMDB"][:400], 512))
    trial_and_step(folder, dataset, 512, True)  # to warm up
    rows = []
    for packed, max_tokens in [(False, 2048), *((True, 2**power) for power in (11, 13, 15))]:
        trial, step = trial_and_step(folder, dataset, max_tokens, packed)
        rows.append(
            [
                f"{'packed' if packed else 'padded'}, {max_tokens:,}",
                f"{step[0] / max_tokens * 1000:.2f} s",
                f"{step[1] / max_tokens * 1000 / MIB:.0f} MiB",
                f"{trial[0] / step[0]:.1f}",
                f"{trial[1] / step[1]:.2f}",
            ]
        )
    header = ["time for 1,000 tokens", "memory for them", "the trial, in steps", "its memory"]
    publish("flat-rows", ["`max_tokens`", *header], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
