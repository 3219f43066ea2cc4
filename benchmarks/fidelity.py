"""Whether the benchmark's samples per second are those of a whole timed epoch."""

import subprocess
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks import corpora
from benchmarks.harness import DOCS, publish, race
from seqbatch import BucketSampler, PadCollator
from seqbatch._cli.models import Training
from seqbatch.audio import MFCCDataset
from seqbatch.bench import benchmark


def compare(name, dataset, bucket_size):
    step = Training("lstm", torch.device("cpu"))
    result = benchmark(dataset, step, batch_size=32, bucket_sizes=[bucket_size], seconds=20)

    def epoch(size):
        sampler = BucketSampler.from_dataset(dataset, 32, bucket_size=size)
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=PadCollator())
        return lambda: [step(batch) for batch in loader]

    times = race(*(epoch(row.bucket_size) for row in result.rows), rounds=3, summary=np.mean)
    for row, seconds in zip(result.rows, times, strict=True):
        whole, said = len(dataset) / seconds, row.samples_per_second
        size = "plain shuffling" if row is result.rows[-1] else row.bucket_size
        yield [name, size, f"{said:,.0f}", f"{whole:,.0f}", f"{said / whole - 1:+.0%}"]


def main():
    rng = np.random.default_rng(0)
    lengths = rng.choice(corpora.shared()["AMI"], 1000, replace=False)
    ami = [rng.standard_normal((length, 13), np.float32) for length in lengths]
    fsdd = MFCCDataset(corpora.DATA / "fsdd")
    rows = [*compare("FSDD", fsdd, 300), *compare("AMI, 1,000 turns", ami, 128)]
    publish("fidelity", ["data", "bucket size", "benchmark", "whole epoch", "error"], rows)
    command = [sys.executable, "-m", "seqbatch", "bench", "fsdd", "--seconds", "60"]
    subprocess.run([*command, "--output", DOCS / "bench.png"], cwd=corpora.DATA, check=True)


if __name__ == "__main__":
    main()
