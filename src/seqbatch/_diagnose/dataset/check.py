"""`check_dataset`: read everything once, then compare each sample with the majority."""

import os
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import first_few
from seqbatch._batch.collate.columns import optional_hint
from seqbatch._batch.collate.info import ValueInfo
from seqbatch._diagnose.dataset.arrays import FieldFindings, check_arrays
from seqbatch._diagnose.dataset.observe import Field, observe
from seqbatch._diagnose.dataset.report import Problem, Report
from seqbatch._diagnose.dataset.values import value_problems
from seqbatch._samples.reading import count_samples, summaries, wraps
from seqbatch._samples.structure import (
    CONTAINERS,
    FieldPath,
    Kind,
    dotted_path,
    field_name,
    field_names,
)
from seqbatch._samples.values import RAGGED

_NUMERIC = (Kind.SEQUENCE, Kind.NUMBER)


def check_dataset(dataset: Any, *, num_workers: int = 0, allow_nan: Iterable[Any] = ()) -> Report:
    """List, by index, every sample that raises or would break or spoil a batch.

    Args:
        dataset: a map-style dataset. Each sample is read once.
        num_workers: the processes that read it.
        allow_nan: the fields in which NaN is no problem. `(None,)` is a sample that has no fields.

    Returns:
        A report that prints as a summary. It has `ok`; `problems` and `notes`, each with `field`,
            `indices` and `message`; `lengths`; and `collator()`, which gives a `PadCollator` with
            the rules that this data calls for.

    Examples:
        >>> report = check_dataset([np.ones((5, 2)), np.ones((7, 2)), np.ones(4)])
        >>> report.ok, report.problems[0].indices
        (False, [2])
    """
    total = count_samples(dataset)
    may_have_nan = field_names("allow_nan", allow_nan)
    fields: dict[FieldPath, Field] = defaultdict(Field)
    failures: dict[str, tuple[str, list[int]]] = {}
    for index, found in enumerate(summaries(dataset, observe, num_workers, "Checking")):
        if isinstance(found, tuple):
            failures.setdefault(found[0], (found[1], []))[1].append(index)
        else:
            for path, info, number in found:
                fields[path].add(info, index, number)
    checker = _Checker(fields, total, _paths(may_have_nan, fields))
    checker.problems += [Problem(None, *found) for found in getattr(dataset, "_contradictions", ())]
    for name, (text, indices) in failures.items():
        message = f"raises {name}, such as: {text}. Repair or remove these samples."
        checker.problems.append(Problem(None, indices, message))
    skip_none = checker.run()
    named = {index for problem in checker.problems for index in problem.indices}
    files = {index: path for index in named if (path := _file(dataset, index)) is not None}
    findings = checker.problems, checker.notes, checker.lengths()
    return Report(*findings, total, checker.about, checker.rules, skip_none, files)


def _paths(names: tuple[Any, ...], fields: Collection[FieldPath]) -> set[FieldPath]:
    known = {dotted_path(path): path for path in fields}
    wanted = ["" if name is None else dotted_path(name) for name in names]
    if fields and (unknown := [repr(name) for name in wanted if name not in known]):
        raise ValueError(
            f"allow_nan has {first_few(unknown)}, which is not a field. The fields are: "
            f"{first_few([repr(_name(path)) for path in fields if path] or [None], 30)}."
        )
    return {known[name] for name in wanted if name in known}


