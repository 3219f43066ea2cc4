"""Functions that mix the features of one step."""

from typing import Any

import torch
from torch import Tensor

from seqbatch._nn.layers.padded.operation import Operation
from seqbatch._nn.layers.padded.rules import reductions
from seqbatch._nn.layers.padded.rules.elementwise import on_each_value
from seqbatch._nn.layers.padded.steps import Steps
from seqbatch._nn.layers.padded.timeline import RefusalError

_REDUCTIONS = ("sum", "mean", "var", "std", "var_mean", "std_mean", "amax", "amin", "max", "min")
# The position of each function's argument `dim`, and its default.
AXIS_ARGUMENTS: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "logsumexp", *_REDUCTIONS), (1, None)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm"), (2, None)),
    "glu": (1, -1),
    "normalize": (2, 1),
}
_SINGULAR_AT_ZERO = ("std", "std_mean", "norm", "linalg_norm", "linalg_vector_norm", "normalize")


def linear(operation: Operation) -> Tensor:
    steps = operation.input()
    steps.require_features_on([-1])
    result = operation.call()
    axes = steps.axes.without([-1] if result.ndim < steps.data.ndim else [])  # for a 1-D weight
    return operation.run.track(Steps(result, steps.timeline, axes))


def layer_norm(operation: Operation) -> Tensor:
    steps = operation.input()
    shape = operation.argument(1, "normalized_shape")
    steps.require_features_on(list(range(-1 if isinstance(shape, int) else -len(shape), 0)))
    data = steps.data
    if operation.argument(4 if operation.name == "layer_norm" else 3, "eps") == 0:
        # Padding whose features are all equal would become NaN.
        ramp = torch.arange(1, data.shape[-1] + 1, dtype=data.dtype, device=data.device)
        data = data if steps.axes.batch is None else torch.where(steps.mask(), data, ramp)
    return operation.run.track(steps.with_data(operation.call_on(data)))


def on_channels(operation: Operation) -> Tensor:
    steps = operation.input()
    if operation.name != "prelu" or operation.argument(1, "weight").numel() > 1:
        steps.require_batch_then_channels()
    is_zero = steps.is_zero and operation.name != "feature_alpha_dropout"
    return operation.run.track(steps.with_data(operation.call(), is_zero))


def along_axes(operation: Operation) -> Any:
    position, default = AXIS_ARGUMENTS[operation.name]
    given = operation.argument(position, "dim", operation.kwargs.get("axis", default))
    if isinstance(given, (Tensor, Steps)):  # max or min of two tensors
        return on_each_value(operation)
    steps = operation.input()
    if given is None or isinstance(given, bool) or given in ((), []):
        raise RefusalError("would mix the samples of this batch.")
    rank = steps.data.ndim
    axes = [at % rank - rank for at in ([given] if isinstance(given, int) else given)]
    if operation.name in reductions.OVER_TIME and any(at in steps.axes.times for at in axes):
        return reductions.over_time(operation, steps, axes)
    steps.require_features_on(axes)
    data = steps.filled(1) if operation.name in _SINGULAR_AT_ZERO else steps.data
    result = operation.call_on(data)
    first = result if isinstance(result, Tensor) else result[0]
    dropped = axes if first.ndim < rank else []
    return operation.track_all(result, Steps(first, steps.timeline, steps.axes.without(dropped)))


def embed(operation: Operation) -> Tensor:
    steps = operation.input()
    if operation.argument(3, "max_norm") is not None or operation.argument(5, "scale_grad_by_freq"):
        raise RefusalError("has max_norm or scale_grad_by_freq, which would count the padding.")
    vectors = operation.call_on(steps.zeroed())
    return operation.run.track(Steps(vectors, steps.timeline, steps.axes.with_new(-1)))


def multiply_by_matrix(operation: Operation) -> Tensor:
    left = operation.argument(0, "input")
    right = operation.argument(1, "other")
    steps, matrix, axis = (left, right, -1) if isinstance(left, Steps) else (right, left, -2)
    if not isinstance(matrix, Tensor) or matrix.ndim != 2:
        raise RefusalError("may multiply the batch only by a matrix of parameters.")
    steps.require_features_on([axis])
    return operation.run.track(steps.with_data(operation.call()))
