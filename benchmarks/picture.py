"""The README's picture: the same samples in shuffled batches, and in those of `BucketSampler`."""

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness import DOCS
from seqbatch import BucketSampler

BATCH_SIZE = 8
REAL = "#2a6fb0"
PADDING = "#f2c4a0"


def draw(axes, lengths, title, plan):
    for number, batch in enumerate(plan):
        rows = number * (BATCH_SIZE + 2) + np.arange(len(batch))
        axes.barh(rows, lengths[batch].max(), color=PADDING, label=None if number else "padding")
        axes.barh(rows, lengths[batch], color=REAL, label=None if number else "real steps")
    middles = np.arange(len(plan)) * (BATCH_SIZE + 2) + (BATCH_SIZE - 1) / 2
    axes.set_yticks(middles, [f"batch {number + 1}" for number in range(len(plan))])
    axes.set(title=f"{title}: {plan.padding:.0%} padding", xlabel="steps")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)


def main():
    lengths = np.random.default_rng(0).lognormal(3.5, 0.7, 4 * BATCH_SIZE).astype(int) + 1
    figure = Figure(figsize=(9, 3), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    draw(left, lengths, "Shuffled", BucketSampler(lengths, BATCH_SIZE, num_buckets=1).plan())
    draw(right, lengths, "Bucketed", BucketSampler(lengths, BATCH_SIZE, num_buckets=4).plan())
    left.invert_yaxis()
    figure.legend(*right.get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(DOCS / "buckets.png", dpi=110)


if __name__ == "__main__":
    main()
