"""Sums, means, extremes, deviations and softmaxes over time, and the pools that take all of it."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqbatch._nn.layers.padded.operation import Operation, parts_of
from seqbatch._nn.layers.padded.steps import Steps
from seqbatch._nn.layers.padded.timeline import RefusalError, refuse_rows

_LARGEST = ("amax", "max", "logsumexp", "softmax", "log_softmax")
_SMALLEST = ("amin", "min", "softmin")
_DEVIATIONS = ("var", "std", "var_mean", "std_mean")
OVER_TIME = ("sum", "mean", *_LARGEST, *_SMALLEST, *_DEVIATIONS)


def over_time(operation: Operation, steps: Steps, axes: list[int]) -> Any:
    """`axes` are counted from the end, and may hold features too."""
    name = operation.name
    _check(operation, steps, axes)
    if name == "sum":
        result = operation.call_on(steps.zeroed())
    elif name == "mean":
        result = _mean(steps, axes, operation.call_on)
    elif name in _DEVIATIONS:
        result = _deviation(operation, steps, axes)
    else:
        result = operation.call_on(steps.filled(steps.extreme(is_lowest=name in _LARGEST)))
    if "soft" in name:
        return operation.run.track(steps.with_data(steps.with_data(result).filled(0), is_zero=True))
    return operation.track_all(result, steps.without_time(parts_of(result)[0], axes))


def adaptive_pool(operation: Operation) -> Tensor:
    steps = operation.input()
    count = 2 if "2d" in operation.name else 1
    given = operation.argument(1, "output_size")
    sizes = given if isinstance(given, (tuple, list)) else [given] * count
    axes = [at for at, size in zip(range(-count, 0), sizes, strict=True) if size is not None]
    if not any(at in steps.axes.all for at in axes):
        return operation.run.track(steps.with_data(operation.call()))
    if any(sizes[at] != 1 for at in axes):
        raise RefusalError("may pool time only to one step.")
    return global_pool(operation, steps, axes)


def global_pool(operation: Operation, steps: Steps, axes: list[int]) -> Tensor:
    _check(operation, steps, axes)
    if "avg" in operation.name:
        pooled = _mean(steps, axes, partial(torch.mean, dim=axes, keepdim=True))
    else:
        pooled = steps.filled(steps.extreme(is_lowest=True))
        for at in axes[::-1]:  # of equal values, the first gets the gradient, as in a pool
            pooled = pooled.max(dim=at, keepdim=True).values
    return operation.run.track(steps.without_time(pooled))


def _check(operation: Operation, steps: Steps, axes: list[int]) -> None:
    operation.run.require_our_backward()
    if steps.axes.batch is None or not all(at in axes for at in steps.axes.times):
        raise RefusalError("may work along time only on all the time axes of the batch.")
    steps.require_features_on([at for at in axes if at not in steps.axes.times])
    steps.timeline.require_no_gaps()
    refuse_rows((steps.timeline.lengths < 1).any(dim=1), "has no value for an empty row.")


def _counts(steps: Steps, axes: list[int]) -> tuple[Tensor, int]:
    """How many of a row's values on those axes are real, and how many there are."""
    features = math.prod([steps.data.shape[at] for at in axes if at not in steps.axes.times])
    dtype = torch.promote_types(steps.data.dtype, torch.float32)
    real = steps.mask().sum(dim=axes, keepdim=True, dtype=dtype) * features
    return real, math.prod([steps.data.shape[at] for at in axes])


def _scaled(result: Tensor, factors: Tensor, axes: list[int]) -> Tensor:
    factors = factors if factors.ndim == result.ndim else factors.squeeze(axes)
    return (result * factors).to(result.dtype)


def _mean(steps: Steps, axes: list[int], mean: Callable[[Tensor], Tensor]) -> Tensor:
    real, total = _counts(steps, axes)
    return _scaled(mean(steps.zeroed()), total / real, axes)


def _deviation(operation: Operation, steps: Steps, axes: list[int]) -> Any:
    """With their mean as padding, the values have their own sum of squares."""
    mean = _mean(steps, axes, partial(torch.mean, dim=axes, keepdim=True))
    result = operation.call_on(torch.where(steps.mask(), steps.data, mean))
    correction = operation.kwargs.get("correction")
    if correction is None:
        correction = int(operation.argument(2, "unbiased", True))
    real, total = _counts(steps, axes)
    factors = (total - correction) / (real - correction).clamp(min=0)
    factors = factors.sqrt() if operation.name.startswith("std") else factors
    if isinstance(result, Tensor):
        return _scaled(result, factors, axes)
    return _scaled(result[0], factors, axes), result[1]
