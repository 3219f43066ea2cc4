"""The lengths that the benchmarks use."""

import os
from pathlib import Path

import numpy as np
from tagger import read_sentences

DATA = Path(os.environ["SEQBATCH_DATA"])
FILES = {
    "LibriSpeech": "librispeech",
    "Common Voice": "commonvoice",
    "AMI": "ami",
    "IMDB": "imdb",
    "GSM8K": "gsm8k",
}


def table(name):
    """All columns, as (N, k)."""
    path = DATA / "lengths" / f"{FILES[name]}.csv"
    return np.loadtxt(path, np.int64, delimiter=",", skiprows=1, ndmin=2)


def shared():
    return {name: table(name)[:, 0] for name in FILES}


def other_shapes():
    rng = np.random.default_rng(1)
    sentences = [s for part in ("dev", "test") for s in read_sentences(DATA / "ud" / f"{part}.tsv")]
    clusters = np.concatenate([rng.normal(60, 8, 12_000), rng.normal(900, 60, 6_000)])
    return {
        "UD sentences": np.array([len(sentence) for sentence in sentences]),
        "synthetic: 30 lengths": np.rint(rng.lognormal(2.1, 0.33, 60_000)).astype(int),
        "synthetic: 8 lengths": rng.integers(5, 13, 25_000),
        "synthetic: capped clips": np.minimum(rng.lognormal(7.1, 0.5, 22_000), 1000).astype(int),
        "synthetic: proteins": rng.lognormal(5.7, 0.75, 50_000).astype(int),
        "synthetic: uniform": rng.uniform(1, 20, 20_000),
        "synthetic: two clusters": clusters.astype(int),
    }


def budget(lengths):
    return int(max(32 * lengths.mean(), lengths.max()))
