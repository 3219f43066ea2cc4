"""Padding at an equal repeat rate, against transformers' LengthGroupedSampler."""

from functools import cache

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from benchmarks import corpora, figures, peers
from benchmarks.harness import DOCS, publish
from seqbatch import BucketSampler


def dial(lengths):
    """Our (padding, repeat rate) as a function of the number of buckets."""

    @cache
    def point(count):
        sampler = BucketSampler(lengths, 32, num_buckets=count)
        return figures.describe(lengths, [list(sampler) for _ in range(12)])

    return point


def padding_at(point, repeat_rate):
    low, high = 1, 128
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if point(middle)[1] > repeat_rate else (middle, high)
    paddings, rates = zip(point(low), point(high), strict=True)
    return np.interp(repeat_rate, rates, paddings)


def draw(axes, name, lengths, point, grouped):
    paddings, rates = zip(*(point(2**power) for power in range(8)), strict=True)
    axes.loglog(rates, paddings, "o-", markersize=4, label="seqbatch, 1 to 128 buckets")
    shuffled = [peers.shuffled(len(lengths), 32, seed) for seed in range(3)]
    lhotse = peers.lhotse_epochs(lengths, 3, max_cuts=32, max_duration=1e12)
    others = {
        "LengthGroupedSampler": ("s", grouped),
        "Lhotse, 30 buckets": ("D", figures.describe(lengths, lhotse)),
        "plain shuffling": ("x", figures.describe(lengths, shuffled)),
    }
    for label, (marker, (padding, rate)) in others.items():
        axes.plot(rate, padding, marker, markersize=8, label=label)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{100 * value:g}%"))
        axis.set_minor_formatter(NullFormatter())
    axes.set_title(name)
    axes.grid(alpha=0.25)


def main():
    tables = {**corpora.shared(), **corpora.other_shapes(), "GSM8K, pairs": corpora.table("GSM8K")}
    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels, rows, ratios = list(figure.subplots(2, 3).flat), [], []
    for (name, lengths), axes in zip(tables.items(), panels + [None] * len(tables), strict=False):
        keys = lengths.reshape(len(lengths), -1).sum(axis=1).tolist()
        grouped = figures.describe(lengths, [peers.length_grouped(keys, 32, s) for s in range(6)])
        point = dial(lengths)
        ours = padding_at(point, grouped[1])
        ratios.append(ours / grouped[0])
        rows.append(
            [name, f"{grouped[1]:.2%}", f"{grouped[0]:.2%}", f"{ours:.2%}", f"{ratios[-1]:.2f}"]
        )
        if axes is not None:
            draw(axes, name, lengths, point, grouped)
    mean = np.exp(np.log(ratios[:5]).mean())
    rows.insert(5, ["**geometric mean of these five**", "", "", "", f"**{mean:.2f}**"])
    publish("padding", ["lengths", "repeat rate", "its padding", "our padding", "ratio"], rows)
    figure.supxlabel("repeat rate")
    figure.supylabel("padding")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(DOCS / "padding.png", dpi=100)


if __name__ == "__main__":
    main()
