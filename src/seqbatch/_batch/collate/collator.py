"""`PadCollator`: follow the samples' structure, and give each field its rule."""

import inspect
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Literal

from seqbatch._base.arguments import require_bool, require_choice
from seqbatch._base.messages import first_few
from seqbatch._base.pickling import Pickled, Values
from seqbatch._batch.collate.columns import common_kind, field_values
from seqbatch._batch.collate.errors import CHECK_HINT, SampleError
from seqbatch._batch.collate.rules import DEFAULTS, FieldContext, Pad, Stack
from seqbatch._batch.collate.width import Crops, SharedWidth, read_shapes
from seqbatch._batch.padded.axes import Axis, Side
from seqbatch._batch.padded.packing import pack
from seqbatch._batch.padded.padded import Padded, time_first
from seqbatch._samples import structure
from seqbatch._samples.structure import CONTAINERS, FieldPath, Kind, dotted_path, kind_of, label

Collate = Callable[[list[Any]], Any]  # anyone's collate_fn
Rule = Callable[[Any], Any]
_Apply = Callable[[Rule, list[Any], FieldPath], Any]  # from a field's rule and values to its batch
_OWN_CALLS = (Pad.__call__, Stack.__call__)
_Rules = dict[str, Any]  # by what is left of each one's dotted path; "" is this very field


@dataclass(frozen=True)
class _Optional:
    """Wraps the rule of a field that samples may lack."""

    rule: Rule | None
    name: Any