class _Checker:
    def __init__(
        self, fields: dict[FieldPath, Field], total: int, may_have_nan: set[FieldPath]
    ) -> None:
        self._fields = fields
        self._total = total
        self._may_have_nan = may_have_nan
        self._children: dict[FieldPath, list[FieldPath]] = defaultdict(list)
        for path in filter(None, fields):
            self._children[path[:-1]].append(path)
        self._results: list[FieldFindings] = []
        self.problems: list[Problem] = []
        self.notes: list[Problem] = []
        self.about: dict[Any, str] = {}
        self.rules: dict[Any, Any] = {}

    def run(self) -> bool:
        """Judge every field. Returns whether some samples are None."""
        whole = self._fields[()]
        absent = whole.where(lambda info: info.kind is Kind.NONE).indices()
        self._report(
            (), absent, "is None. The collator below leaves these out with skip_none=True."
        )
        self._field((), whole.where(lambda info: info.kind is not Kind.NONE))
        return bool(len(absent))

    def _report(self, path: FieldPath, indices: Array, message: str) -> None:
        if len(indices):
            self.problems.append(Problem(_name(path), indices.tolist(), message))

    def _field(self, path: FieldPath, field: Field) -> None:
        for error_text in filter(None, field.tally(lambda info: info.error_text)):
            self._report(path, field.having("error_text", error_text).indices(), error_text)
        field = field.having("error_text", "")
        ragged = field.where(lambda info: info.ragged_axes)
        if 10 * len(ragged) < len(field):
            self._report(path, ragged.indices(), RAGGED)
            field = field.having("ragged_axes", 0)
        if not field:
            return
        if field.having("kind", Kind.OBJECT):  # then what needs a rule stays in a list too
            field = field.with_infos(
                lambda info: ValueInfo(Kind.OBJECT) if info.needs_rule else info
            )
        kinds = [kind for kind in field.tally(lambda info: info.kind) if kind is not Kind.EMPTY]
        # None stands in for a missing value, however many there are.
        usual = next(
            (kind for kind in kinds if kind is not Kind.NONE), kinds[0] if kinds else Kind.EMPTY
        )
        alike = _fitting(usual)
        odd = field.where(lambda info: info.kind not in alike)
        hint = f" {optional_hint(path)}" if odd.having("kind", Kind.NONE) else ""
        self._report(
            path,
            odd.indices(),
            f"is {first_few(odd.tally(lambda info: info.kind.value))}, where other samples have "
            f"{usual.value}. Return the same kind of value from every sample.{hint}",
        )
        field = field.where(lambda info: info.kind in alike)
        if usual in CONTAINERS:
            self._container(path, field, usual)
        elif usual in _NUMERIC:
            self._numeric(path, field)
        elif usual is Kind.EMPTY:
            self._report(path, field.indices(), "is empty in every sample. Check how it is filled.")
        else:
            self.about[_name(path)] = f"{usual.value}, kept in a list"
            if field.having("kind", Kind.EMPTY):  # a batch of only those would be padded
                self.rules[_name(path)] = list

    def _container(self, path: FieldPath, field: Field, kind: Kind) -> None:
        members = field.indices()
        allowed = np.zeros(self._total, bool)
        allowed[members] = True
        for inner in self._children[path]:
            child = self._fields[inner].within(allowed)
            present = child.indices()
            hint = f" {optional_hint(inner)}" if kind is Kind.MAPPING else ""
            if 2 * len(present) < len(members):
                self._report(
                    inner, present, f"is extra: most samples lack it. Remove it from these.{hint}"
                )
                continue
            missing = np.setdiff1d(members, present, assume_unique=True)
            self._report(
                inner, missing, f"is missing, though most samples have it. Add it to these.{hint}"
            )
            self._field(inner, child)

    def _numeric(self, path: FieldPath, field: Field) -> None:
        arrays = field.where(lambda info: info.kind in _NUMERIC)
        arrays = arrays.where(lambda info: info.shape != (0,)) or arrays
        result = check_arrays(arrays, has_blanks=len(arrays) < len(field))
        allows_nan = any(path[:depth] in self._may_have_nan for depth in range(len(path) + 1))
        for found, message in (*result.findings, *value_problems(arrays, _name(path), allows_nan)):
            self._report(path, found.indices(), message)
        self.notes += [
            Problem(_name(path), found.indices().tolist(), message)
            for found, message in result.notes
            if found
        ]
        self._report(
            path,
            field.where(lambda info: info.kind is Kind.EMPTY or 0 in info.shape).indices(),
            "is empty. It collates, but pack and attention cannot take it. Remove these samples "
            "unless you mean to keep them.",
        )
        self._results.append(result)
        self.about[_name(path)] = result.about
        if result.rule is not None:
            self.rules[_name(path)] = result.rule

    def lengths(self) -> Array | None:
        sequences = [v for v in self._results if v.regular.usual(lambda info: info.shape)]
        if not sequences:
            return None
        result = next((found for found in sequences if found.varying), sequences[0])
        axes = result.varying or (0,)
        lengths = np.zeros((self._total, len(axes)), np.int64)
        for info, indices in result.regular.infos.items():
            lengths[indices] = [abs(info.shape[at]) for at in axes]
        return lengths[:, 0] if len(axes) == 1 else lengths


def _name(path: FieldPath) -> Any:
    return field_name(path) if path else None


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
