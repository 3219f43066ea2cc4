"""The rows of a JSON Lines file, or of a JSON list."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from seqbatch._audio.manifests.table.cells import Cells
from seqbatch._audio.manifests.table.names import same_name
from seqbatch._audio.manifests.text import file_error, lines_of

MAX_COLUMNS = 1000
CHUNK = 48  # rows: so few that they are gone before the garbage collector would run
Chunk = tuple[Sequence[int], list[dict[str, Any]]]  # line numbers, or in a list entry numbers


class JsonText:
    def __init__(self, data: bytes, path: Path) -> None:
        self._data = data
        self._path = path
        self._is_list = re.match(rb"\s*\[", data) is not None

    @classmethod
    def of(cls, data: bytes, path: Path) -> "JsonText | None":
        is_json = re.match(rb'\s*(\{\s*["\'}]|\{\s*$|\[\s*[\d{"\[\]])', data)
        is_json = is_json or re.match(rb'[^\n,;]*\n\{"', data)  # under a stray first line
        return cls(data, path) if is_json else None

    @cached_property
    def _list(self) -> list[Any]:
        return list(self._parse(self._data.decode(), 1))

    @cached_property
    def keyed(self) -> dict[str, dict[str, Any]] | None:
        """The file, if it is one object of objects."""
        starts_so = re.match(rb'\s*\{\s*"[^"\n]*"\s*:\s*\{', self._data)
        if not starts_so or re.search(rb"\}\s*\n\s*\{", self._data):  # one object after another
            return None
        whole = self._parse(self._data.decode(), 1)
        return whole if set(map(type, whole.values())) == {dict} else None

    @cached_property
    def first(self) -> dict[str, Any]:
        """The first row, unless the file is keyed."""
        rows = [] if self.keyed else next(self.chunks(1), ((), []))[1]
        return rows[0] if rows else {}

    def chunks(self, size: int = CHUNK) -> Iterator[Chunk]:
        if self._is_list:
            for start in range(0, len(self._list), size):
                some = [*map(_as_row, self._list[start : start + size])]
                yield range(start + 1, start + 1 + len(some)), some
            return
        lines = lines_of(self._data)
        first = 1
        while texts := list(islice(lines, size)):
            numbers: Sequence[int] = range(first, first + len(texts))
            first += len(texts)
            try:
                rows = [*map(json.loads, texts)]
            except (ValueError, RecursionError):  # an empty line, or an error to be named
                numbers = [at for at, text in zip(numbers, texts, strict=True) if text.strip()]
                rows = [*map(self._parse, filter(str.strip, texts), numbers)]
            if set(map(type, rows)) - {dict}:
                line = next(
                    at for at, row in zip(numbers, rows, strict=True) if type(row) is not dict
                )
                raise file_error(self._path, "each line must be a JSON object, as in {...}.", line)
            if rows:
                yield numbers, rows

    def _parse(self, text: str, line: int) -> Any:
        try:
            return json.loads(text.rstrip())
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "it is nested too deeply, or a number is too long")
            line += getattr(error, "lineno", 1) - 1
            advice = "Write one whole JSON object on each line."
            raise file_error(
                self._path, f"this is not valid JSON ({reason}). {advice}", line
            ) from None


def _as_row(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return {str(at): cell for at, cell in enumerate(value if type(value) is list else [value], 1)}


def as_cells(chunks: Iterable[Chunk], path: Path, wanted: list[str]) -> Cells:
    """Lists and objects, which may be large, are kept only in the `wanted` columns."""
    columns: dict[str, list[Any]] = {}
    lines = array("q")
    left_out = set()
    for numbers, rows in chunks:
        for name in dict.fromkeys(chain(*rows)):
            if name in left_out:
                continue
            cells = [row.get(name) for row in rows]
            if name not in columns and _is_bulky(name, cells, wanted):
                left_out.add(name)
                continue
            column = columns.setdefault(name, [])
            column += repeat(None, len(lines) - len(column))
            column += cells
            if len(columns) > MAX_COLUMNS:
                reason = f"its rows have over {MAX_COLUMNS:,} different keys. Use the same in each."
                raise file_error(path, reason, numbers[0])
        lines.extend(numbers)
    for column in columns.values():
        column += repeat(None, len(lines) - len(column))
    return Cells(columns, lines, path, is_typed=True)


def _is_bulky(name: str, cells: list[Any], wanted: list[str]) -> bool:
    is_needed = name == "channel_selector" or any(same_name(name, other) for other in wanted)
    return not is_needed and all(isinstance(cell, list | dict) for cell in cells)
