"""Paths that are put together from a row's cells, as in "fold{fold}/{name}"."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, product
from pathlib import Path
from string import Formatter

from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.table import Table
from seqbatch._base.messages import printable

_MOST_FOLDERS = 2000  # that are searched for a missing file
_ROWS_TRIED = 20
_TEMPLATES_TRIED = 64


def is_template(text: str, table: Table) -> bool:
    return text not in table.names and ("{" in text or "}" in text)


def named_in(text: str) -> list[str]:
    """The columns that a template names, or else the text itself.

    >>> named_in("fold{fold}/{name}"), named_in("path")
    (['fold', 'name'], ['path'])
    """
    with suppress(ValueError):  # `fill` reports it, with the table's columns
        return [name for _, name, _, _ in Formatter().parse(text) if name] or [text]
    return [text]


def fill(template: str, table: Table) -> list[str]:
    """Each row's path."""

    def refuse(cause: str) -> ValueError:
        return table.file_error(
            f"the template {template!r:.200} {cause}. Its braces must each hold one column's name "
            f"and nothing else; the columns are {table.listed(range(len(table.names)))}."
        )

    try:
        parts = list(Formatter().parse(template))
    except ValueError:
        raise refuse("has an unmatched brace") from None
    pattern = ""
    columns = []
    for text, name, format_spec, conversion in parts:
        pattern += text.replace("%", "%%")
        if name is None:
            continue
        if format_spec or conversion:
            raise refuse(f"has a format spec after {name!r}")
        if name not in table.names and ("." in name or "[" in name):
            raise refuse(f"has an attribute or an index in {name!r}")
        if not any(names.same_name(own, name) for own in table.names) or not name:
            raise refuse(f"names {name!r}, which is no column")
        pattern += "%s"
        columns.append(table.find(name))
    if not columns:
        raise refuse("names no column")
    cells = table.cells(*columns)
    for column, own in zip(columns, cells, strict=True):
        if "" in own or None in own:
            row = next(row for row, cell in enumerate(own) if cell in ("", None))
            reason = f"column {table.names[column]!r} is empty, and the path needs it. Fill it in."
            raise table.file_error(reason, row)
    return [pattern % row for row in zip(*cells, strict=True)]


def advice_on_subfolders(table: Table, column: int, top: Path) -> str | None:
    """Where the first row's file is found further down: the template that leads there."""
    [cells] = table.cells(column)
    folders = (folder for folder, _, _ in islice(os.walk(top), _MOST_FOLDERS))
    home = next((one for one in folders if os.path.isfile(os.path.join(one, cells[0]))), None)
    if home is None or os.path.samefile(home, top):
        return None
    ways = [[*_spellings(part, table), part] for part in Path(home).relative_to(top).parts]
    templates = [
        "/".join([*parts, f"{{{table.names[column]}}}"])
        for parts in islice(product(*ways), _TEMPLATES_TRIED)
    ]

    def files_found(template: str) -> int:
        with suppress(ValueError):
            paths = fill(template, table)
            return sum((top / path).is_file() for path in paths[:: 1 + len(paths) // _ROWS_TRIED])
        return 0

    best = max(templates, key=files_found)
    return (
        f"The first is in {printable(home)}. Name the folders with a template: "
        f"columns={{'path': {best!r}}} (or --columns {'path=' + best!r})."
    )


def _spellings(folder: str, table: Table) -> Iterator[str]:
    """The folder's name, with a column in place of the first row's cell."""
    for name, cells in zip(table.names, table.head, strict=False):
        if cells and str(cells[0]) in folder:
            before, _, after = folder.rpartition(str(cells[0]))
            yield f"{before}{{{name}}}{after}"
