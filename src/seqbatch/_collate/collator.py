"""`PadCollator`: follow the samples' structure, and give each field its rule."""

import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from seqbatch._arguments import flag
from seqbatch._collate.axes import Axis, Side
from seqbatch._collate.output import Output, make_output
from seqbatch._collate.padded import Padded
from seqbatch._collate.rows import CHECK_HINT
from seqbatch._collate.rules import DEFAULTS, Pad, Stack
from seqbatch._messages import listing
from seqbatch._samples import structure
from seqbatch._samples.structure import CONTAINERS, Kind, Path, kind_of, label

Rule = Callable[[Any], Any]
_Rules = dict[str, Rule]  # by what is left of each one's dotted path; "" is this very field


class PadCollator:
    """A `collate_fn` that pads every sequence, and keeps the samples' structure.

    An array, tensor or list of numbers becomes a `Padded`, a number a tensor, and anything else a
    list, whatever the shapes in the batch.

    Args:
        fields: rules by key, position, attribute or dotted path: `Pad`, `Stack`, or any function of
            the list of that field's values. One rule instead of a dict is for the whole sample.
        pad_value: fills the padding, except in bool fields and those whose name ends in "mask".
        axis: a sample's length axis or axes; 0 unless given.
        side: "right" or "left".
        multiple_of: rounds the padded width up.
        skip_none: leave out samples that are None.
        output: what a padded field becomes: a `Padded`; a plain "tensor" without lengths, as from
            `pad_sequence`; or a "packed" `PackedSequence`.
        batch_first: False, with `output="tensor"`, puts the length axis first: (T, B, ...).

    >>> tokens, labels = PadCollator()([([5, 0, 6, 0], 1), ([0], 2)])
    >>> tokens.data.tolist(), tokens.lengths.tolist(), labels
    ([[5, 0, 6, 0], [0, 0, 0, 0]], [4, 1], tensor([1, 2]))
    """

    _output = Output()  # also for a collator that release 0.1.0 pickled

    def __init__(
        self,
        fields: Mapping[Any, Rule] | Rule | None = None,
        *,
        pad_value: float = 0,
        axis: Axis | None = None,
        side: Side = "right",
        multiple_of: int | None = None,
        skip_none: bool = False,
        output: Literal["padded", "tensor", "packed"] = "padded",
        batch_first: bool = True,
    ) -> None:
        self._fields = dict(fields) if isinstance(fields, Mapping) else fields
        self._rules = _read_rules(fields)
        self._pad = Pad(pad_value=pad_value, axis=axis, side=side, multiple_of=multiple_of)
        self._defaults: dict[Kind, Rule] = {Kind.SEQUENCE: Pad(), Kind.NUMBER: Stack()}
        self._skip_none = flag("skip_none", skip_none)
        self._output = make_output(output, batch_first)

    def __repr__(self) -> str:
        shown = []
        if isinstance(self._fields, dict):
            rules = (f"{name!r}: {_show(rule)}" for name, rule in self._fields.items())
            shown += ["{" + ", ".join(rules) + "}"] if self._fields else []
        elif self._fields is not None:
            shown.append(_show(self._fields))
        for name in ("pad_value", "axis", "side", "multiple_of"):
            if getattr(self._pad, name) != getattr(DEFAULTS, name):
                shown.append(f"{name}={getattr(self._pad, name)!r}")
        shown += ["skip_none=True"] * self._skip_none
        shown += [f"output={self._output.kind!r}"] * (self._output.kind != "padded")
        shown += ["batch_first=False"] * (not self._output.batch_first)
        return f"PadCollator({', '.join(shown)})"

    def __call__(self, samples: Iterable[Any]) -> Any:
        if isinstance(samples, Mapping | str):
            raise TypeError(
                f"PadCollator takes a list of samples, but got one {type(samples).__name__}. With "
                "a sampler, use DataLoader(dataset, batch_sampler=sampler, collate_fn=...)."
            )
        given = list(samples)
        kept = [sample for sample in given if sample is not None]
        if len(kept) < len(given) and not self._skip_none:
            index = next(at for at, sample in enumerate(given) if sample is None)
            raise ValueError(
                f"sample {index} of this batch is None. To leave out such samples, pass "
                f"skip_none=True. {CHECK_HINT}"
            )
        if not kept:
            reason = f"all {len(given)} in this batch are None" if given else "the batch is empty"
            raise ValueError(f"There are no samples to collate: {reason}. {CHECK_HINT}")
        return self._collate(kept, (), self._rules)

    def _collate(self, values: list[Any], path: Path, rules: _Rules) -> Any:
        if len(path) > structure.MAX_DEPTH:
            raise structure.too_deep(label(path[:3]))
        rule = rules.get("")
        if rule is None:
            kind = _common_kind(values, path)
            if kind in CONTAINERS:
                return self._collate_fields(values, kind, path, rules)
            rule = self._defaults.get(kind, list)
        unused = [name for name in rules if name]
        if unused:
            raise _no_such_field(unused[0], values[0], path)
        return self._apply(rule, values, path)

    def _apply(self, rule: Rule, values: list[Any], path: Path) -> Any:
        name, is_ours = label(path), type(rule) in (Pad, Stack)
        result = None if is_ours else rule(values)  # the user's own errors pass unchanged
        try:
            if type(rule) is Stack:
                result = rule._collate(values, name)
            elif type(rule) is Pad:
                is_mask = bool(path) and str(path[-1]).lower().endswith("mask")
                result = rule._collate(values, name, self._pad, is_mask)
            return self._output.convert(result) if isinstance(result, Padded) else result
        except ValueError as error:
            error.args = (f"{name}: {error}" if path else str(error),)
            raise

    def _collate_fields(self, values: list[Any], kind: Kind, path: Path, rules: _Rules) -> Any:
        columns = _columns(values, kind, path)
        inner: dict[Any, _Rules] = {name: {} for name in columns}
        for dotted, rule in rules.items():
            name, rest = _match(dotted, columns, kind) or (None, None)
            if rest is None:
                raise _no_such_field(dotted, values[0], path)
            if rest in inner[name]:
                raise ValueError(f"fields has two rules for {label((*path, name))}. Keep one.")
            inner[name][rest] = rule
        fields = {
            name: self._collate(column, (*path, name), inner[name])
            for name, column in columns.items()
        }
        return structure.rebuild(values[0], kind, fields)


