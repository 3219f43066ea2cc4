"""How the tables of `benchmark` and `seqbatch plan` are shown, saved and plotted."""

import csv
import importlib.util
import io
import json
import os
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO, ClassVar

from seqbatch._base.atomic import atomic_write, user_path
from seqbatch._base.messages import printable

FORMAT_VERSION = 1
PAGE_WIDTH = 100
_IMAGE_SUFFIXES = (".png", ".svg", ".pdf")

Columns = dict[str, Callable[[Any], str]]
PLAN_COLUMNS: Columns = {
    "bucket size": lambda row: f"{row.bucket_size:,}",
    "batches": lambda row: f"{row.batches:,}",
    "padding": lambda row: f"{row.padding:.1%}",
    "repeat rate": lambda row: f"{row.repeat_rate:.1%}",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class ResultTable:
    """What both kinds of table share."""

    samples: int
    total_length: float
    batch_size: int | None
    max_tokens: Any
    oversize: str = "error"
    source: str = ""

    rows: Sequence[Any]
    _MARK: ClassVar[str]  # names the property that gives the row to point out, or None
    _UNSAVED: ClassVar[tuple[str, ...]] = ()  # the fields that are left out of JSON

    def _columns(self) -> Columns:
        raise NotImplementedError

    def _marked(self) -> Any:
        return getattr(self, self._MARK)

    def _heading(self) -> str:
        source = f"{printable(self.source)}: " if self.source else ""
        return f"{source}{self.samples:,} samples, {self._caps()}"

    def _caps(self) -> str:
        caps = {"batch_size": self.batch_size, "max_tokens": self.max_tokens}
        caps["oversize"] = None if self.oversize == "error" else f'"{self.oversize}"'
        return ", ".join(f"{name}={cap}" for name, cap in caps.items() if cap is not None)

    def _cells(self) -> list[list[str]]:
        columns = self._columns()
        rows = [[*(show(row) for show in columns.values()), self._remark(row)] for row in self.rows]
        return [[*columns, ""], *rows]

    def _remark(self, row: Any) -> str:
        if row is self._marked():
            return f"<- {self._MARK}"
        if getattr(row, "out_of_memory", False):
            return "out of memory"
        return "plain shuffling" if row.bucket_size == self.samples else ""

    def _grid(self) -> str:
        """The cells as text, in the roomiest layout that fits the page."""
        header, *rows = self._cells()
        parts = [label.rpartition(" ") for label in header]
        in_two_lines = [[first for first, _, _ in parts], [last for _, _, last in parts]]
        for headers, gap in [([header], "  "), (in_two_lines, "  "), (in_two_lines, " ")]:
            lines = _aligned([*headers, *rows], gap)
            if max(map(len, lines)) <= PAGE_WIDTH:
                break
        return "\n".join(lines)

    def _as_json(self) -> str:
        saved = {name: value for name, value in asdict(self).items() if name not in self._UNSAVED}
        marked = self._marked()
        saved[self._MARK] = marked and marked.bucket_size
        return json.dumps({"format_version": FORMAT_VERSION, **saved}, indent=2)

    def _as_csv(self) -> str:
        # A spreadsheet would run a name that starts like a formula.
        source = printable(self.source)
        if source.lstrip().startswith(tuple("=+-@")):
            source = f"'{source}"
        shared = {"source": source, "format_version": FORMAT_VERSION}
        rows = [{**asdict(row), self._MARK: row is self._marked(), **shared} for row in self.rows]
        text = io.StringIO()
        writer = csv.DictWriter(
            text, list(rows[0]), lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC
        )
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table or its plot, atomically.

        Args:
            path: a .csv or .json file, or a .png, .svg or .pdf plot, which needs matplotlib.
        """
        suffix = check_output(user_path(path))
        with atomic_write(user_path(path)) as file:
            if suffix == ".csv":
                file.write(self._as_csv().encode())
            elif suffix == ".json":
                file.write(f"{self._as_json()}\n".encode())
            else:
                draw(self, file, suffix)


def _aligned(table: list[list[str]], gap: str) -> list[str]:
    """To the right, but for the last column."""
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    return [gap.join(map(str.rjust, row, [*widths[:-1], 0])).rstrip() for row in table]


def check_output(path: Path) -> str:
    """The suffix, if `save` can write such a file."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".json", *_IMAGE_SUFFIXES) or os.path.isdir(path):
        raise ValueError(
            f"Cannot save to {printable(path)}. Name a file that ends in .csv, .json, .png, .svg "
            "or .pdf."
        )
    if suffix in _IMAGE_SUFFIXES and importlib.util.find_spec("matplotlib") is None:
        raise ImportError(
            "A plot needs matplotlib, seqbatch's `plot` extra. Run: pip install matplotlib"
        )
    return suffix


def describe(lengths: Any, options: Any) -> dict[str, Any]:
    """The fields that both kinds of table have."""
    budgets = options.max_tokens
    total = float(lengths.sum(dtype=float))
    return {
        "samples": len(lengths),
        "total_length": total if lengths.dtype.kind == "f" else int(total),
        "batch_size": options.batch_size,
        "max_tokens": budgets[0] if budgets and len(budgets) == 1 else budgets,
        "oversize": options.oversize,
    }


@dataclass(frozen=True)
class PlanRow:
    bucket_size: int
    batches: int
    padding: float
    repeat_rate: float
    speedup_bound: float  # if time were in proportion to the padded size
    default: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class PlanTable(ResultTable):
    """The table of `seqbatch plan`."""

    rows: list[PlanRow]
    _MARK = "default"

    @property
    def default(self) -> PlanRow | None:
        return next((row for row in self.rows if row.default), None)

    def _columns(self) -> Columns:
        return {**PLAN_COLUMNS, "speed-up at most": lambda row: f"{row.speedup_bound:.2f}x"}


def draw(table: ResultTable, file: BinaryIO, suffix: str) -> None:
    """Speed, padding and repeat rate against bucket size."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    rows = table.rows
    figure = Figure(figsize=(7.5, 5.5), layout="constrained")
    above, below = figure.subplots(2, 1, sharex=True)
    figure.suptitle(textwrap.fill(table._heading(), 80), parse_math=False, usetex=False)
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
        if (marked := table._marked()) is not None:
            label = f"{table._MARK}: {marked.bucket_size:,}" if axes is above else None
            axes.axvline(marked.bucket_size, color="0.35", linestyle="--", label=label)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        axes.grid(alpha=0.25)
        axes.legend()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
        figure.savefig(file, format=suffix[1:], dpi=120)


def _draw_speed(axes: Any, rows: Sequence[Any]) -> None:
    if isinstance(rows[0], PlanRow):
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
        label += ", with its standard error against shuffling"
    axes.errorbar(
        [row.bucket_size for row in timed], speeds, errors, fmt="o-", capsize=3, label=label
    )
    failed = [row.bucket_size for row in rows if row.out_of_memory]
    if failed:
        axes.plot(failed, [0] * len(failed), "rx", clip_on=False, label="out of memory")
    axes.set_ylabel("samples per second")
