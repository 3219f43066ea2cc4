"""How the tables of `benchmark` and `seqbatch plan` are shown and saved."""

import csv
import html
import io
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from seqbatch._base.atomic import atomic_write, user_path
from seqbatch._base.messages import printable
from seqbatch._diagnose.bench.plot import IMAGE_SUFFIXES, draw, require_matplotlib

FORMAT_VERSION = 1
PAGE_WIDTH = 100

Columns = dict[str, Callable[[Any], str]]
PLAN_COLUMNS: Columns = {
    "bucket size": lambda row: f"{row.bucket_size:,}",
    "batches": lambda row: f"{row.batches:,}",
    "padding": lambda row: f"{row.padding:.1%}",
    "repeat rate": lambda row: f"{row.repeat_rate:.1%}",
}


@dataclass(frozen=True, kw_only=True, repr=False)
class ResultTable:
    samples: int
    total_length: float
    batch_size: int | None
    max_tokens: Any
    oversize: str = "error"
    source: str = ""

    rows: Sequence[Any]
    _MARK: ClassVar[str]

    def _marked(self) -> Any:
        raise NotImplementedError

    def _columns(self) -> Columns:
        raise NotImplementedError

    def _footer(self) -> list[str]:
        return []

    def _heading(self) -> str:
        source = f"{printable(self.source)}: " if self.source else ""
        return f"{source}{self.samples:,} samples, {self._caps()}"

    def _above(self) -> list[str]:
        return [self._heading()]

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

    def __repr__(self) -> str:
        header, *rows = self._cells()
        parts = [label.rpartition(" ") for label in header]
        in_two_lines = [[first for first, _, _ in parts], [last for _, _, last in parts]]
        for headers, gap in [([header], "  "), (in_two_lines, "  "), (in_two_lines, " ")]:
            lines = _aligned([*headers, *rows], gap)
            if max(map(len, lines)) <= PAGE_WIDTH:
                break
        return "\n".join([*self._above(), "", *lines, *self._footer()])

    def _repr_html_(self) -> str:
        header, *body = self._cells()
        rows = [("th", header), *(("td", row) for row in body)]
        table = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in rows
        )
        footer = html.escape("\n".join(self._footer()).strip())
        return f"<p>{html.escape(self._heading())}</p><table>{table}</table><pre>{footer}</pre>"

    def _as_json(self) -> dict[str, Any]:
        marked = self._marked()
        mark = {self._MARK: marked and marked.bucket_size}
        return {"format_version": FORMAT_VERSION, **asdict(self), **mark}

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
                file.write(json.dumps(self._as_json(), indent=2).encode() + b"\n")
            else:
                draw(self.rows, self._marked(), self._MARK, self._heading(), file, suffix)


def _aligned(table: list[list[str]], gap: str) -> list[str]:
    """To the right, but for the last column."""
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    return [gap.join(map(str.rjust, row, [*widths[:-1], 0])).rstrip() for row in table]


def check_output(path: Path) -> str:
    """The suffix, if `save` can write such a file."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".json", *IMAGE_SUFFIXES) or os.path.isdir(path):
        raise ValueError(
            f"Cannot save to {printable(path)}. Name a file that ends in .csv, .json, .png, .svg "
            "or .pdf."
        )
    if suffix in IMAGE_SUFFIXES:
        require_matplotlib()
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
    rows: list[PlanRow]
    _MARK: ClassVar[str] = "default"

    def _marked(self) -> PlanRow | None:
        return next((row for row in self.rows if row.default), None)

    def _columns(self) -> Columns:
        return {**PLAN_COLUMNS, "speed-up at most": lambda row: f"{row.speedup_bound:.2f}x"}
