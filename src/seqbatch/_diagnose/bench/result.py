"""The table that `benchmark` gives."""

import textwrap
from dataclasses import InitVar, dataclass, field
from typing import ClassVar

from seqbatch._base.arguments import Array
from seqbatch._base.pickling import Pickled
from seqbatch._diagnose.bench.table import PAGE_WIDTH, PLAN_COLUMNS, Columns, ResultTable

MOST_REPEATS = 0.25
BAND = 0.03  # rows within this share of the fastest count as equally fast


@dataclass(frozen=True)
class Row(Pickled):
    """One bucket size's figures. The measured ones are None where the row ran out of memory.

    Attributes:
        bucket_size: the samples that are sorted together.
        batches: the batches in an epoch.
        padding: the share of the padded size that is padding.
        repeat_rate: the share of a sample's batch-mates that are with it again in the next epoch.
        samples_per_second: the throughput.
        spread: the standard error of `samples_per_second`.
        speedup: the throughput over that of plain shuffling.
        tokens_per_second: the throughput without padding, in the unit of the lengths.
        data_wait: the share of the time that was spent waiting for a batch.
        peak_memory: the most bytes in use, on an accelerator.
        out_of_memory: whether a step ran out of memory.
        speedup_spread: the standard error of `speedup`.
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
    """

    rows: list[Row]
    notes: list[str] = field(default_factory=list)
    unit: str = "tokens"
    has_cost: bool = False
    # These are not dataclass fields, so that `dataclasses.asdict` stays small, and fit for JSON.
    lengths: InitVar[Array | None] = None
    _fallback: InitVar[int | None] = None  # the bucket size, where the run was too noisy
    _call: InitVar[str | None] = None  # the start of the line to paste
    _caption: InitVar[str | None] = None  # to show above the table
    _MARK: ClassVar[str] = "recommended"
    _why = "the row nearest the default"  # what the fallback is

    def __post_init__(
        self, lengths: Array | None, fallback: int | None, call: str | None, caption: str | None
    ) -> None:
        vars(self).update(lengths=lengths, _fallback=fallback, _call=call, _caption=caption)

    @property
    def recommended(self) -> Row:
        """Of the rows that repeat at most a quarter, the most random within 3% of the fastest.

        Where the run cannot tell them apart, the one nearest the sampler's default.
        """
        fallback = (row for row in self.rows if row.bucket_size == vars(self)["_fallback"])
        return next(fallback, None) or by_rule(self.rows)

    def _marked(self) -> Row:
        return self.recommended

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

    def _above(self) -> list[str]:
        caption = vars(self).get("_caption")
        return (
            [self._heading(), textwrap.fill(caption, PAGE_WIDTH)] if caption else super()._above()
        )

    def _footer(self) -> list[str]:
        given = vars(self)
        row = self.recommended
        lengths = "lengths" if given["lengths"] is None else "result.lengths"
        call = given["_call"] or f"BucketSampler({lengths}"
        why = "the most random row within 3% of the fastest that repeats at most 25%"
        if given["_fallback"]:
            why = self._why
        elif row.repeat_rate > MOST_REPEATS:
            why = "the row that repeats least"
        return [
            *("\n" + textwrap.fill(f"Note: {note}", PAGE_WIDTH) for note in self.notes),
            f"\nRecommended, as {why}:",
            f"    {call}, {self._caps()}, bucket_size={row.bucket_size})",
        ]


def _amount(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 10 else 2}f}"
