"""Work out a delimited file's separator and header from its first rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Literal

from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.numbers import looks_numeric
from seqbatch._audio.manifests.table.table import HEAD
from seqbatch._audio.manifests.text import file_error, lines_of

SPACE = " "  # as a delimiter, any run of white space
ONE_COLUMN = "\0"  # a delimiter that no text has
WORD = re.compile(r'"[^"]*"|[^ \t\n]+')  # a cell between spaces
_DELIMITERS = ("\t", ";", "|", ",", SPACE)
_MOST_TITLE_ROWS = 50
_DECIMAL = re.compile(r"\d+(,\d+)*")

Line = tuple[int, list[str]]  # the line's number, and its cells


@dataclass(frozen=True)
class TableLayout:
    delimiter: str
    names: list[str]  # "1", "2", ... where there is no header
    skip: int = 0  # lines before the data
    has_header: bool = False
    # Between tabs or bars: as the file shows, never special, or as each cell by itself shows.
    quoting: Literal["by file", "none", "by cell"] = "by file"


def text_lines(data: bytes, first: int = 1) -> Iterator[tuple[int, str]]:
    """The lines that hold more than separators, with their numbers."""
    return (item for item in enumerate(lines_of(data), first) if item[1].strip(" \t\n\xa0,;|"))


def is_comment(cell: str) -> bool:
    """Not every "#" starts one: a spreadsheet's errors do too, as in #DIV/0!."""
    return cell == "#" or cell.startswith(("# ", "## "))


def unquote(cell: str) -> str:
    cell = cell.strip()
    quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return cell[1:-1].replace('""', '"').strip() if quoted else cell


def split_line(line: str, delimiter: str) -> list[str]:
    """One line's cells, leniently."""
    if delimiter == SPACE:
        return [unquote(cell) for cell in WORD.findall(line)]
    if delimiter in ",;" and '"' in line:
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            return [cell.strip() for cell in cells]
        except csv.Error:
            pass  # reading the rows will report it, with its line
    return [unquote(cell) for cell in line.split(delimiter)]


def find_layout(data: bytes, path: Path, wanted: list[str]) -> TableLayout:
    """`wanted` are column names that the user gave, which help to find the header."""
    head = [(at, line.rstrip("\n")) for at, line in islice(text_lines(data), HEAD)]
    if not head:
        raise file_error(path, "the file is empty. It needs a row for each sample.")
    delimiter = _find_delimiter(head, path)
    rows = [(at, split_line(line, delimiter)) for at, line in head]
    width = _usual([len(cells) for _, cells in rows])
    header = _named_header(rows, width, wanted)
    header = _first_full_row(rows, width) if header is None else header
    at, cells = rows[header]
    if any(map(is_data, cells)) and not _names_an_index(cells):
        if header and rows[header - 1][0] == at - 1 and _is_unfilled(rows[header - 1][1], cells):
            at -= 1
        return TableLayout(delimiter, [str(number) for number in range(1, width + 1)], at - 1)
    return TableLayout(delimiter, [cells[0].lstrip("# "), *cells[1:]], at, has_header=True)


def _names_an_index(cells: list[str]) -> bool:
    """pandas and R leave the name of their column of row numbers empty."""
    are_names = cells[1:2] == ["0"] or not any(map(is_data, cells))
    return len(cells) > 1 and not cells[0] and all(cells[1:]) and are_names


def _is_unfilled(cells: list[str], below: list[str]) -> bool:
    """Whether what looks like a title is a row that lacks its numbers."""
    is_like = re.sub(r"\d+", "0", cells[0]) == re.sub(r"\d+", "0", below[0])
    is_an_id = len(cells) == len(below) and SPACE not in cells[0] and not is_data(below[0])
    return len(below) > 1 and (is_like or is_an_id)


