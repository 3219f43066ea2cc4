"""The problems with one numeric field's shapes, and the rule that it calls for."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from seqbatch._base.messages import first_few
from seqbatch._batch.collate.channels import CHANNEL_COUNTS
from seqbatch._batch.collate.dtypes import dtype_name
from seqbatch._batch.collate.info import ValueInfo
from seqbatch._batch.collate.rules import Pad, Stack
from seqbatch._diagnose.dataset.observe import Field, Finding
from seqbatch._diagnose.dataset.values import choose_dtype
from seqbatch._samples.values import PLAIN_MODES


@dataclass
class FieldFindings:
    findings: list[Finding]
    notes: list[Finding]
    rule: Pad | Stack | None  # None where the collator's default is right
    about: str
    regular: Field  # the samples of the usual rank
    varying: tuple[int, ...]


def check_arrays(field: Field, has_blanks: bool) -> FieldFindings:
    """`field` holds arrays and numbers. `has_blanks` says that some other samples are `[]`."""
    findings: list[Finding] = []
    notes: list[Finding] = []
    dtype, is_default = choose_dtype(field, findings, notes)
    options: dict[str, Any] = {} if is_default and not has_blanks else {"dtype": dtype}
    channel_axis = _check_channels(field, findings, options)
    regular = _check_rank(field, findings, channel_axis)
    ragged = max(info.ragged_axes for info in regular.infos)
    varying = _check_axes(regular, findings, channel_axis, ragged)
    rank = regular.usual(lambda info: len(info.shape))
    if not varying and rank and (has_blanks or any(f.shape[:1] == (0,) for f in field.infos)):
        varying = (0,)
    if varying not in ((), (0,)) or (varying and _has_image_sides(regular)):
        options["axis"] = varying[0] if len(varying) == 1 else varying
    rule: Pad | Stack | None = Pad(**options) if varying else Stack(**options)
    foreign = field.where(lambda info: info.needs_rule)
    if not (options or foreign) and (varying or not rank):
        rule = None
    notes += _notes_on_rules(regular, foreign)
    return FieldFindings(findings, notes, rule, _describe(field, regular), regular, varying)


def _notes_on_rules(field: Field, foreign: Field) -> Iterator[Finding]:
    yield (
        field.where(lambda info: info.ragged_axes),
        "is a list whose parts differ in length. The collator below pads those too.",
    )
    palette = ""
    if field.having("mode", "P"):
        palette = " Palette images give their indices; for colours, add channels=3."
    yield (
        foreign,
        f"is {first_few(foreign.tally(lambda info: info.needs_rule))}, which stays in a list "
        f"without a rule. The collator below makes it a tensor.{palette}",
    )


def _has_image_sides(field: Field) -> bool:
    """Whether some batch of these sequences could be mistaken for images."""
    return any(len(info.shape) == 3 and min(info.shape[1:]) > 4 for info in field.infos)


def _channels(info: ValueInfo, axis: int) -> int | None:
    """The number of channels, if this could be an image with its channels on `axis`."""
    sides = list(info.shape)
    count = sides.pop(axis) if len(sides) == 3 else 1
    return count if count in CHANNEL_COUNTS and min(sides) > 4 else None


def _check_channels(field: Field, findings: list[Finding], options: dict[str, Any]) -> int | None:
    """The channel axis, if these are images of mixed channel counts."""
    images = field.where(lambda info: len(info.shape) in (2, 3))
    tallies = {axis: images.tally(partial(_channels, axis=axis)) for axis in (0, 2)}
    axis = next((at for at, found in tallies.items() if len(found) > 1 and None not in found), None)
    if axis is None:
        if coloured := field.where(lambda info: info.mode not in ("", "P", "1", *PLAIN_MODES)):
            options.update(channels=coloured.usual(lambda info: info.shape[2]), channel_axis=2)
        return None
    usual = next(iter(tallies[axis]))
    options.update(channels=usual, channel_axis=axis)
    odd = images.where(lambda info: _channels(info, axis) != usual)
    findings.append(
        (
            odd,
            f"is an image of shape {_shapes(odd)}, where most have another number of channels. "
            f"The collator below converts them with channels={usual}.",
        )
    )
    return axis


def _check_rank(field: Field, findings: list[Finding], channel_axis: int | None) -> Field:
    if channel_axis is not None:  # a grey image may lack its channel axis
        field = field.with_infos(partial(_with_channel_axis, axis=channel_axis))
    rank = field.usual(lambda info: len(info.shape))
    regular = field.where(lambda info: len(info.shape) == rank)
    odd = field.where(lambda info: len(info.shape) != rank)
    findings.append(
        (
            odd,
            f"has shape {_shapes(odd)}, where most samples have rank {rank}, like "
            f"{regular.usual(lambda info: info.shape)}. Reshape or remove these samples.",
        )
    )
    return regular


def _with_channel_axis(info: ValueInfo, axis: int) -> ValueInfo:
    if len(info.shape) != 2:
        return info
    # No real image has -1 channels, so this shape stays apart from the others.
    return info._replace(shape=(*info.shape[:axis], -1, *info.shape[axis:]))


def _check_axes(
    field: Field, findings: list[Finding], channel_axis: int | None, ragged: int
) -> tuple[int, ...]:
    """The axes that vary by nature. On the others, samples of another size are problems."""
    rank = field.usual(lambda info: len(info.shape))
    sizes = {at: field.tally(partial(_size, at)) for at in range(rank)}
    uneven = [at for at in range(rank) if len(sizes[at]) > 1 and at != channel_axis]
    varying = [at for at in uneven if _is_spread(sizes[at], alone=len(uneven) == 1)]
    # Axis 0 is a length by default, even if most samples are cut to the same cap.
    is_image = channel_axis is not None or (
        rank == 3 and any(all(_channels(info, at) for info in field.infos) for at in (0, 2))
    )
    if 0 in uneven and not varying and not is_image and not _has_one_rare_size(sizes[0]):
        varying = [0]
    if ragged:
        varying = [*range(max([ragged, *(at + 1 for at in uneven)]))]
    findings += [_odd_sizes(field, at) for at in uneven if at not in varying]
    return tuple(varying)


def _size(axis: int, info: ValueInfo) -> int:
    return info.shape[axis]


def _odd_sizes(field: Field, axis: int) -> Finding:
    size = field.usual(partial(_size, axis))
    odd = field.where(lambda info: info.shape[axis] != size)
    return odd, (
        f"has shape {_shapes(odd)}, where most samples have size {size} on axis {axis}. Resize or "
        f"remove these samples; if that axis is a length, use Pad(axis={axis})."
    )


def _has_one_rare_size(counts: dict[int, int]) -> bool:
    return (
        len(counts) == 2 and 0 not in counts and 10 * min(counts.values()) <= max(counts.values())
    )


def _is_spread(counts: dict[int, int], alone: bool) -> bool:
    """Whether sizes vary as lengths do, rather than as one size with exceptions."""
    share = max(counts.values()) / sum(counts.values())
    return len(counts) > 5 or (len(counts) > 2 and share < 0.8) or (alone and share <= 0.5)


def _shapes(field: Field) -> str:
    shapes = field.tally(lambda info: tuple(size for size in info.shape if size >= 0))
    return first_few(shapes, 3)


def _describe(field: Field, regular: Field) -> str:
    spans = []
    for sizes in zip(*(info.shape for info in regular.infos), strict=True):
        low = min(map(abs, sizes))
        high = max(map(abs, sizes))
        spans.append(str(low) if low == high else f"{low}..{high}")
    dtypes = field.tally(lambda info: dtype_name(info.dtype or torch.get_default_dtype()))
    named = [name if len(dtypes) == 1 else f"{name} ({count:,})" for name, count in dtypes.items()]
    if not spans:
        shape = "number"
    elif len(spans) == 1:
        shape = f"({spans[0]},)"
    else:
        shape = f"({', '.join(spans)})"
    return f"{shape}  {', '.join(named)}"