def _show(rule: Rule) -> str:
    return getattr(rule, "__qualname__", None) or repr(rule)


def _read_rules(fields: Any) -> _Rules:
    if fields is None or callable(fields):
        fields = {} if fields is None else {"": fields}
    if not isinstance(fields, Mapping):
        raise TypeError(
            f"fields must be a dict of rules, like {{'labels': Pad(pad_value=-100)}}, but is "
            f"{reprlib.repr(fields)}. The other options are keyword-only."
        )
    rules = {}
    for name, rule in fields.items():
        if not callable(rule) or rule in (Pad, Stack):
            raise TypeError(
                f"The rule for field {name!r} must be Pad(), Stack() or a function of the field's "
                f"values, but is {reprlib.repr(rule)}."
            )
        rules[".".join(map(str, name)) if isinstance(name, tuple) else str(name)] = rule
    return rules


def _match(dotted: str, names: Mapping[Any, Any], kind: Kind) -> tuple[Any, str] | None:
    """The field that a dotted path enters, and the rest of the path. The longest name wins."""
    matches = [
        (name, dotted[len(spelling) + 1 :])
        for position, name in enumerate(names)
        for spelling in structure.spellings(name, position, len(names), kind)
        if dotted == spelling or dotted.startswith(spelling + ".")
    ]
    return min(matches, key=lambda match: len(match[1]), default=None)


def _no_such_field(dotted: str, value: Any, path: Path) -> ValueError:
    found = (repr(structure.field_name(at)) for at, _, _ in structure.walk(value, path) if at)
    return ValueError(
        f"fields has a rule for {'.'.join([*map(str, path), dotted])!r}, which is not a field, or "
        "lies inside one with a rule of its own. The fields here are: "
        f"{listing([*found], 30) or 'none'}."
    )


def _common_kind(values: list[Any], path: Path) -> Kind:
    types, top = set(map(type, values)), not path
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
    usual, count = Counter(kinds).most_common(1)[0]
    odd = next(index for index, kind in enumerate(kinds) if kind is not usual)
    raise ValueError(
        f"{label(path)} is {usual.value} in {count} of {len(kinds)} samples, but in sample {odd} "
        f"of this batch it is {kinds[odd].value}: {reprlib.repr(values[odd])}. Make them alike, or "
        f"give the field the rule `list`. {CHECK_HINT}"
    )


def _columns(values: Sequence[Any], kind: Kind, path: Path) -> dict[Any, list[Any]]:
    """Each field's values. All samples must have the same fields."""
    if kind is Kind.TUPLE and len(set(map(len, values))) == 1:
        return dict(enumerate(map(list, zip(*values, strict=True))))
    rows = values if kind is Kind.MAPPING else [structure.children(v, kind) for v in values]
    names = rows[0].keys()
    if all(row.keys() == names for row in rows):
        return {name: [row[name] for row in rows] for name in names}
    sets = [frozenset(row) for row in rows]
    usual = Counter(sets).most_common(1)[0][0]
    odd = next(index for index, found in enumerate(sets) if found != usual)
    differences = {"lacks": usual - sets[odd], "has the extra": sets[odd] - usual}
    said = " and ".join(
        f"{verb} field {listing(sorted(repr(structure.field_name((*path, n))) for n in which))}"
        for verb, which in differences.items()
        if which
    )
    hint = " To pad a tuple of numbers, give it the rule Pad()." if kind is Kind.TUPLE else ""
    raise ValueError(
        f"samples differ in their fields: sample {odd} of this batch {said}. Return the same "
        f"fields from every sample.{hint} {CHECK_HINT}"
    )
