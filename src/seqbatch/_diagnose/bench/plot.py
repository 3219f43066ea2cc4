"""Speed, padding and repeat rate against bucket size."""

import importlib.util
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, BinaryIO

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")


def require_matplotlib() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError(
            "A plot needs matplotlib, seqbatch's `plot` extra. Run: pip install matplotlib"
        )


def draw(
    rows: Sequence[Any], marked: Any, mark: str, title: str, file: BinaryIO, suffix: str
) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    above, below = figure.subplots(2, 1, sharex=True)
    figure.suptitle(textwrap.fill(title, 80), parse_math=False, usetex=False)
    sizes = [row.bucket_size for row in rows]
    _draw_speed(above, rows)
    below.plot(sizes, [row.padding for row in rows], "s-", color="C1", label="padding")
    below.plot(sizes, [row.repeat_rate for row in rows], "^-", color="C2", label="repeat rate")
    below.yaxis.set_major_formatter(PercentFormatter(1))
    below.set(xscale="log", xlabel="bucket size (the largest is plain shuffling)")
    rotation = 30 if len(sizes) > 6 else 0
    below.set_xticks(sizes, [f"{size:,}" for size in sizes], rotation=rotation)
    below.minorticks_off()
    for axes in (above, below):
        if marked is not None:
            label = f"{mark}: {marked.bucket_size:,}" if axes is above else None
            axes.axvline(marked.bucket_size, color="0.35", linestyle="--", label=label)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.25)
        axes.legend()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=suffix[1:], dpi=120)


def _draw_speed(axes: Any, rows: Sequence[Any]) -> None:
    if hasattr(rows[0], "speedup_bound"):
        points = zip(*((row.bucket_size, row.speedup_bound) for row in rows), strict=True)
        axes.plot(*points, "o-", label="bound on the speed-up")
        axes.set_ylabel("times plain shuffling")
        return
    timed = [row for row in rows if not row.out_of_memory]
    speeds = [row.samples_per_second for row in timed]
    errors = None
    label = "throughput"
    if timed[0].speedup_spread is not None:
        errors = [row.speedup_spread * speeds[-1] for row in timed]
        label += " ± the speed-up's standard error"
    axes.errorbar(
        [row.bucket_size for row in timed], speeds, errors, fmt="o-", capsize=3, label=label
    )
    failed = [row.bucket_size for row in rows if row.out_of_memory]
    if failed:
        axes.plot(failed, [0] * len(failed), "rx", clip_on=False, label="out of memory")
    axes.set_ylabel("samples per second")
