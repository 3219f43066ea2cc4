"""The problems of one numeric field, and the rule that it calls for."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from seqbatch._check.observe import Field, Seen
from seqbatch._collate.channels import CHANNEL_COUNTS
from seqbatch._collate.dtypes import dtype_name, promote
from seqbatch._collate.rules import Pad, Stack
from seqbatch._messages import listing

Finding = tuple[Field, str]


@dataclass
class Verdict:
    findings: list[Finding]
    rule: Pad | Stack | None  # None where the collator's default is right
    about: str
    regular: Field  # the samples of the usual rank
    varying: tuple[int, ...]


def judge_arrays(field: Field, has_blanks: bool) -> Verdict:
    """`field` holds arrays and numbers. `has_blanks` says that some other samples are `[]`."""
    findings: list[Finding] = []
    options: dict[str, Any] = {}
    _check_dtypes(field, findings, options)
    channel_axis = _check_channels(field, findings, options)
    regular = _check_rank(field, findings, channel_axis)
    varying = _check_axes(regular, findings, channel_axis)
    if not varying and (has_blanks or field.where(lambda seen: seen.shape[:1] == (0,)).forms):
        varying = (0,) if regular.usual(lambda seen: len(seen.shape)) else ()
    findings.append(
        (
            field.where(lambda seen: seen.fault == "not finite"),
            "has NaN or infinity, which would spoil the loss. Clean or remove these samples.",
        )
    )
    findings.append(
        (
            field.where(lambda seen: seen.fault == "overflow"),
            "has a value too large for the dtype that it becomes. Pass a wider dtype, or rescale.",
        )
    )
    rule: Pad | Stack | None = Stack(**options)
    if varying:
        if varying != (0,) or _has_image_sides(regular):
            options["axis"] = varying[0] if len(varying) == 1 else varying
        rule = Pad(**options) if options else None
    elif not options and not regular.usual(lambda seen: len(seen.shape)):
        rule = None
    return Verdict(findings, rule, _describe(field, regular), regular, varying)


def _has_image_sides(field: Field) -> bool:
    """Whether some batch of these sequences could be mistaken for images."""
    return any(len(seen.shape) == 3 and min(seen.shape[1:]) > 4 for seen in field.forms)


def _check_dtypes(field: Field, findings: list[Finding], options: dict[str, Any]) -> None:
    dtypes = [dtype for dtype in field.tally(lambda seen: seen.dtype) if dtype is not None]
    if len(dtypes) < 2:
        return
    options["dtype"] = common = promote(dtypes)
    if not all(seen.loose for seen in field.forms):
        others = listing([dtype_name(dtype) for dtype in dtypes[1:]])
        findings.append(
            (
                field.where(lambda seen: seen.dtype != dtypes[0]),
                f"has dtype {others}, where most samples give {dtype_name(dtypes[0])}. The "
                f"collator below makes all {dtype_name(common)}, without rescaling: check that "
                "their ranges agree.",
            )
        )


def _channels(seen: Seen, axis: int) -> int | None:
    """The number of channels, if this could be an image with its channels on `axis`."""
    sides = list(seen.shape)
    count = sides.pop(axis) if len(sides) == 3 else 1
    return count if count in CHANNEL_COUNTS and min(sides) > 4 else None


def _check_channels(field: Field, findings: list[Finding], options: dict[str, Any]) -> int | None:
    """The channel axis, if these are images of mixed channel counts."""
    images = field.where(lambda seen: len(seen.shape) in (2, 3))
    tallies = {axis: images.tally(partial(_channels, axis=axis)) for axis in (0, 2)}
    axis = next((at for at, found in tallies.items() if len(found) > 1 and None not in found), None)
    if axis is None:
        return None
    usual = next(iter(tallies[axis]))
    options.update(channels=usual, channel_axis=axis)
    odd = images.where(lambda seen: _channels(seen, axis) != usual)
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
        field = Field(
            (_with_channel_axis(seen, channel_axis), indices)
            for seen, indices in field.forms.items()
        )
    rank = field.usual(lambda seen: len(seen.shape))
    regular = field.where(lambda seen: len(seen.shape) == rank)
    odd = field.where(lambda seen: len(seen.shape) != rank)
    findings.append(
        (
            odd,
            f"has shape {_shapes(odd)}, where most samples have rank {rank}, like "
            f"{regular.usual(lambda seen: seen.shape)}. Reshape or remove these samples.",
        )
    )
    return regular


def _with_channel_axis(seen: Seen, axis: int) -> Seen:
    if len(seen.shape) != 2:
        return seen
    # No real image has -1 channels, so this form stays apart from the others.
    return seen._replace(shape=(*seen.shape[:axis], -1, *seen.shape[axis:]))


def _check_axes(field: Field, findings: list[Finding], channel_axis: int | None) -> tuple[int, ...]:
    """The axes that vary by nature. On the others, samples of another size are problems."""
    rank = field.usual(lambda seen: len(seen.shape))
    sizes = {at: field.tally(partial(_size, at)) for at in range(rank)}
    uneven = [at for at in range(rank) if len(sizes[at]) > 1 and at != channel_axis]
    varying = [at for at in uneven if _is_spread(sizes[at], alone=len(uneven) == 1)]
    # Axis 0 is a length by default, even if most samples are cut to the same cap.
    is_image = channel_axis is not None or (
        rank == 3 and any(all(_channels(seen, at) for seen in field.forms) for at in (0, 2))
    )
    if 0 in uneven and not varying and not is_image and not _has_one_rare_size(sizes[0]):
        varying = [0]
    findings += [_odd_sizes(field, at) for at in uneven if at not in varying]
    return tuple(varying)


def _size(axis: int, seen: Seen) -> int:
    return seen.shape[axis]


def _odd_sizes(field: Field, axis: int) -> Finding:
    size = field.usual(partial(_size, axis))
    odd = field.where(lambda seen: seen.shape[axis] != size)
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
    shapes = field.tally(lambda seen: tuple(size for size in seen.shape if size >= 0))
    return listing(shapes, 3)


def _describe(field: Field, regular: Field) -> str:
    spans = []
    for sizes in zip(*(seen.shape for seen in regular.forms), strict=True):
        low, high = min(map(abs, sizes)), max(map(abs, sizes))
        spans.append(str(low) if low == high else f"{low}..{high}")
    dtypes = field.tally(lambda seen: dtype_name(seen.dtype or torch.get_default_dtype()))
    named = [name if len(dtypes) == 1 else f"{name} ({count:,})" for name, count in dtypes.items()]
    shape = f"({', '.join(spans)}{',' * (len(spans) == 1)})" if spans else "number"
    return f"{shape}  {', '.join(named)}"