class PadCollator(Pickled):
    """A `collate_fn` that pads every sequence, and keeps the samples' structure.

    An array, tensor or list of numbers becomes a `Padded`, a number becomes a tensor, and anything
    else becomes a list. Sparse tensors become dense, and `[]` is an empty row of any rank. `Pad`
    and `Stack` always copy, and in a DataLoader worker they write straight to shared memory.

    Args:
        fields: rules by key, position, attribute or dotted path: `Pad`, `Stack`, or any function of
            the list of that field's values. One rule instead of a dict is for the whole sample.
        pad_value: fills the padding, except in bool fields and those whose name ends in "mask".
        axis: a sample's length axis or axes; 0 unless given.
        side: where the padding goes, "right" or "left".
        multiple_of: rounds the padded width up to a multiple of this.
        skip_none: leave out samples that are None. It is an error if none remain.
        optional: fields that may be None or absent. Such a sample gets an empty row, or None if the
            field's rule is `list`.
        output: what a padded field becomes: "padded" for a `Padded`, "tensor" for its data alone,
            or "packed" for a `PackedSequence`, which needs one length axis and no empty sample.
        batch_first: False gives (T, B, ...). It needs `output="tensor"` and one length axis.
        shapes: a sampler's `shapes`. All fields are padded to the narrowest width that holds them,
            of those listed for this number of samples. A rule with `multiple_of` keeps its own.

    Examples:
        >>> tokens, labels = PadCollator()([([5, 0, 6, 0], 1), ([0], 2)])
        >>> tokens.data.tolist(), tokens.lengths.tolist(), labels
        ([[5, 0, 6, 0], [0, 0, 0, 0]], [4, 1], tensor([1, 2]))
    """

    _ENCODED = (
        "_fields",
        "_rules",
        "_optional",
        "_pad",
        "_defaults",
        "_skip_none",
        "_output",
        "_batch_first",
        "_shapes",
        "_has_crops",
    )

    def __init__(
        self,
        fields: Mapping[Any, Rule] | Rule | None = None,
        *,
        pad_value: float = 0,
        axis: Axis | None = None,
        side: Side = "right",
        multiple_of: int | None = None,
        skip_none: bool = False,
        optional: Iterable[Any] = (),
        output: Literal["padded", "tensor", "packed"] = "padded",
        batch_first: bool = True,
        shapes: Iterable[tuple[int, int]] | None = None,
    ) -> None:
        self._fields = dict(fields) if isinstance(fields, Mapping) else fields
        self._rules = _read_rules(fields)
        self._optional = structure.field_names("optional", optional)
        pads = [rule for rule in self._rules.values() if isinstance(rule, Pad)]
        self._has_crops = any(pad.keep == "random" for pad in pads)
        for name in dict.fromkeys(self._optional):
            self._rules[dotted_path(name)] = _Optional(self._rules.get(dotted_path(name)), name)
        self._pad = Pad(pad_value=pad_value, axis=axis, side=side, multiple_of=multiple_of)
        self._defaults: dict[Kind, Rule] = {Kind.SEQUENCE: Pad(), Kind.NUMBER: Stack()}
        self._skip_none = require_bool("skip_none", skip_none)
        self._output = require_choice("output", output, ("padded", "tensor", "packed"))
        self._batch_first = require_bool("batch_first", batch_first)
        if not batch_first and output != "tensor":
            raise ValueError(
                f'batch_first=False needs output="tensor", but output is "{output}". A Padded is '
                "always batch first, and any nn.LSTM takes a PackedSequence as it is."
            )
        self._shapes = read_shapes(shapes, multiple_of)

    def _encode(self) -> Values:
        return {
            "fields": self._fields,
            "pad_value": self._pad.pad_value,
            "axis": self._pad.axis,
            "side": self._pad.side,
            "multiple_of": self._pad.multiple_of,
            "skip_none": self._skip_none,
            "optional": self._optional,
            "output": self._output,
            "batch_first": self._batch_first,
            "shapes": self._shapes,
        }

    def _decode(self, values: Values) -> None:
        PadCollator.__init__(self, **values)

    def __repr__(self) -> str:
        options = self._encode()
        fields = options.pop("fields")
        parameters = inspect.signature(PadCollator).parameters
        shown = [] if fields in (None, {}) else [_show(fields)]
        for name, value in options.items():
            if value != parameters[name].default:
                shown.append(f"{name}={value!r}")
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
        if self._shapes is None and not self._has_crops:
            return self._collate(kept, (), self._rules, partial(self._apply, None, Crops()))
        width = None if self._shapes is None else SharedWidth(self._shapes, len(given))
        return self._collate_aligned(kept, width)

    def _collate_aligned(self, samples: list[Any], width: Any) -> Any:
        """A field is padded a second time only if a later one changes its width or its crop."""
        crops = Crops()
        results: dict[FieldPath, Any] = {}
        widths: dict[FieldPath, int] = {}

        def apply(rule: Rule, values: list[Any], path: FieldPath) -> Any:
            if path not in results:
                uses = width and width.uses
                results[path] = self._apply(width, crops, rule, values, path)
                if width and width.uses > uses:
                    widths[path] = width.value
            return results[path]

        batch = self._collate(samples, (), self._rules, apply)
        moved = crops.moved()
        narrow = {path for path, used in widths.items() if used < width.value}
        outdated = narrow | {path for path in results if label(path) in moved}
        for path in outdated:
            del results[path]
        return self._collate(samples, (), self._rules, apply) if outdated else batch

    def _collate(self, values: list[Any], path: FieldPath, rules: _Rules, apply: _Apply) -> Any:
        rule = rules.get("")
        if isinstance(rule, _Optional):
            rule, values = self._fill_in(rule.rule, values, path)
        if rule is None:
            has_positions = bool(rules) and any(map(structure.holds_lists, values))
            if has_positions and all(isinstance(value, list | tuple) for value in values):
                return self._collate_fields(values, Kind.TUPLE, path, rules, apply)
            kind = common_kind(values, path)
            if kind in CONTAINERS:
                return self._collate_fields(values, kind, path, rules, apply)
            rule = self._defaults.get(kind, list)
        elif isinstance(rule, Pad | Stack) and _has_fields(rule, values[0]):
            raise _rule_for_container(rule, values[0], path)
        unused = [name for name in rules if name]
        if unused:
            raise _no_such_field(unused[0], values[0], path)
        return apply(rule, values, path)

    def _fill_in(
        self, rule: Rule | None, values: list[Any], path: FieldPath
    ) -> tuple[Rule, list[Any]]:
        """An optional field's rule, and its values with `[]` for those that `Pad` is missing."""
        filled: list[Any] = [[] if value is None else value for value in values]
        kinds = {kind_of(value) for value in filled} - {Kind.EMPTY}
        if isinstance(rule, Stack) or (rule is None and kinds & {Kind.NUMBER, *CONTAINERS}):
            raise ValueError(
                f"{label(path)} is optional, but only a padded field can have an empty row. Put "
                "each number in a list, name the fields inside it, or give it the rule `list`."
            )
        if rule is None:
            rule = self._defaults.get(common_kind(filled, path), list)
        return rule, filled if isinstance(rule, Pad) else values

    def _apply(
        self, width: SharedWidth | None, crops: Crops, rule: Any, values: list[Any], path: FieldPath
    ) -> Any:
        name = label(path)
        is_ours = type(rule).__call__ in _OWN_CALLS
        if not is_ours:
            if isinstance(rule, Pad) and (self._pad != DEFAULTS or width or rule.keep == "random"):
                raise TypeError(
                    f"{type(rule).__name__} overrides Pad.__call__, so it cannot get the "
                    f"collator's options, shapes or crops. Give {name} a function that calls a Pad "
                    "with options of its own, or change the values in your dataset."
                )
            result = rule(values)  # the user's own errors pass unchanged
        try:
            if is_ours:
                context = FieldContext(name, self._pad, structure.is_mask(path), width, crops)
                result = rule._collate(values, context)
            return self._as_output(result) if isinstance(result, Padded) else result
        except ValueError as error:
            error.args = (f"{name}: {error}" if path else str(error),)
            if type(error) is SampleError:  # a private name would only puzzle the user
                raise ValueError(*error.args) from None
            raise

    def _as_output(self, padded: Padded) -> Any:
        if self._output == "padded":
            return padded
        if self._output == "packed":
            time_first(padded, 'output="packed"')
            return pack(padded)
        if self._batch_first:
            return padded.data
        return time_first(padded, "batch_first=False")[0].transpose(0, 1).contiguous()

    def _collate_fields(
        self, values: list[Any], kind: Kind, path: FieldPath, rules: _Rules, apply: _Apply
    ) -> Any:
        structure.check_depth(path)
        inner = _inner_rules(values, kind, path, rules) if rules else {}
        optional = [name for name, own in inner.items() if isinstance(own.get(""), _Optional)]
        columns = field_values(values, kind, path, optional)
        fields = {
            name: self._collate(column, (*path, name), inner.get(name, {}), apply)
            for name, column in columns.items()
        }
        return structure.rebuild(values[0], kind, fields)


