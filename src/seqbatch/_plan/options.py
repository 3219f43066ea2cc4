"""The options of a plan, each with its default and its check. `BucketSampler` describes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from seqbatch._base.arguments import require_bool, require_choice, require_int, require_positive
from seqbatch._plan.lengths import MAX_SAMPLES

MAX_SHAPES = 256


def _budgets(name: str, max_tokens: Any) -> tuple[float | None, ...] | None:
    if np.ndim(max_tokens) == 0:
        return (require_positive(name, max_tokens),)
    budgets = tuple(None if cap is None else require_positive(name, cap) for cap in max_tokens)
    return budgets if any(budgets) else None


def _boundaries(name: str, boundaries: Any) -> tuple[float, ...]:
    array = np.asarray(boundaries)
    if array.ndim != 1 or array.dtype.kind not in "iuf":
        raise TypeError(
            f"{name} must be a list of lengths, like [100, 200], but is {boundaries!r}."
        )
    values = tuple(array.astype(np.float64).tolist())
    if not all(value >= 0 for value in values) or any(a >= b for a, b in pairwise(values)):
        raise ValueError(
            f"{name} must be increasing and not negative, but is {array.tolist()}. Sort them "
            "and remove repeats."
        )
    return values


def _option(default: Any, check: Callable[..., Any], **rule: Any) -> Any:
    """A field whose value is `check(name, value, **rule)`. A default of None needs no check."""
    return field(default=default, metadata={"check": partial(check, **rule)})


@dataclass(frozen=True)
class PlanOptions:
    """Get one from `make_plan_options`, which runs the checks."""

    batch_size: int | None = _option(None, require_int)
    # One for all columns, or one for each.
    max_tokens: tuple[float | None, ...] | None = _option(None, _budgets)
    bucket_size: float | None = _option(None, require_positive)
    num_buckets: int | None = _option(None, require_int)
    boundaries: tuple[float, ...] | None = _option(None, _boundaries)
    shuffle: bool = _option(True, require_bool)
    seed: int = _option(0, require_int, least=0)
    drop_last: bool = _option(False, require_bool)
    oversize: str = _option("error", require_choice, choices=("error", "alone", "skip"))
    sort_within_batch: bool = _option(False, require_bool)
    epoch_size: int | None = _option(None, require_int)
    min_batch_size: int = _option(1, require_int)
    shapes: int | None = _option(None, require_int, least=None)
    heaviest_first: bool = _option(False, require_bool)
    # `StepSampler` alone has these, and its `batch_size` is that of a step on all ranks.
    micro_batches: int | None = _option(None, require_int)


def make_plan_options(batch_size: Any = None, **given: Any) -> PlanOptions:
    unchecked = PlanOptions(batch_size, **given)
    checked = {}
    for option in fields(PlanOptions):
        value = getattr(unchecked, option.name)
        if value is not None or option.default is not None:
            checked[option.name] = option.metadata["check"](option.name, value)
    options = PlanOptions(**checked)
    _check_together(options)
    return options


def options_among(arguments: Mapping[str, Any]) -> PlanOptions:
    """From all of a call's arguments, such as its `locals()`. Those of other names are ignored."""
    names = arguments.keys() & {option.name for option in fields(PlanOptions)}
    return make_plan_options(**{name: arguments[name] for name in names})


def _check_together(options: PlanOptions) -> None:
    if options.batch_size is None and options.max_tokens is None:
        raise ValueError(
            "A batch needs a cap. Pass batch_size (samples in a batch), max_tokens (samples × the "
            "longest of them), or both."
        )
    ways = {name: getattr(options, name) for name in ("bucket_size", "num_buckets", "boundaries")}
    given = [name for name, value in ways.items() if value is not None]
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} set the same thing. Pass only one of them.")
    epoch_size = options.epoch_size
    if (epoch_size or 0) > MAX_SAMPLES:
        raise ValueError(
            f"epoch_size is {epoch_size:,}, and the limit is {MAX_SAMPLES:,}. Run more epochs."
        )
    if options.shapes is None:
        _check_sizes(options)
    else:
        _check_shapes(options.shapes, options.drop_last)
        least = None if options.min_batch_size == 1 else options.min_batch_size
        refuse_beside_shapes(**ways, epoch_size=epoch_size, min_batch_size=least)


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
                f"shapes cannot be used with {name}, as shapes chooses the buckets itself, and "
                f"draws each sample once in an epoch. Leave out {name}, or shapes."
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
            f"min_batch_size={least} is over batch_size={options.batch_size}. Lower "
            "min_batch_size, or raise batch_size."
        )
    if least > 1 and options.oversize == "alone":
        raise ValueError(
            f'min_batch_size={least} forbids the batches of one that oversize="alone" makes. Use '
            'oversize="skip", or raise max_tokens.'
        )
