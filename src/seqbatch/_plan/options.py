"""The options of a plan, validated once."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from seqbatch._base.arguments import (
    optional_int,
    require_bool,
    require_choice,
    require_int,
    require_positive,
)
from seqbatch._plan.lengths import MAX_SAMPLES

MAX_SHAPES = 256


@dataclass(frozen=True)
class PlanOptions:
    batch_size: int | None
    max_tokens: tuple[float | None, ...] | None  # one for all columns, or one for each
    bucket_size: float | None
    num_buckets: int | None
    boundaries: tuple[float, ...] | None
    shuffle: bool
    seed: int
    drop_last: bool
    oversize: str
    sort_within_batch: bool = False
    epoch_size: int | None = None
    min_batch_size: int = 1
    shapes: int | None = None
    heaviest_first: bool = False


def make_plan_options(
    batch_size: Any = None,
    *,
    max_tokens: Any = None,
    bucket_size: Any = None,
    num_buckets: Any = None,
    boundaries: Any = None,
    shuffle: Any = True,
    seed: Any = 0,
    drop_last: Any = False,
    oversize: Any = "error",
    sort_within_batch: Any = False,
    epoch_size: Any = None,
    min_batch_size: Any = 1,
    shapes: Any = None,
    heaviest_first: Any = False,
) -> PlanOptions:
    options = PlanOptions(
        batch_size=optional_int("batch_size", batch_size),
        max_tokens=_budgets(max_tokens),
        bucket_size=None if bucket_size is None else require_positive("bucket_size", bucket_size),
        num_buckets=optional_int("num_buckets", num_buckets),
        boundaries=_boundaries(boundaries),
        shuffle=require_bool("shuffle", shuffle),
        seed=require_int("seed", seed, least=0),
        drop_last=require_bool("drop_last", drop_last),
        oversize=require_choice("oversize", oversize, ("error", "alone", "skip")),
        sort_within_batch=require_bool("sort_within_batch", sort_within_batch),
        epoch_size=optional_int("epoch_size", epoch_size),
        min_batch_size=require_int("min_batch_size", min_batch_size),
        shapes=optional_int("shapes", shapes, least=None),
        heaviest_first=require_bool("heaviest_first", heaviest_first),
    )
    if options.batch_size is None and options.max_tokens is None:
        raise ValueError(
            "A batch needs a cap. Pass batch_size (samples in a batch), max_tokens (samples × the "
            "longest of them), or both."
        )
    ways = {"bucket_size": bucket_size, "num_buckets": num_buckets, "boundaries": boundaries}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} set the same thing. Pass only one of them.")
    if (options.epoch_size or 0) > MAX_SAMPLES:
        raise ValueError(
            f"epoch_size is {epoch_size:,}, and the limit is {MAX_SAMPLES:,}. Run more epochs."
        )
    if options.shapes is None:
        _check_sizes(options)
    else:
        _check_shapes(options.shapes, options.drop_last)
        least = None if options.min_batch_size == 1 else options.min_batch_size
        refuse_beside_shapes(**ways, epoch_size=epoch_size, min_batch_size=least)
    return options


def _check_shapes(shapes: int, drop_last: bool) -> None:
    if shapes < (1 if drop_last else 2):
        raise ValueError(
            f"shapes must be at least 2, as an epoch's short step has a shape of its own, but is "
            f"{shapes}. With drop_last=True, which leaves that step out, it may be 1."
        )
    if shapes > MAX_SHAPES:
        raise ValueError(f"shapes is {shapes:,}, and the limit is {MAX_SHAPES}. Use fewer.")


def refuse_beside_shapes(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"shapes cannot be used with {name}, as it decides the buckets by itself, and "
                f"fills each batch with one draw of each sample. Leave out {name}, or shapes."
            )


def _check_sizes(options: PlanOptions) -> None:
    least = options.min_batch_size
    if least == 1 and options.drop_last and options.max_tokens is not None:
        raise ValueError(
            "drop_last=True cannot be used with max_tokens, where batches have no full size, "
            "unless min_batch_size is given. Leave drop_last out: every rank gets the same number "
            "of batches without it."
        )
    if least > (options.batch_size or least):
        raise ValueError(
            f"min_batch_size={least} is over batch_size={options.batch_size}. Lower the first, or "
            "raise the second."
        )
    if least > 1 and options.oversize == "alone":
        raise ValueError(
            f'min_batch_size={least} forbids the batches of one that oversize="alone" makes. Use '
            'oversize="skip", or raise max_tokens.'
        )


def _budgets(max_tokens: Any) -> tuple[float | None, ...] | None:
    if max_tokens is None:
        return None
    if np.ndim(max_tokens) == 0:
        return (require_positive("max_tokens", max_tokens),)
    budgets = tuple(
        None if cap is None else require_positive("max_tokens", cap) for cap in max_tokens
    )
    return budgets if any(budgets) else None


def _boundaries(boundaries: Any) -> tuple[float, ...] | None:
    if boundaries is None:
        return None
    array = np.asarray(boundaries)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TypeError(
            f"boundaries must be a list of lengths, like [100, 200], but is {boundaries!r}."
        )
    values = tuple(array.astype(np.float64).tolist())
    if not all(value >= 0 for value in values) or any(a >= b for a, b in pairwise(values)):
        raise ValueError(
            f"boundaries must be increasing and not negative, but is {array.tolist()}. Sort them "
            "and remove repeats."
        )
    return values
