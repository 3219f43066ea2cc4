"""Does bucketing cost accuracy? Means of eight seeds, with their standard errors."""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import digits
import encoder
import numpy as np
import tagger
import torch
from torch import nn

from benchmarks import accuracy_tasks as tasks
from benchmarks import speech_jobs
from benchmarks.corpora import DATA
from benchmarks.harness import publish, race, without_numba
from seqbatch import BucketSampler, Pad, StepSampler, UnbiasedLoss, masked_loss, scan_lengths
from seqbatch.audio import MFCCDataset

SEEDS = 8
BATCH_SIZE = 32


@dataclass(frozen=True)
class Way:
    make_sampler: Callable
    is_weighted: bool | None  # None leaves the loss to the example
    options: dict = field(default_factory=dict)  # for the task's `train`


@dataclass(frozen=True)
class Task:
    data: tuple  # for training, and for the test
    train: Callable  # yields the model after each epoch
    score: Callable
    goal: str
    has_reached: Callable
    ways: dict


SHUFFLED = partial(BucketSampler, num_buckets=1)
WAYS = {
    "shuffled": Way(SHUFFLED, False),
    "bucketed, plain mean": Way(BucketSampler, False),
    "bucketed, `UnbiasedLoss`": Way(BucketSampler, True),
}


def percent(task):
    return lambda model, test: 100 * task.accuracy(model, test)


def learning_tasks():
    steps = Way(partial(StepSampler, micro_batches=2), True, {"accumulate": 2})
    with_layers = {"run": encoder.run_layers}
    return {
        "BiLSTM tagger": Task(
            tagger.load(DATA / "ud"),
            tagger.train,
            percent(tagger),
            "90%",
            lambda score: score >= 90,
            WAYS | {"`StepSampler`": steps},
        ),
        "Transformer tagger": Task(
            encoder.load(DATA / "ud"),
            partial(encoder.train, run=tasks.encoder_with_mask),
            percent(encoder),
            "82%",
            lambda score: score >= 82,
            WAYS | {"shuffled, `run_layers`": Way(SHUFFLED, False, with_layers)},
        ),
        "spoken digits": Task(
            digits.load(DATA / "fsdd"),
            digits.train,
            percent(digits),
            "95%",
            lambda score: score >= 95,
            {"shuffled": Way(SHUFFLED, None), "bucketed": Way(BucketSampler, None)},
        ),
        "language model": Task(
            tasks.next_words(DATA / "ud"),
            tasks.train_language_model,
            tasks.perplexity,
            "80",
            lambda score: score <= 80,
            WAYS,
        ),
    }


def trial(task, way, seed):
    """The final score, and the seconds of training: in all, and until an epoch met the goal."""
    training, test = task.data
    options = dict(way.options)
    if way.is_weighted is not None:
        loss_fn = nn.CrossEntropyLoss()
        plain = partial(masked_loss, loss_fn)
        options["criterion"] = UnbiasedLoss(loss_fn) if way.is_weighted else plain
    sampler = way.make_sampler(scan_lengths(training), BATCH_SIZE, seed=seed)
    spent = 0.0
    reached = np.inf
    began = time.perf_counter()
    for model in task.train(training, seed=seed, sampler=sampler, **options):
        spent += time.perf_counter() - began
        score = task.score(model, test)
        if task.has_reached(score):
            reached = min(reached, spent)
        began = time.perf_counter()
    return score, spent, reached


def mean_and_error(values, digits):
    error = np.std(values, ddof=1) / np.sqrt(len(values))
    return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"


def time_to_goal(times):
    missed = np.isinf(times).sum()
    return f"{missed} seeds miss it" if missed else f"{mean_and_error(times, 1)} s"


@without_numba  # the native route computes no padding, so it is as fast with any batches
def learning():
    for name, task in learning_tasks().items():
        ways = task.ways
        results = np.array(
            [[trial(task, way, seed) for way in ways.values()] for seed in range(SEEDS)]
        )
        rows = [
            [
                label,
                mean_and_error(scores, 2),
                f"{mean_and_error(spent, 1)} s",
                time_to_goal(reached),
            ]
            for label, (scores, spent, reached) in zip(
                ways, results.transpose(1, 2, 0), strict=True
            )
        ]
        measure = "test accuracy, %" if "%" in task.goal else "test perplexity"
        publish(name, ["batches", measure, "all epochs", f"time to {task.goal}"], rows)


def label_share():
    samples = tasks.with_adjectives(DATA / "ud")
    lengths = scan_lengths(samples)
    words = 1 + max(max(sample["input_ids"]) for sample in samples)
    share = np.mean([sample["labels"] for sample in samples])

    def predicted(make_model, classify, make_weights):
        found = []
        for seed in range(SEEDS):
            torch.manual_seed(seed)
            model = make_model(words)
            sampler = BucketSampler(lengths, max_tokens=tasks.MAX_TOKENS, seed=seed)
            classify(model, samples, sampler, make_weights())
            found.append(tasks.mean_probability(model, samples))
        return mean_and_error(found, 3)

    loops = {
        "a plain loop": (
            tasks.classify_in_a_loop,
            [nn.CrossEntropyLoss, lambda: UnbiasedLoss(nn.CrossEntropyLoss())],
        ),
        "`Trainer`": (tasks.classify_under_trainer, [lambda: False, lambda: True]),
    }
    models = {"reads the first word": tasks.FirstWord, "a small BERT": tasks.small_bert}
    rows = [
        [model, loop, f"{share:.3f}", *(predicted(make, classify, way) for way in ways)]
        for model, make in models.items()
        for loop, (classify, ways) in loops.items()
    ]
    publish("label share", ["model", "trained by", "true share", "plain mean", "weighted"], rows)


def cost():
    """On the batches of the denoising job."""
    with tempfile.TemporaryDirectory() as scratch:
        speech_jobs.record(Path(scratch))
        clean = MFCCDataset(Path(scratch) / "clean")
        sampler = BucketSampler.from_dataset(clean, BATCH_SIZE)
        batches = [Pad()([clean[index] for index in some]) for some in sampler]
    predictions = [torch.randn_like(batch.data).requires_grad_() for batch in batches]

    def epoch(criterion, with_backward):
        for prediction, batch in zip(predictions, batches, strict=True):
            loss = criterion(prediction, batch)
            if with_backward:
                torch.autograd.grad(loss, prediction)

    criteria = [partial(masked_loss, nn.MSELoss()), UnbiasedLoss(nn.MSELoss())]
    rows = []
    for name, with_backward in {"the call": False, "the call and its backward pass": True}.items():
        ways = [partial(epoch, criterion, with_backward) for criterion in criteria]
        plain, weighted = race(*ways, rounds=500)
        times = [f"{1e3 * seconds / len(batches):.3f} ms" for seconds in (plain, weighted)]
        rows.append([name, *times, f"{weighted / plain:.2f}×"])
    publish("loss cost", ["for each batch", "`masked_loss`", "`UnbiasedLoss`", "ratio"], rows)


if __name__ == "__main__":
    for part in (cost, label_share, learning):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
