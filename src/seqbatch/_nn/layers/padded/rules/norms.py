"""Norms that take statistics over time, here over the real steps alone.

torch's fused norms can give those. If a share f of the values is real, scale them by 1 / √f, and
fill the padding with their mean. The whole then has the variance of the real values. Its norm is
theirs over √f, which the weight undoes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import spread
from seqbatch._batch.padded.transfer import send
from seqbatch._frameworks.torch_graphs import is_in_graph
from seqbatch._nn.layers.norm import Norm, norm_of
from seqbatch._nn.layers.padded.operation import Operation
from seqbatch._nn.layers.padded.steps import Steps
from seqbatch._nn.layers.padded.timeline import RefusalError, refuse_rows


def batch_norm(operation: Operation) -> Tensor:
    steps = operation.input()
    steps.require_batch_then_channels()
    norm = norm_of(operation.function, operation.args, operation.kwargs)
    if not norm.training or not steps.data.numel():
        return operation.run.track(steps.with_data(operation.call()))
    if not is_in_graph() and _real_values(steps) == 1:
        raise RefusalError("needs more than 1 value per channel when training, and has one step.")
    if steps.data.ndim > 3 and not is_in_graph():  # this leaves planes in their faster layout
        return operation.run.track(on_joined_steps(steps, operation.call_on))
    data, mask = _flattened(steps)
    filled, scale, count = _with_mean_as_padding(data, mask, (0, 2))
    weight, bias = _affine(norm.weight, norm.bias, data)
    # With a momentum of 1, these become the batch's own statistics.
    mean = torch.zeros_like(bias)
    variance = torch.ones_like(bias)
    result = Norm(None, mean, variance, weight / scale[0, 0], bias, True, 1, norm.eps).on(filled)
    count = count.flatten()
    unbiased = variance * (1 - 1 / mask.numel()) * count / (count - 1).clamp(min=1)
    _update(norm, mean / scale.flatten(), unbiased, has_enough=count > 1)
    return operation.run.track(_like(steps, result))


def on_joined_steps(steps: Steps, norm: Callable[[Tensor], Tensor]) -> Steps:
    """`norm` gets the real values as (values, channels). The result has its channels last."""
    steps.require_batch_then_channels()
    data = steps.data.movedim(1, -1)
    mask = spread(steps.timeline.mask, steps.axes.all, data.ndim)
    places = mask.expand(len(data), 1, *data.shape[1:-1]).flatten().nonzero()[:, 0]
    places = send(places, data.device)
    values = data.flatten(0, -2)
    normed = norm(values.index_select(0, places))
    values = normed.new_zeros(values.shape).index_copy_(0, places, normed)
    return steps.with_data(values.view(data.shape).movedim(-1, 1), is_zero=True)


def group_norm(operation: Operation) -> Tensor:
    steps = operation.input()
    steps.require_batch_then_channels()
    groups = operation.argument(1, "num_groups")
    weight, bias = _affine(
        operation.argument(2, "weight"), operation.argument(3, "bias"), steps.data
    )
    result, *_ = _normalise_rows(steps, groups, weight, bias, operation.argument(4, "eps", 1e-5))
    return operation.run.track(result)


def instance_norm(operation: Operation) -> Tensor:
    steps = operation.input()
    steps.require_batch_then_channels()
    norm = norm_of(operation.function, operation.args, operation.kwargs)
    if not norm.training:
        return operation.run.track(steps.with_data(operation.call()))
    weight, bias = _affine(norm.weight, norm.bias, steps.data)
    channels = steps.data.shape[1]
    result, filled, scale, count = _normalise_rows(steps, channels, weight, bias, norm.eps)
    if norm.running_mean is not None and filled.numel():
        variance, mean = torch.var_mean(filled.detach(), dim=(2, 3), correction=0, keepdim=True)
        unbiased = variance * count / (count - 1).clamp(min=1)
        rows = (count > 0).sum()  # an empty row has statistics of 0, and does not count
        means = [
            (each.sum(dim=0) / rows.clamp(min=1)).flatten() for each in (mean / scale, unbiased)
        ]
        _update(norm, means[0], means[1], has_enough=rows > 0)
    return operation.run.track(result)


def _normalise_rows(
    steps: Steps, groups: int, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Steps, Tensor, Tensor, Tensor]:
    """Normalise each row in groups of channels.

    Also returns what `_with_mean_as_padding` gives for (B, groups, channels in each, values).
    """
    if not eps:  # an empty row would become NaN
        refuse_rows((steps.timeline.lengths < 1).any(dim=1), "has eps=0 and an empty row.")
    data, mask = _flattened(steps)
    rows, channels, size = data.shape
    if channels % groups or weight.shape[0] != channels:
        raise RefusalError(
            f"takes {weight.shape[0]} channels in {groups} groups, but axis 1 of the data has "
            f"{channels}."
        )
    grouped = data.unflatten(1, (groups, channels // groups))
    filled, scale, count = _with_mean_as_padding(grouped, mask[:, None], (2, 3))
    if not data.numel():
        return steps, filled, scale, count
    weights = weight / scale.view(rows, 1)
    if is_in_graph():  # where a number of groups would fix the number of rows
        result = torch.group_norm(filled.reshape(data.shape), groups, None, None, eps)
        result = result * weights[..., None] + bias[:, None]
    else:  # as one sample with every row's channels, so that each row can have its own weight
        joined = filled.reshape(1, rows * channels, size)
        result = torch.group_norm(joined, rows * groups, weights.flatten(), bias.repeat(rows), eps)
    return _like(steps, result), filled, scale, count


def _with_mean_as_padding(
    data: Tensor, mask: Tensor, axes: tuple[int, int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The scaled data with its mean as padding, that scale, and the real steps on those axes."""
    count = mask.sum(dim=axes, keepdim=True)
    places = mask.shape[axes[0]] * mask.shape[axes[1]]
    scale = (places / count.clamp(min=1)).sqrt()
    real = data * (mask * scale)
    values = count.clamp(min=1) * (data.shape[axes[0]] // max(mask.shape[axes[0]], 1))
    mean = real.sum(dim=axes, keepdim=True) / values
    return real.addcmul_(mean, 1 - mask), scale, count


def _real_values(steps: Steps) -> int:
    """The number of real values in one channel."""
    in_each_step = steps.data[:, :1].numel() // steps.timeline.mask.numel()
    return int(steps.timeline.mask.sum()) * in_each_step


def _flattened(steps: Steps) -> tuple[Tensor, Tensor]:
    """The data as (B, channels, values) and a mask of 1 and 0, in at least single precision."""
    data = steps.data.to(torch.promote_types(steps.data.dtype, torch.float32))
    mask = steps.mask().expand(data.shape[0], 1, *data.shape[2:]).to(data.dtype)
    return data[..., None].flatten(2), mask[..., None].flatten(2)


def _like(steps: Steps, result: Tensor) -> Steps:
    return steps.with_data(result.reshape(steps.data.shape).to(steps.data.dtype))


def _affine(weight: Any, bias: Any, data: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(data.dtype, torch.float32)
    return (
        data.new_ones(data.shape[1], dtype=dtype) if weight is None else weight.to(dtype),
        data.new_zeros(data.shape[1], dtype=dtype) if bias is None else bias.to(dtype),
    )


def _update(norm: Norm, mean: Tensor, variance: Tensor, has_enough: Tensor) -> None:
    """With too few values, the running statistics stay. A graph cannot branch on that."""
    for running, value in ((norm.running_mean, mean), (norm.running_var, variance)):
        if running is not None:
            momentum = has_enough.to(running.dtype) * norm.momentum
            running.lerp_(value.detach().to(running.dtype), momentum)
