"""Whether the benchmark's speed-ups and advice are those of whole timed epochs."""

import contextlib
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import corpora
from benchmarks.harness import DOCS, publish
from seqbatch import BucketSampler, PadCollator
from seqbatch._cli.stand_in import Training
from seqbatch.audio import MFCCDataset
from seqbatch.bench import benchmark

RUNS = 10
TURN = 5  # steps. A step's page faults depend on the one before, which should be of the same row.
HEADER = [
    *("data", "model", "machine", "worst row's error: median, and largest", "runs on target"),
    *("recommended row's loss, at most", "runs with a note", "typical `speedup_spread`"),
    "true speed-up within two of it",
]


def whole_epochs(dataset, step, batch_size, rows, lengths):
    """Each row's samples per second. The rows take turns, or the machine's drift would decide."""
    samplers = [BucketSampler(lengths, batch_size, bucket_size=row.bucket_size) for row in rows]
    loaders = [DataLoader(dataset, batch_sampler=s, collate_fn=PadCollator()) for s in samplers]
    seconds, rng = np.zeros(len(rows)), np.random.default_rng(0)
    epochs = 12 if len(dataset) < 1000 else 3  # a small set's padding swings from epoch to epoch
    for _ in range(epochs):
        passes = [iter(loader) for loader in loaders]
        for _ in range(0, len(samplers[0]), TURN):
            for place in rng.permutation(len(rows)):
                began = time.perf_counter()
                for batch in islice(passes[place], TURN):
                    step(batch)
                seconds[place] += time.perf_counter() - began
    return epochs * len(dataset) / seconds


@contextlib.contextmanager
def one_busy_core():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def judge(results, truth, busy):
    rows = results[0].rows
    said, spread = (
        np.array([[getattr(row, name) for row in result.rows[:-1]] for result in results])
        for name in ("speedup", "speedup_spread")
    )
    true_speedups = truth[:-1] / truth[-1]
    worst = abs(said / true_speedups - 1).max(axis=1)
    noted = np.array([any("may be off" in note for note in result.notes) for result in results])
    on_target = (worst <= 0.15) | noted if busy else worst <= 0.1
    best = max(speed for speed, row in zip(truth, rows, strict=True) if row.repeat_rate <= 0.25)
    chosen = min(truth[result.rows.index(result.recommended)] for result in results)
    return [
        f"{np.median(worst):.1%}, {worst.max():.1%}",
        f"{on_target.sum()} of {len(results)}",
        f"{max(0, 1 - chosen / best):.1%}",
        f"{noted.sum()} of {len(results)}",
        f"{np.median(spread / said):.1%}",
        f"{np.mean(abs(said - true_speedups) <= 2 * spread):.0%}",
    ]


def compare(dataset, batch_size, model):
    step = Training(model, torch.device("cpu"))

    def runs(count):
        return [benchmark(dataset, step, batch_size=batch_size, seconds=10) for _ in range(count)]

    quiet = runs(RUNS // 2)
    truth = whole_epochs(dataset, step, batch_size, quiet[0].rows, quiet[0].lengths)
    yield ["quiet", *judge(quiet + runs(RUNS // 2), truth, busy=False)]
    with one_busy_core():
        yield ["one busy core", *judge(runs(RUNS // 2), truth, busy=True)[:-2], "", ""]


def datasets():
    rng, turns = np.random.default_rng(0), corpora.shared()["AMI"]
    lengths = rng.choice(turns[turns <= 1000], 400, replace=False)
    ami = [rng.standard_normal((length, 13), np.float32) for length in lengths]
    return {"FSDD": (MFCCDataset(corpora.DATA / "fsdd"), 32), "AMI": (ami, 16)}


def main():
    table = [
        [name, title, *row]
        for name, data in datasets().items()
        for title in ("LSTM", "Transformer")
        for row in compare(*data, title.lower())
    ]
    publish("fidelity", HEADER, table)
    command = [sys.executable, "-m", "seqbatch", "bench", "fsdd", "--output", DOCS / "bench.png"]
    subprocess.run(command, cwd=corpora.DATA, check=True)


if __name__ == "__main__":
    main()
