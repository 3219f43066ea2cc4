"""BinPackSampler against TRL's best-fit-decreasing packer."""

from functools import partial

import datasets
import numpy as np
from trl import pack_dataset

from benchmarks import corpora, figures
from benchmarks.harness import publish, race, without_numba
from seqbatch import BinPackSampler


def trl_epoch(lengths, budget, seed):
    """Each sample's tokens are its own index, so that the bins can be read back."""
    order = np.random.default_rng(seed).permutation(len(lengths))
    dataset = datasets.Dataset.from_dict({"input_ids": [np.full(lengths[i], i) for i in order]})
    packed = pack_dataset(dataset, budget, "bfd", map_kwargs={"batch_size": None})
    return [np.unique(row).tolist() for row in packed.with_format("numpy")["input_ids"]]


def first_batch_of(lengths):
    return next(iter(BinPackSampler(lengths, max_tokens=8192)))


def main():
    datasets.disable_progress_bars()
    imdb, rows = corpora.table("IMDB")[:, 0], []
    cases = {"IMDB": (imdb, 8192), "GSM8K": (corpora.table("GSM8K").sum(axis=1), 2048)}
    for name, (lengths, budget) in cases.items():
        sampler = BinPackSampler(lengths, max_tokens=budget)
        contenders = {
            "TRL": [trl_epoch(lengths, budget, seed) for seed in range(3)],
            "BinPackSampler": [list(sampler) for _ in range(3)],
        }
        for label, epochs in contenders.items():
            fill = lengths.sum() / (budget * np.mean([len(epoch) for epoch in epochs]))
            repeats = figures.repeat_rate(epochs)
            rows.append([f"{name}, {budget:,}", label, f"{fill:.2%}", f"{repeats:.2%}"])
    publish("packing", ["lengths, `max_tokens`", "packer", "fill", "repeat rate"], rows)
    rows = []
    for count in (10**6, 10**7):
        first_batch = partial(first_batch_of, np.random.default_rng(0).choice(imdb, count))
        assert first_batch() == without_numba(first_batch)()
        slow, fast = race(without_numba(first_batch), first_batch, rounds=2)
        rows.append([f"{count:,}", f"{slow:.1f} s", f"{fast:.2f} s", f"{slow / fast:.1f}×"])
    publish("packing-time", ["samples", "without Numba", "with it", "speed-up"], rows)


if __name__ == "__main__":
    main()
