"""`check_dataset`: read everything once, then compare each sample with the majority."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import first_few
from seqbatch._batch.collate.columns import optional_hint
from seqbatch._diagnose.dataset.arrays import ArrayCheck
from seqbatch._diagnose.dataset.field import Field, Findings
from seqbatch._diagnose.dataset.observe import ValueInfo, observe
from seqbatch._diagnose.dataset.report import Problem, Report
from seqbatch._samples.reading import count_samples, summaries, wraps
from seqbatch._samples.structure import CONTAINERS, FieldPath, Kind, dotted_path, field_names
from seqbatch._samples.values import RAGGED

_NUMERIC = (Kind.SEQUENCE, Kind.NUMBER)


def check_dataset(dataset: Any, *, num_workers: int = 0, allow_nan: Iterable[Any] = ()) -> Report:
    """List, by index, every sample that raises or would break or spoil a batch.

    An axis whose sizes vary widely is taken for a length. On any other axis, the rarer sizes are
    reported as problems.

    Args:
        dataset: a map-style dataset. Each sample is read once.
        num_workers: the processes that read it.
        allow_nan: the fields in which NaN is no problem. `(None,)` is a sample that has no fields.

    Returns:
        A report that prints as a summary. `ok` is True if there are no `problems`, and `collator()`
            then collates every batch without losing a value. Each problem has a `field`, `indices`
            and a `message`. So does each of the `notes`, which list harmless things that need a
            rule, such as DataFrames. `lengths` are those of the first field that varies.
            `collator()` repairs only dtypes, channel counts and samples that are None.

    Examples:
        >>> report = check_dataset([np.ones((5, 2)), np.ones((7, 2)), np.ones(4)])
        >>> report.ok, report.problems[0].indices
        (False, [2])
    """
    total = count_samples(dataset)
    may_have_nan = field_names("allow_nan", allow_nan)
    with summaries(partial(observe, dataset), np.arange(total), num_workers, "Checking") as found:
        fields, failures = _gather(found)
    checker = _Checker(fields, total, _paths(may_have_nan, fields))
    skip_none = checker.run()
    known = [Problem(None, *found) for found in getattr(dataset, "_contradictions", ())]
    problems = [*known, *failures, *checker.problems]
    named = {index for problem in problems for index in problem.indices}
    files = {index: path for index in named if (path := _file(dataset, index)) is not None}
    findings = problems, list(checker.notes), checker.lengths()
    return Report(*findings, total, checker.about, checker.rules, skip_none, files)


def _gather(observed: Iterable[Any]) -> tuple[dict[FieldPath, Field], list[Problem]]:
    """The fields of all the samples, and a problem for each kind of exception."""
    fields: dict[FieldPath, Field] = {(): Field(())}
    failures: dict[str, Problem] = {}
    for index, found in enumerate(observed):
        if isinstance(found, tuple):
            message = f"raises {found[0]}, such as: {found[1]}. Repair or remove these samples."
            failures.setdefault(found[0], Problem(None, [], message)).indices.append(index)
            continue
        for path, info, number in found:
            if path not in fields:
                fields[path] = Field(path)
            fields[path].add(info, index, number)
    return fields, [*failures.values()]


def _paths(names: tuple[Any, ...], fields: dict[FieldPath, Field]) -> set[FieldPath]:
    known = {dotted_path(path): path for path in fields}
    wanted = ["" if name is None else dotted_path(name) for name in names]
    if fields[()] and (unknown := [repr(name) for name in wanted if name not in known]):
        raise ValueError(
            f"allow_nan has {first_few(unknown)}, which is not a field. The fields are: "
            f"{first_few([repr(fields[path].name) for path in fields if path] or [None], 30)}."
        )
    return {known[name] for name in wanted if name in known}


class _Checker:
    def __init__(
        self, fields: dict[FieldPath, Field], total: int, may_have_nan: set[FieldPath]
    ) -> None:
        self._whole = fields[()]
        self._total = total
        self._may_have_nan = may_have_nan
        self._children: dict[FieldPath, list[Field]] = defaultdict(list)
        for path in filter(None, fields):
            self._children[path[:-1]].append(fields[path])
        self._sequences: list[ArrayCheck] = []
        self.problems = Findings()
        self.notes = Findings()
        self.about: dict[Any, str] = {}
        self.rules: dict[Any, Any] = {}

    def run(self) -> bool:
        """Judge every field. Returns whether some samples are None."""
        absent = self._whole.having("kind", Kind.NONE)
        message = "is None. The collator below leaves these out with skip_none=True."
        self.problems.add(absent, message)
        self._field(self._whole.where(lambda info: info.kind is not Kind.NONE))
        return bool(absent)

    def _field(self, field: Field) -> None:
        for error_text in filter(None, field.tally(lambda info: info.error_text)):
            self.problems.add(field.having("error_text", error_text), error_text)
        field = field.having("error_text", "")
        ragged = field.where(lambda info: info.ragged_axes)
        if 10 * len(ragged) < len(field):
            self.problems.add(ragged, RAGGED)
            field = field.having("ragged_axes", 0)
        if not field:
            return
        usual, field = self._usual_kind(field)
        if usual in CONTAINERS:
            self._container(field, usual)
        elif usual in _NUMERIC:
            self._numeric(field)
        elif usual is Kind.EMPTY:
            self.problems.add(field, "is empty in every sample. Check how it is filled.")
        else:
            self.about[field.name] = f"{usual.value}, kept in a list"
            if field.having("kind", Kind.EMPTY):  # a batch of only those would be padded
                self.rules[field.name] = list

    def _usual_kind(self, field: Field) -> tuple[Kind, Field]:
        """The kind of most samples, and the samples that fit it. The others are problems."""
        if field.having("kind", Kind.OBJECT):  # then what needs a rule stays in a list too
            plain = ValueInfo(Kind.OBJECT)
            field = field.with_infos(lambda info: plain if info.needs_rule else info)
        kinds = field.tally(lambda info: info.kind)
        # None and [] stand in for a missing value, however many there are.
        usual = min(kinds, key=lambda kind: (kind is Kind.EMPTY, kind is Kind.NONE))
        alike = _fitting(usual)
        odd = field.where(lambda info: info.kind not in alike)
        hint = f" {optional_hint(field.path)}" if odd.having("kind", Kind.NONE) else ""
        self.problems.add(
            odd,
            f"is {first_few(odd.tally(lambda info: info.kind.value))}, where other samples have "
            f"{usual.value}. Return the same kind of value from every sample.{hint}",
        )
        return usual, field.where(lambda info: info.kind in alike)

    def _container(self, field: Field, kind: Kind) -> None:
        members = self._mask(field)
        for anywhere in self._children[field.path]:
            child = anywhere.within(members)
            hint = f" {optional_hint(child.path)}" if kind is Kind.MAPPING else ""
            if 2 * len(child) < len(field):
                message = f"is extra: most samples lack it. Remove it from these.{hint}"
                self.problems.add(child, message)
                continue
            lacking = replace(field.within(~self._mask(child)), path=child.path)
            message = f"is missing, though most samples have it. Add it to these.{hint}"
            self.problems.add(lacking, message)
            self._field(child)

    def _mask(self, field: Field) -> Array:
        return np.bincount(field.indices(), minlength=self._total) > 0

    def _numeric(self, field: Field) -> None:
        arrays = field.where(lambda info: info.kind in _NUMERIC)
        arrays = arrays.where(lambda info: info.shape != (0,)) or arrays
        check = ArrayCheck(arrays, len(arrays) < len(field), self.problems, self.notes)
        allows_nan = any(field.path[: len(path)] == path for path in self._may_have_nan)
        check.check_values(allows_nan)
        self.problems.add(
            field.where(lambda info: info.kind is Kind.EMPTY or 0 in info.shape),
            "is empty. It can be padded, but a PackedSequence or an attention layer cannot take "
            "it. Remove these samples unless you mean to keep them.",
        )
        self.about[field.name] = check.describe()
        if check.rule is not None:
            self.rules[field.name] = check.rule
        if check.rank:
            self._sequences.append(check)

    def lengths(self) -> Array | None:
        if not self._sequences:
            return None
        check = next((one for one in self._sequences if one.varying), self._sequences[0])
        axes = check.varying or (0,)
        lengths = np.zeros((self._total, len(axes)), np.int64)
        for info, indices in check.regular.infos.items():
            lengths[indices] = [abs(info.shape[at]) for at in axes]
        return lengths[:, 0] if len(axes) == 1 else lengths


def _fitting(usual: Kind) -> tuple[Kind, ...]:
    if usual in _NUMERIC:  # a number among arrays is reported as a difference in rank
        return (*_NUMERIC, Kind.EMPTY) if usual is Kind.SEQUENCE else _NUMERIC
    return (usual,) if usual in CONTAINERS else (Kind.OBJECT, Kind.NONE, Kind.EMPTY)


def _file(dataset: Any, index: int) -> str | None:
    """The file behind a sample, from `.paths`, or `.samples` as in torchvision's folders."""
    if wraps(dataset, "Subset"):
        return _file(dataset.dataset, int(dataset.indices[index]) % len(dataset.dataset))
    if wraps(dataset, "ConcatDataset"):
        part = bisect_right(dataset.cumulative_sizes, index)
        return _file(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    for name in ("paths", "samples"):
        entries = getattr(dataset, name, None)
        if isinstance(entries, list | tuple | np.ndarray) and len(entries) == len(dataset):
            entry = entries[index]
            entry = entry[0] if isinstance(entry, tuple) and entry else entry
            if isinstance(entry, str | os.PathLike):
                return str(entry)
    return None
