"""Turn a batch's samples into each field's values, and refuse samples that are not alike."""

import reprlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from seqbatch._base.messages import first_few
from seqbatch._batch.collate.errors import CHECK_HINT, find_odd
from seqbatch._samples import structure
from seqbatch._samples.structure import FieldPath, Kind, field_name, kind_of, label


def optional_hint(path: FieldPath) -> str:
    return f"If samples may be without it, pass PadCollator(optional=({field_name(path)!r},))."


def common_kind(values: list[Any], path: FieldPath) -> Kind:
    types = set(map(type, values))
    top = not path
    first = kind_of(values[0], top)
    # A rule checks every value anyway, so one look is enough to choose it.
    if len(types) == 1 and (first is Kind.SEQUENCE or not types & {list, np.ndarray, Tensor}):
        return first
    kinds = [kind_of(value, top) for value in values]
    found = set(kinds)
    if found <= {Kind.SEQUENCE, Kind.EMPTY} or found == {Kind.SEQUENCE, Kind.NUMBER}:
        return Kind.SEQUENCE  # the second is a difference in rank, which Pad reports
    if found <= {Kind.OBJECT, Kind.NONE, Kind.EMPTY}:
        return Kind.OBJECT
    if len(found) == 1:
        return first
    usual, count, odd = find_odd(kinds)
    hint = f" {optional_hint(path)}" if Kind.NONE in found else ""
    raise ValueError(
        f"{label(path)} is {usual.value} in {count} of {len(kinds)} samples, but in sample {odd} "
        f"of this batch it is {kinds[odd].value}: {reprlib.repr(values[odd])}. Make them alike, or "
        f"give the field the rule `list`.{hint} {CHECK_HINT}"
    )


def field_values(
    values: Sequence[Any], kind: Kind, path: FieldPath, optional: Sequence[Any]
) -> dict[Any, list[Any]]:
    """All samples must have the same fields, but for `optional` keys, which are None if absent."""
    if kind is Kind.TUPLE and len(set(map(len, values))) == 1:
        return dict(enumerate(map(list, zip(*values, strict=True))))
    rows = values if kind is Kind.MAPPING else [structure.children(v, kind) for v in values]
    names = rows[0].keys()
    if all(row.keys() == names for row in rows):
        absent = {name: [None] * len(rows) for name in optional if name not in names}
        return {name: [row[name] for row in rows] for name in names} | absent
    sets = [frozenset(row).difference(optional if kind is Kind.MAPPING else ()) for row in rows]
    if len(set(sets)) == 1:
        every = dict.fromkeys(chain(*rows, optional))
        return {name: [row.get(name) for row in rows] for name in every}
    usual, _, odd = find_odd(sets)
    differences = {"lacks": usual - sets[odd], "has the extra": sets[odd] - usual}
    said = " and ".join(
        f"{verb} field {first_few(sorted(repr(field_name((*path, n))) for n in which))}"
        for verb, which in differences.items()
        if which
    )
    hint = " To pad a tuple of numbers, give it the rule Pad()." if kind is Kind.TUPLE else ""
    if kind is Kind.MAPPING:
        hint = " " + optional_hint((*path, min(usual ^ sets[odd], key=str)))
    raise ValueError(
        f"samples differ in their fields: sample {odd} of this batch {said}. Return the same "
        f"fields from every sample.{hint} {CHECK_HINT}"
    )
