"""What the quotes in a delimited file are for."""

import csv
import re
from collections.abc import Iterator
from enum import Enum

from seqbatch._audio.manifests.table.layout import (
    SPACE,
    Line,
    TableLayout,
    is_blank,
    is_comment,
    unquote,
)
from seqbatch._audio.manifests.table.numbers import looks_numeric
from seqbatch._audio.manifests.text import lines_of

_QUOTED = r'"[^"]*(?:""[^"]*)*"'


class Quotes(Enum):
    NONE = "there are none"
    TEXT = "they are part of the text, as in transcripts"
    ESCAPED = "they are text too, but for a cell in quotes that has doubled ones inside"
    AROUND_CELLS = "they stand around cells, each on one line"
    CSV = "a cell in quotes may hold anything"


def find_quotes(body: bytes, layout: TableLayout) -> Quotes:
    """Between tabs or bars they are text, unless a CSV writer plainly made the file."""
    delimiter = layout.delimiter
    width = len(layout.names)
    if b'"' not in body:
        return Quotes.NONE
    if delimiter is None or delimiter == SPACE:
        return Quotes.AROUND_CELLS
    if delimiter in ",;":
        return Quotes.CSV
    if layout.quoting == "none" or not re.search(rb'[\t|\n] *"', b"\n" + body):
        return Quotes.TEXT
    quoted = re.compile(_QUOTED)
    is_written = False
    has_bare_text = False
    for line in lines_of(body):
        cells = [cell.strip() for cell in line.split(delimiter)]
        if is_blank(line) or (len(cells) != width and is_comment(cells[0])):
            continue
        if len(cells) != width:
            return Quotes.CSV if _is_csv(body, delimiter, width) else Quotes.ESCAPED
        for cell in cells:
            if quoted.fullmatch(cell):
                is_written |= layout.quoting == "by file" and '""' in cell[1:-1]
            elif '"' in cell:
                return Quotes.ESCAPED
            else:
                has_bare_text = has_bare_text or not (cell == "" or looks_numeric(cell))
    return Quotes.CSV if is_written or not has_bare_text else Quotes.ESCAPED


def unescape(cell: str) -> str:
    """A cell under `Quotes.ESCAPED`.

    >>> [unescape(cell) for cell in ('"Say ""no"" now"', '"No."')]
    ['Say "no" now', '"No."']
    """
    return unquote(cell) if '""' in cell[1:-1] and re.fullmatch(_QUOTED, cell) else cell


def has_only_plain_quotes(body: bytes, delimiter: str) -> bool:
    """Whether each quote belongs to a cell that is in quotes from end to end, on one line."""
    inside = f"[^{re.escape(delimiter)}\\n]"
    cell = rf'"(?<!{inside}")[^"\n]*(?:""[^"\n]*)*"(?!{inside})'
    return b'"' not in re.sub(cell.encode(), b"", body)


def _is_csv(body: bytes, delimiter: str, width: int) -> bool:
    """Whether quotes explain each line that has too many or too few cells."""
    try:
        rows = csv_rows(body, delimiter, 1)
        return all(len(cells) == width or is_comment(cells[0]) for _, cells in rows)
    except csv.Error:
        return False


def csv_rows(body: bytes, delimiter: str, first_line: int) -> Iterator[Line]:
    """Strictly, or a quote that is never closed would swallow rows. An error gains its line."""
    if b'" ' in body:  # the reader takes no spaces after a closing quote
        cell = rf"(?:^|(?<={re.escape(delimiter)})) *({_QUOTED}) *"
        body = re.sub(cell.encode(), rb"\1", body, flags=re.MULTILINE)
    reader = csv.reader(lines_of(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    number = first_line
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield number, stripped
            number = first_line + reader.line_num
    except csv.Error as error:
        raise csv.Error(str(error), number) from None