def _show(fields: dict[Any, Rule] | Rule) -> str:
    if isinstance(fields, dict):
        return "{" + ", ".join(f"{name!r}: {_show(rule)}" for name, rule in fields.items()) + "}"
    return getattr(fields, "__qualname__", None) or repr(fields)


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
        rules[dotted_path(name)] = rule
    return rules


def _inner_rules(
    values: list[Any], kind: Kind, path: FieldPath, rules: _Rules
) -> dict[Any, _Rules]:
    """Hand the rules down to the fields of this container, by each field's name."""
    names: Any = structure.children(values[0], kind)
    if kind is Kind.MAPPING and any(value.keys() != names.keys() for value in values):
        names = dict.fromkeys(chain.from_iterable(values))
    spelled = structure.spellings(names, kind)
    inner = defaultdict[Any, _Rules](dict)
    for dotted, rule in rules.items():
        name, rest = next(structure.entries(dotted, spelled), (None, None))
        if rest is None and isinstance(rule, _Optional) and kind is Kind.MAPPING:
            # No sample of this batch has it.
            name = dotted if path else rule.name
            rest = None if "." in dotted else ""
        if rest is None:
            raise _no_such_field(dotted, values[0], path, isinstance(rule, _Optional))
        if rest in inner[name]:
            raise ValueError(f"fields has two rules for {label((*path, name))}. Keep one.")
        inner[name][rest] = rule
    return dict(inner)


def _has_fields(rule: Pad | Stack, value: Any) -> bool:
    """Whether the value is a container that this rule cannot take as one array."""
    is_named = kind_of(value) in (Kind.MAPPING, Kind.DATACLASS)
    return is_named and type(rule).__call__ in _OWN_CALLS


def _rule_for_container(rule: Rule, value: Any, path: FieldPath) -> ValueError:
    fields = structure.walk(value, path)
    names = [repr(structure.field_name(at)) for at, kind, _ in fields if kind is Kind.SEQUENCE]
    example = ", ".join(f"{name}: {rule!r}" for name in names[:3] or ["name"])
    return ValueError(
        f"{rule!r} is the rule of one field, but {label(path)} has fields of its own. Name each "
        f"field that it is for, as in PadCollator({{{example}}})."
    )


def _no_such_field(dotted: str, value: Any, path: FieldPath, optional: bool = False) -> ValueError:
    found = (repr(structure.field_name(at)) for at, _, _ in structure.walk(value, path) if at)
    return ValueError(
        f"{'optional has' if optional else 'fields has a rule for'} "
        f"{dotted_path((*path, dotted))!r}, which is not a field, or lies inside one with a rule "
        "of its own. The fields here are: "
        f"{first_few([*found], 30) or 'none'}."
    )
