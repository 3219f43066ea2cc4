"""Cells to numbers, with decimal commas and thousands marks settled for a whole column."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from seqbatch._audio.manifests.table.names import unit_of
from seqbatch._base.arguments import Array
from seqbatch._plan.lengths import MAX_LENGTH

_NUMBER = re.compile(r"[-+]?(?=[.,]?\d)[\d.,'’ \xa0\u202f]{1,64}(?:[eE][-+]?\d{1,4})?")
_MISSING = re.compile(r"nan|n/?a|-?inf(inity)?|null|none|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_SPACED = re.compile(r"\d{1,3}(?:['’ \xa0\u202f]\d{3})+(?:[.,]\d+)?")
_GROUPED = {
    ",": re.compile(r"[1-9]\d{0,2}(?:,\d{3})+(?:\.\d+)?"),
    ".": re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?"),
}


class CellError(ValueError):
    """Its arguments are the reason, and the row from 0."""


def looks_numeric(cell: Any) -> bool:
    """True of a number however spelled, and of the usual words for a missing one."""
    if isinstance(cell, str):
        cell = cell.strip('"')
        return bool(_NUMBER.fullmatch(cell) or _MISSING.fullmatch(cell))
    return isinstance(cell, int | float) and not isinstance(cell, bool)


def _dot_may_group(name: str, delimiter: str | None) -> bool:
    """Whether 1.234 in this column might mean 1234."""
    unit = unit_of(name)
    return unit in ("counts", "samples") or (delimiter == ";" and unit != "seconds")


def parse_column(cells: Sequence[Any], name: str, delimiter: str | None) -> Array:
    """Finite, non-negative float64 values, or an error at the first bad cell."""
    values = _quick_parse(cells, _dot_may_group(name, delimiter))
    if values is None:
        cells = [cell.strip('"') if isinstance(cell, str) else cell for cell in cells]
        texts = [(cell, row) for row, cell in enumerate(cells) if isinstance(cell, str)]
        grouping = _grouping_mark(texts, name, delimiter)
        values = np.array([_number(cell, grouping) for cell in cells], np.float64)
    good = (values >= 0) & (values < MAX_LENGTH)
    if not good.all():
        row = int(good.argmin())
        found = "is empty" if cells[row] in ("", None) else f"holds {cells[row]!r:.60}"
        raise CellError(
            f"column {name!r} {found}, where a finite number, not negative, is needed. Correct "
            "or remove that row.",
            row,
        )
    return values


def _quick_parse(cells: Sequence[Any], may_group: bool) -> Array | None:
    """None unless every cell is a number as a program writes it."""
    try:
        if not (cells and isinstance(cells[0], str)):
            return np.array(cells, np.float64) if set(map(type, cells)) <= {int, float} else None
        allowed = b"0123456789" if may_group else b"0123456789."
        others = "".join(cells).encode().translate(None, allowed)
        return None if others else np.fromiter(map(float, cells), np.float64, len(cells))
    except (TypeError, ValueError, OverflowError):
        return None


def _grouping_mark(texts: list[tuple[str, int]], name: str, delimiter: str | None) -> str:
    """The mark that separates thousands in this column, or "" for none."""
    for mark, other in (",.", ".,"):
        marked = [(cell, row) for cell, row in texts if mark in cell]
        if not marked or not all(_GROUPED[mark].fullmatch(cell) for cell, _ in marked):
            continue
        if any(cell.count(mark) > 1 or other in cell for cell, _ in marked):
            return mark
        groups = _groups(mark, [cell for cell, _ in texts], name, delimiter)
        if groups is None:
            cell, row = marked[0]
            raise CellError(
                f"{cell!r} in column {name!r} may be {cell.replace(mark, '')} or "
                f"{float(cell.replace(mark, '.'))} with a decimal mark. Save the file without "
                "thousands separators, and with decimal points only where there are fractions.",
                row,
            )
        if groups:
            return mark
    return ""


def _groups(mark: str, cells: list[str], name: str, delimiter: str | None) -> bool | None:
    """Whether a mark before three digits separates thousands, or None if nothing tells."""
    bare = [cell for cell in cells if mark not in cell]
    unit = unit_of(name)
    if any(_number(cell, "") >= 1000 for cell in bare if "." not in cell):
        return False  # large numbers go without it
    if mark == "." and not _dot_may_group(name, delimiter):
        return False
    if unit not in ("counts", "samples"):
        if mark == "," and any("." in cell for cell in cells):
            return True
        if mark == "," and (delimiter == ";" or (unit == "seconds" and not bare)):
            return False
        return None
    # A count has no fraction, but may be written with three decimals.
    usual_decimal_mark = "," if delimiter == ";" else "."
    if not bare and all(cell.endswith(f"{mark}000") for cell in cells):
        if mark == usual_decimal_mark:
            return False
        return True if delimiter == "," else None
    is_doubtful = mark == "." and (delimiter == "," or (delimiter != ";" and not bare))
    return None if is_doubtful else True


def _number(cell: Any, grouping: str) -> float:
    try:
        if not isinstance(cell, str):
            return float(cell) if looks_numeric(cell) else math.nan
        if _SPACED.fullmatch(cell):
            cell = re.sub(r"['’\s]", "", cell)
        return math.nan if "_" in cell else float(cell.replace(grouping, "").replace(",", "."))
    except (ValueError, OverflowError):
        return math.nan
