"""The rows of a JSON Lines file, or of a JSON list."""

import json
import re
from array import array
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.table.names import same_name
from seqbatch._audio.manifests.table.table import HEAD, Table
from seqbatch._audio.manifests.text import file_error, lines_of

MAX_COLUMNS = 1000
_DECODER = json.JSONDecoder()
Row = tuple[int, dict[str, Any]]  # the line's number, or in a list the entry's, and the object


def is_json(data: bytes) -> bool:
    starts_so = re.match(rb'\s*(\{\s*["\'}]|\{\s*$|\[\s*[\d{"\[\]])', data)
    return bool(starts_so or re.match(rb'[^\n,;]*\n\{"', data))  # or under a stray first line


class JsonText:
    def __init__(self, data: bytes, path: Path) -> None:
        self._data = data
        self._path = path

    @cached_property
    def _whole(self) -> Any:
        return self._parse(self._data.decode(), 1)

    def keyed(self) -> dict[str, dict[str, Any]] | None:
        """The file, if it is one object of objects."""
        starts_so = re.match(rb'\s*\{\s*"[^"\n]*"\s*:\s*\{', self._data)
        if not starts_so or re.search(rb"\}\s*\n\s*\{", self._data):  # one object after another
            return None
        return self._whole if set(map(type, self._whole.values())) == {dict} else None

    def rows(self) -> Iterator[Row]:
        if re.match(rb"\s*\[", self._data):
            yield from enumerate(map(_as_row, self._whole), 1)
            return
        for line, text in enumerate(lines_of(self._data), 1):
            if text.isspace():
                continue
            row = self._parse(text, line)
            if type(row) is not dict:
                raise file_error(self._path, "each line must be a JSON object, as in {...}.", line)
            yield line, row

    def _parse(self, text: str, line: int) -> Any:
        try:
            return _DECODER.decode(text.rstrip())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            reason = f"this is not valid JSON ({cause}). Write one whole JSON object on each line."
            raise file_error(self._path, reason, line + getattr(error, "lineno", 1) - 1) from None


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return {str(at): cell for at, cell in enumerate(value if type(value) is list else [value], 1)}


def as_table(rows: Iterator[Row], path: Path, wanted: list[str]) -> Table:
    """Lists and objects, which may be large, are kept only in the `wanted` columns."""
    columns: dict[str, list[Any]] = {}
    lines = array("q")
    head = list(islice(rows, HEAD))
    seen = {name for _, row in head[:1] for name in row if _is_left_out(name, head, wanted)}
    for line, row in chain(head, rows):
        if not seen.issuperset(row):
            columns |= {name: [None] * len(lines) for name in row if name not in seen}
            seen.update(row)
            if len(columns) > MAX_COLUMNS:
                reason = f"its rows have over {MAX_COLUMNS:,} different keys. Use the same in each."
                raise file_error(path, reason, line)
        for name, cells in columns.items():
            cells.append(row.get(name))
        lines.append(line)
    return Table(path, [*columns], lines, columns.values(), is_typed=True)


def _is_left_out(name: str, head: list[Row], wanted: list[str]) -> bool:
    is_needed = any(same_name(name, other) for other in ("channel_selector", "_skipme", *wanted))
    return not is_needed and all(isinstance(row.get(name), list | dict) for _, row in head)