def _usual(counts: list[int]) -> int:
    """The commonest count in the later rows, which are past any title."""
    return Counter(reversed(counts[len(counts) // 2 :])).most_common(1)[0][0]


def is_data(cell: str) -> bool:
    return looks_numeric(cell) or names.is_audio_file(cell)


def _find_delimiter(head: list[tuple[int, str]], path: Path) -> str:
    lines = [line for _, line in head]
    if hint := re.fullmatch(r'"?sep=([\t;|,])"?', lines[0]):  # Excel's own way to say it
        return hint[1]
    scores = {}
    for delimiter in _DELIMITERS:
        widths = [len(split_line(line, delimiter)) for line in lines]
        if _usual(widths) > 1:
            scores[delimiter] = widths.count(_usual(widths))
    later_lines = lines[len(lines) // 2 :]
    if SPACE in scores and len(scores) > 1 and not all(map(_ends_in_spaced_number, later_lines)):
        del scores[SPACE]  # spaces within cells
    best = max(scores, key=scores.__getitem__, default=ONE_COLUMN)
    if best == "," and scores.get(SPACE) == scores[","] and _ends_in_spaced_number(lines[0]):
        raise file_error(
            path,
            f"{lines[0]!r:.60} may hold a decimal comma or a separator. Add a header row.",
            head[0][0],
        )
    if best == SPACE and all(names.is_audio_file(unquote(line)) for line in later_lines):
        return ONE_COLUMN  # a list of paths with spaces in them
    return ONE_COLUMN if best == "," and _is_one_decimal_column(lines) else best


def _ends_in_spaced_number(line: str) -> bool:
    return bool(re.search(r"[^\s,;|] \d+(,\d+)?$", line[-80:].strip()))


def _is_one_decimal_column(lines: list[str]) -> bool:
    start = next((at for at, line in enumerate(lines) if _DECIMAL.fullmatch(line.strip())), None)
    if start is None or not all(_DECIMAL.fullmatch(line.strip()) for line in lines[start:]):
        return False
    if start:
        return "," not in lines[start - 1] and names.is_length(lines[start - 1])
    return any("," not in line for line in lines)


def _is_full(cells: list[str], width: int, filled: int) -> bool:
    return len(cells) == width and sum(map(bool, cells)) >= min(2, filled)


def _filled(rows: list[Line]) -> int:
    return _usual([sum(map(bool, cells)) for _, cells in rows])


def _named_header(rows: list[Line], width: int, wanted: list[str]) -> int | None:
    """The row that has a column name we know. Of a title and a header that both do, the later."""
    filled = _filled(rows)
    found = None
    data_rows = 0
    for place, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS]):
        if any(map(is_data, cells)):
            data_rows += _is_full(cells, width, filled)
            # One row like "Year,2024" can be part of a title; more are the data.
            if found is not None or data_rows >= min(width, 2):
                break
        elif _is_full(cells, width, filled):
            asked = any(names.same_name(cell, name) for cell in cells for name in wanted)
            next_is_data = place + 1 < len(rows) and any(map(is_data, rows[place + 1][1]))
            if asked or any(map(names.is_length, cells)):
                found = place if found is None or next_is_data else found
            elif found is None and any(map(names.is_path, cells)):
                found = place
    return found


def _first_full_row(rows: list[Line], width: int) -> int:
    """The header, or without one the first row of data."""
    filled = _filled(rows)
    for place, (_, cells) in enumerate(rows):
        if filled == 1 and any(map(is_data, cells)):
            has_header = place > 0 and len(rows[place - 1][1]) == width
            return place - 1 if has_header else place
        is_remark = is_comment(cells[0]) and not any(map(is_data, cells[1:]))
        starts_as_data = is_data(cells[0]) or (len(cells) == width and any(map(is_data, cells)))
        is_index_header = len(cells) == width and _names_an_index(cells)
        is_row = starts_as_data or _is_full(cells, width, filled) or is_index_header
        if filled > 1 and is_row and not is_remark:
            return place
    return 0
