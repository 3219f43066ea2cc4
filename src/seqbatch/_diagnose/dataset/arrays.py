"""The problems with one field of arrays and numbers, and the rule that it calls for."""

from functools import partial
from typing import Any

import numpy as np
import torch

from seqbatch._base.messages import first_few
from seqbatch._batch.collate.channels import count_channels, mixed_channel_axis
from seqbatch._batch.collate.dtypes import dtype_name, loses_steps, promote
from seqbatch._batch.collate.rules import Pad, Stack
from seqbatch._diagnose.dataset.field import Field, Findings
from seqbatch._diagnose.dataset.observe import ValueInfo
from seqbatch._samples.values import PLAIN_MODES

_NOT_FINITE = "has NaN or infinity, which would spoil the loss. Clean or remove these samples."


class ArrayCheck:
    """Adds to `problems` and `notes`. `has_blanks` says that some other samples are `[]`."""

    def __init__(self, field: Field, has_blanks: bool, problems: Findings, notes: Findings) -> None:
        self._field = field
        self._problems = problems
        self._notes = notes
        self._options: dict[str, Any] = {}  # of the rule
        self._choose_dtype(has_blanks)
        channel_axis = self._check_channels()
        self.rank, self.regular = self._check_rank(channel_axis)
        self.varying = self._check_axes(channel_axis)
        has_empty_rows = has_blanks or any(info.shape[:1] == (0,) for info in field.infos)
        if self.rank and has_empty_rows and not self.varying:
            self.varying = (0,)
        self.rule = self._choose_rule()

    def _choose_dtype(self, has_blanks: bool) -> None:
        """One that keeps every value. The rule names it unless every batch would get it anyway."""
        field = self._field.where(lambda info: info.dtype)
        dtypes = [dtype for dtype in field.tally(lambda info: info.dtype) if dtype is not None]
        if not dtypes:
            return
        common = promote(dtypes)
        if common.is_floating_point or common.is_complex:
            common = self._widen(common)
        if len(dtypes) > 1 and not all(info.untyped for info in field.infos):
            others = first_few([dtype_name(dtype) for dtype in dtypes[1:]])
            self._problems.add(
                field.where(lambda info: info.dtype != dtypes[0]),
                f"has dtype {others}, where most samples give {dtype_name(dtypes[0])}. The "
                f"collator below makes all {dtype_name(common)}, without rescaling: check that "
                "their ranges agree.",
            )
        if has_blanks or len(field) < len(self._field) or dtypes != [common]:
            self._options["dtype"] = common

    def _widen(self, usual: torch.dtype) -> torch.dtype:
        """That type of float, or a wider one if some values need it."""
        field = self._field
        self._problems.add(
            field.having("float_bits", 128),
            "has an integer that no float can hold, beside values that are not integers. Make the "
            "integers a field of their own.",
        )
        all_need_it = loses_steps(np.sort(field.numbers))
        fine = field.where(lambda info: all_need_it or info.float_bits > 32)
        wide = torch.promote_types(usual, torch.float64) if fine else usual
        if wide != usual:
            self._notes.add(
                fine,
                f"has values, such as Unix times, that {dtype_name(usual)} would spoil. The "
                f"collator below makes the field {dtype_name(wide)}.",
            )
        return wide

    def _check_channels(self) -> int | None:
        """The channel axis, if these are images of mixed channel counts."""
        images = self._field.where(lambda info: info.rank in (2, 3))
        axis = mixed_channel_axis([info.shape for info in images.infos])
        if axis is not None:
            usual = images.usual(lambda info: count_channels(info.shape, axis))
            self._options.update(channels=usual, channel_axis=axis)
            odd = images.where(lambda info: count_channels(info.shape, axis) != usual)
            self._problems.add(
                odd,
                f"is an image of shape {_shapes(odd)}, where most have another number of channels. "
                f"The collator below converts them with channels={usual}.",
            )
        elif coloured := images.where(lambda info: info.mode not in ("", "P", "1", *PLAIN_MODES)):
            self._options.update(channels=coloured.usual(partial(_size, 2)), channel_axis=2)
        return axis

    def _check_rank(self, channel_axis: int | None) -> tuple[int, Field]:
        """The usual rank, and the samples that have it."""
        field = self._field
        if channel_axis is not None:  # a grey image may lack its channel axis
            field = field.with_infos(partial(_with_channel_axis, axis=channel_axis))
        rank = field.usual(lambda info: info.rank)
        regular = field.having("rank", rank)
        odd = field.where(lambda info: info.rank != rank)
        self._problems.add(
            odd,
            f"has shape {_shapes(odd)}, where most samples have rank {rank}, like "
            f"{regular.usual(lambda info: info.shape)}. Reshape or remove these samples.",
        )
        return rank, regular

    def _check_axes(self, channel_axis: int | None) -> tuple[int, ...]:
        """The axes that vary by nature. On the others, samples of another size are problems."""
        infos = self.regular.infos
        sizes = [self.regular.tally(partial(_size, at)) for at in range(self.rank)]
        uneven = [at for at in range(self.rank) if len(sizes[at]) > 1 and at != channel_axis]
        varying = [at for at in uneven if _is_spread(sizes[at], alone=len(uneven) == 1)]
        # Axis 0 is a length by default, even if most samples are cut to the same cap.
        fit_images = any(all(count_channels(info.shape, at) for info in infos) for at in (0, 2))
        is_image = channel_axis is not None or (self.rank == 3 and fit_images)
        if 0 in uneven and not varying and not is_image and not _has_one_rare_size(sizes[0]):
            varying = [0]
        if ragged := max(info.ragged_axes for info in infos):
            varying = [*range(max([ragged, *(at + 1 for at in uneven)]))]
        for at in uneven:
            if at not in varying:
                self._report_odd_sizes(at)
        return tuple(varying)

    def _report_odd_sizes(self, axis: int) -> None:
        size = self.regular.usual(partial(_size, axis))
        odd = self.regular.where(lambda info: info.shape[axis] != size)
        self._problems.add(
            odd,
            f"has shape {_shapes(odd)}, where most samples have size {size} on axis {axis}. Resize "
            f"or remove these samples; if that axis is a length, use Pad(axis={axis}).",
        )

    def _choose_rule(self) -> Pad | Stack | None:
        """None where the collator's default is right."""
        self._notes.add(
            self.regular.where(lambda info: info.ragged_axes),
            "is a list whose parts differ in length. The collator below pads those too.",
        )
        foreign = self._field.where(lambda info: info.needs_rule)
        palette = " Palette images give their indices; for colours, add channels=3."
        self._notes.add(
            foreign,
            f"is {first_few(foreign.tally(lambda info: info.needs_rule))}, which stays in a list "
            "without a rule. The collator below makes it a tensor."
            + (palette if self.regular.having("mode", "P") else ""),
        )
        varying = self.varying
        # Some batch of such sequences could be mistaken for images.
        like_images = self.regular.where(lambda info: info.rank == 3 and min(info.shape[1:]) > 4)
        if varying and (varying != (0,) or like_images):
            self._options["axis"] = varying[0] if len(varying) == 1 else varying
        if not (self._options or foreign) and (varying or not self.rank):
            return None
        return Pad(**self._options) if varying else Stack(**self._options)

    def check_values(self, allows_nan: bool) -> None:
        field = self._field
        self._problems.add(field.having("fault", "infinity"), _NOT_FINITE)
        self._problems.add(
            field.having("fault", "overflow"),
            "has a value too large for the dtype that it becomes. Pass a wider dtype, or rescale.",
        )
        if not allows_nan:
            hint = f'If NaN means "not observed", pass allow_nan=({field.name!r},).'
            self._problems.add(field.having("fault", "NaN"), f"{_NOT_FINITE} {hint}")
        meanings = [meaning for meaning in field.tally(lambda info: info.meaning) if meaning]
        if len(meanings) > 1:
            self._problems.add(
                field.where(lambda info: info.meaning not in ("", meanings[0])),
                f"has {meanings[1]}, where most samples have {meanings[0]}. Give all the same "
                "columns, in one order, and one unit of time.",
            )

    def describe(self) -> str:
        """Such as "(10..29, 13)  float32"."""
        spans = []
        for sizes in zip(*(info.shape for info in self.regular.infos), strict=True):
            low = min(map(abs, sizes))
            high = max(map(abs, sizes))
            spans.append(str(low) if low == high else f"{low}..{high}")
        shape = f"({spans[0]},)" if len(spans) == 1 else f"({', '.join(spans)})"
        dtypes = self._field.where(lambda info: info.dtype).tally(
            lambda info: dtype_name(info.dtype)
        )
        named = [name if len(dtypes) == 1 else f"{name} ({dtypes[name]:,})" for name in dtypes]
        return f"{shape if spans else 'number'}  {', '.join(named)}"


def _with_channel_axis(info: ValueInfo, axis: int) -> ValueInfo:
    if info.rank != 2:
        return info
    # No real image has -1 channels, so this shape stays apart from the others.
    return info._replace(shape=(*info.shape[:axis], -1, *info.shape[axis:]))


def _size(axis: int, info: ValueInfo) -> int:
    return info.shape[axis]


def _has_one_rare_size(counts: dict[int, int]) -> bool:
    is_rare = 10 * min(counts.values()) <= max(counts.values())
    return len(counts) == 2 and 0 not in counts and is_rare


def _is_spread(counts: dict[int, int], alone: bool) -> bool:
    """Whether sizes vary as lengths do, rather than as one size with exceptions."""
    share = max(counts.values()) / sum(counts.values())
    return len(counts) > 5 or (len(counts) > 2 and share < 0.8) or (alone and share <= 0.5)


def _shapes(field: Field) -> str:
    shapes = field.tally(lambda info: tuple(size for size in info.shape if size >= 0))
    return first_few(shapes, 3)
