"""What one numeric field's values call for: a dtype, or a repair."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from seqbatch._base.messages import first_few
from seqbatch._batch.collate.dtypes import dtype_name, loses_steps, promote
from seqbatch._diagnose.dataset.observe import Field, Finding

_FAULTS = {
    "infinity": "has NaN or infinity, which would spoil the loss. Clean or remove these samples.",
    "overflow": "has a value too large for the dtype that it becomes. Pass a wider dtype, or "
    "rescale.",
}


def value_problems(field: Field, name: Any, allows_nan: bool) -> Iterator[Finding]:
    faults = dict(_FAULTS)
    if not allows_nan:
        faults["NaN"] = (
            f'{_FAULTS["infinity"]} If NaN means "not observed", pass allow_nan=({name!r},).'
        )
    for fault, message in faults.items():
        yield field.having("fault", fault), message
    meanings = [meaning for meaning in field.tally(lambda info: info.meaning) if meaning]
    if len(meanings) > 1:
        yield (
            field.where(lambda info: info.meaning not in ("", meanings[0])),
            f"has {meanings[1]}, where most samples have {meanings[0]}. Give all the same columns, "
            "in one order, and one unit of time.",
        )


def choose_dtype(
    field: Field, problems: list[Finding], notes: list[Finding]
) -> tuple[torch.dtype, bool]:
    """The dtype that keeps every value, and whether every batch would get it without a rule."""
    dtypes = [dtype for dtype in field.tally(lambda info: info.dtype) if dtype is not None]
    usual = promote(dtypes)
    common = usual
    if common.is_floating_point or common.is_complex:
        fine = field.where(lambda info: info.float_bits > 32)
        if loses_steps(np.sort(field.numbers)):
            fine = field
        if fine.infos:
            common = torch.promote_types(common, torch.float64)
        if common != usual:
            notes.append(
                (
                    fine,
                    f"has values, such as Unix times, that {dtype_name(usual)} would spoil. The "
                    f"collator below makes the field {dtype_name(common)}.",
                )
            )
        problems.append(
            (
                field.having("float_bits", 128),
                "has an integer that no float can hold, beside values that are not integers. "
                "Make the integers a field of their own.",
            )
        )
    if len(dtypes) > 1 and not all(info.untyped for info in field.infos):
        others = first_few([dtype_name(dtype) for dtype in dtypes[1:]])
        problems.append(
            (
                field.where(lambda info: info.dtype != dtypes[0]),
                f"has dtype {others}, where most samples give {dtype_name(dtypes[0])}. The "
                f"collator below makes all {dtype_name(common)}, without rescaling: check that "
                "their ranges agree.",
            )
        )
    return common, dtypes == [common]
