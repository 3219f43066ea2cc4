"""BinPackSampler against TRL's best-fit-decreasing packer."""

import datasets
import numpy as np
from trl import pack_dataset

from benchmarks import corpora, figures
from benchmarks.harness import publish, race
from seqbatch import BinPackSampler


def trl_epoch(lengths, budget, seed):
    """Each sample's tokens are its own index, so that the bins can be read back."""
    order = np.random.default_rng(seed).permutation(len(lengths))
    dataset = datasets.Dataset.from_dict({"input_ids": [np.full(lengths[i], i) for i in order]})
    packed = pack_dataset(dataset, budget, "bfd", map_kwargs={"batch_size": None})
    return [np.unique(row).tolist() for row in packed.with_format("numpy")["input_ids"]]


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
    for count in (500_000, 1_000_000, 2_000_000):
        lengths = np.random.default_rng(0).choice(imdb, count)
        [seconds] = race(lambda some=lengths: list(BinPackSampler(some, max_tokens=8192)), rounds=3)
        rows.append([f"{count:,}", f"{seconds:.1f} s"])
    publish("packing-time", ["samples", "building and listing an epoch"], rows)


if __name__ == "__main__":
    main()
