"""The table that `benchmark` gives."""

import html
import textwrap
from dataclasses import dataclass, field

from seqbatch._base.arguments import Array
from seqbatch._base.pickling import Pickled
from seqbatch._diagnose.bench.table import PAGE_WIDTH, PLAN_COLUMNS, Columns, ResultTable

MOST_REPEATS = 0.25
BAND = 0.03  # rows within this share of the fastest count as equally fast


@dataclass(frozen=True)
class Row(Pickled):
    """One bucket size's figures. The measured ones are None where the row ran out of memory.

    Attributes:
        bucket_size: the mean number of samples in a bucket.
        batches: the batches in an epoch.
        padding: the share of the padded size that is padding.
        repeat_rate: the share of a sample's batch-mates that are with it again in the next epoch.
        samples_per_second: the throughput.
        spread: the standard error of `samples_per_second`, including noise that all rows share.
        speedup: the throughput over that of plain shuffling.
        tokens_per_second: the throughput without padding, in the unit of the lengths.
        data_wait: the share of the time that was spent waiting for a batch.
        peak_memory: the most bytes in use, on an accelerator.
        out_of_memory: whether a step ran out of memory.
        speedup_spread: the standard error of `speedup`, in which that shared noise cancels.
        shapes: the number of different batch shapes in an epoch.
    """

    bucket_size: int
    batches: int
    padding: float
    repeat_rate: float
    samples_per_second: float | None = None
    spread: float | None = None
    speedup: float | None = None
    tokens_per_second: float | None = None
    data_wait: float | None = None
    peak_memory: int | None = None
    out_of_memory: bool = False
    speedup_spread: float | None = None
    shapes: int | None = None


def speed(row: Row) -> float:
    return row.samples_per_second or 0.0


def eligible(rows: list[Row]) -> list[Row]:
    """The rows that are random enough to be recommended, or else the nearest to it."""
    timed = [row for row in rows if speed(row)]
    limit = max(MOST_REPEATS, min(row.repeat_rate for row in timed))
    return [row for row in timed if row.repeat_rate <= limit]


def by_rule(rows: list[Row]) -> Row:
    least = (1 - BAND) * max(map(speed, eligible(rows)))
    return max((row for row in eligible(rows) if speed(row) >= least), key=lambda r: r.bucket_size)


@dataclass(frozen=True, kw_only=True, repr=False)
class Result(ResultTable, Pickled):
    """What `benchmark` returns. It prints as a table, with a line to paste.

    Attributes:
        rows: a `Row` for each bucket size, in rising order. The last is plain shuffling.
        notes: sentences on what may have spoiled the run, and on the bottleneck.
        lengths: the samples' lengths, to hand to `BucketSampler`.
        unit: the unit of the lengths.
        samples: the number of samples.
        total_length: the sum of their lengths.
        batch_size: as given to `benchmark`.
        max_tokens: as given to `benchmark`.
        oversize: as given to `benchmark`.
        has_cost: whether `benchmark` was given a `cost`.
        source: the command's SOURCE, or "".
        fallback: the recommended bucket size if the run could not tell the best rows apart.
    """

    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    unit: str = "tokens"
    has_cost: bool = False
    lengths: Array | None = field(default=None, compare=False)
    fallback: int | None = None
    _MARK = "recommended"
    _UNSAVED = ("lengths", "fallback")
    # An earlier release's pickle has its fallback here, and may have another reason for it.
    _fallback = None
    _why = "the row nearest the default"

    @property
    def recommended(self) -> Row:
        """The row with the largest bucket size that is within 3% of the fastest.

        Only rows with a repeat rate of at most 25% count, or else the row that repeats least. If
        the timings cannot tell the best rows apart, it is the row nearest the sampler's default.
        """
        fallback = self.fallback or self._fallback
        return next((row for row in self.rows if row.bucket_size == fallback), by_rule(self.rows))

    def __repr__(self) -> str:
        return f"{self._heading()}\n\n{self._grid()}\n\n{self._footer()}"

    def _repr_html_(self) -> str:
        header, *body = self._cells()
        rows = [("th", header), *(("td", row) for row in body)]
        table = "".join(
            "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
            for tag, row in rows
        )
        footer = html.escape(self._footer())
        return f"<p>{html.escape(self._heading())}</p><table>{table}</table><pre>{footer}</pre>"

    def _columns(self) -> Columns:
        columns: Columns = {
            **PLAN_COLUMNS,
            "samples/s": lambda row: _amount(row.samples_per_second),
            "speed-up": lambda row: "-" if row.speedup is None else f"{row.speedup:.2f}x",
            "+/-": lambda row: f"{row.speedup_spread:.2f}" if row.speedup_spread else "-",
            f"{self.unit}/s": lambda row: _amount(row.tokens_per_second),
            "data wait": lambda row: "-" if row.data_wait is None else f"{row.data_wait:.0%}",
        }
        if any(row.peak_memory for row in self.rows):
            columns["peak MiB"] = lambda row: _amount(row.peak_memory and row.peak_memory / 2**20)
        return columns

    def _caps(self) -> str:
        return f"{super()._caps()}, cost=cost" if self.has_cost else super()._caps()

    def _footer(self, call: str | None = None) -> str:
        """The notes, and the line to paste. `call` is that line's start, up to the caps."""
        row = self.recommended
        call = call or f"BucketSampler({'lengths' if self.lengths is None else 'result.lengths'}"
        why = "the most random row within 3% of the fastest, among those that repeat at most 25%"
        if self.fallback or self._fallback:
            why = self._why
        elif row.repeat_rate > MOST_REPEATS:
            why = "the row that repeats least"
        notes = [textwrap.fill(f"Note: {note}", PAGE_WIDTH) for note in self.notes]
        line = f"{call}, {self._caps()}, bucket_size={row.bucket_size})"
        return "\n\n".join([*notes, f"Recommended, as {why}:\n    {line}"])


def _amount(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 10 else 2}f}"
