"""The columns that several formats have: paths, times and channels."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqbatch._audio.manifests.record import Channels, Times
from seqbatch._audio.manifests.table import names
from seqbatch._audio.manifests.table.table import Table

TIME_WORDS = {
    "start": {"offset", "start", "begin", "onset"},
    "end": {"end", "stop"},
    "duration": {"duration", "dur", "length", "len"},
}
_NEUTRAL = {"time", "in", "at", "segment", "audio"}
SIDES = ("A", "B")
_CHANNELS = re.compile(r"(\d{1,4})(?:[.,]0)?|\[(\d{1,4}(?:, \d{1,4})*)\]")  # one, or a list
TIME_UNITS = ("seconds", "milliseconds", "samples")


def path_columns(table: Table, targets: Sequence[str] = ()) -> list[int]:
    """The columns likeliest to name the input's files, by their cells and then their names."""
    taken = {table.place(name) for name in targets}
    head = [(at, cells) for at, cells in enumerate(table.head) if at not in taken]
    found = [at for at, cells in head if any(names.is_audio_file(str(cell)) for cell in cells)]
    if targets and not found:  # a folder of targets may have the name of the input's column
        return path_columns(table)
    found = [at for at in found if "target" not in names.words(table.names[at])] or found
    # A name that says more than "path", like noise_path, may be that of any audio.
    plain = [at for at in found if names.is_plain_path(table.names[at])]
    return [at for at in plain if "path" in table.names[at].lower()] or plain or found


def only_column(table: Table, found: list[int], role: str) -> int | None:
    if len(found) > 1:
        raise table.file_error(
            f"several columns could be the {role}: {table.listed(found)}. Choose with "
            f"columns={{{role!r}: {table.names[found[0]]!r}}}."
        )
    return found[0] if found else None


def named_times(table: Table, role: str) -> list[int]:
    def is_one(name: str) -> bool:
        found = [word.removesuffix("time") or word for word in names.words(name)]
        others = [word for word in found if word not in TIME_WORDS[role] | _NEUTRAL]
        return bool(set(found) & TIME_WORDS[role]) and all(map(names.unit_of, others))

    return [at for at, name in enumerate(table.names) if is_one(name)]


def times(table: Table, column: int | None, unit: str | None = None) -> Times | None:
    if column is None:
        return None
    unit = unit or names.unit_of(table.names[column]) or "seconds"
    if unit not in TIME_UNITS:
        raise table.file_error(
            f"column {table.names[column]!r} must be in seconds, ms or samples to give a time. If "
            "it is not a segment's start, end or duration, set that key of columns= to None."
        )
    values = table.numbers(column, none=("", None))
    decimals = (len(re.sub(r"^\d*[.,]?", "", str(cell))) for cell in table.head[column])
    return Times(values, unit, 10.0 ** -max(decimals, default=9) if unit == "seconds" else 0)


def require_starts(table: Table, starts: Times | None, ends: Times | None) -> None:
    if starts and ends and (unplaced := np.isnan(starts.values) & ~np.isnan(ends.values)).any():
        reason = (
            "this row says where its segment ends, but not where it starts. Fill in the start, "
            "even if it is 0."
        )
        raise table.file_error(reason, int(unplaced.argmax()))


def without(found: Times | None, value: Any) -> Times | None:
    """For a format in which that value stands for "to the end"."""
    return found and replace(found, values=np.where(found.values == value, np.nan, found.values))


def selected_channels(table: Table) -> Channels | None:
    """NeMo's `channel_selector`, in which a row may select none."""
    column = table.place("channel_selector")
    return None if column is None else channel_column(table, column, ("", "None", "average"))


def channel_column(table: Table, column: int, none: Sequence[str] = ()) -> Channels:
    """Numbers from 0, or a telephone call's sides A and B. A cell in `none` takes all channels."""
    texts = [*map(str, table.cells(column)[0])]
    chosen: dict[str, tuple[int, ...] | None] = {}
    for text in dict.fromkeys(texts):
        if text in none:
            chosen[text] = None
        elif text.upper() in SIDES:
            chosen[text] = (SIDES.index(text.upper()),)
        elif numbers := _CHANNELS.fullmatch(text):
            chosen[text] = tuple(map(int, (numbers[1] or numbers[2]).split(",")))
        else:
            reason = (
                f"column {table.names[column]!r} must give a channel, as a number from 0 or as A "
                f"or B, but holds {text!r:.40}. Correct or remove that row."
            )
            raise table.file_error(reason, texts.index(text))
    return [chosen[text] for text in texts]
