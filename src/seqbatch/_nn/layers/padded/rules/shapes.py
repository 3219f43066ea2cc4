"""Functions that ask for a tensor's shape, or change it and leave each step's values together."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._frameworks.torch_graphs import needs_plain_sizes
from seqbatch._nn.layers.padded.count import AS_VALUE, count_of
from seqbatch._nn.layers.padded.operation import Operation, parts_of, plain
from seqbatch._nn.layers.padded.rules.elementwise import common_steps, on_each_value, spans
from seqbatch._nn.layers.padded.steps import Axes, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError
from seqbatch._nn.layers.padded.width import Shape, Width, WidthInHook, map_values

QUERIES = (
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "get_device", "element_size"),
    *("is_cpu", "is_cuda", "is_meta", "is_nested", "is_sparse", "is_quantized", "is_contiguous"),
    *("is_floating_point", "is_complex", "requires_grad", "is_leaf", "grad_fn", "register_hook"),
    *("retain_grad", "hash", "repr", "format"),
)
_TAKE_SIZES = ("view", "reshape", "expand")
VIEWS = (
    *("transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "mT", "unsqueeze"),
    *("squeeze", "flatten", "unflatten", "chunk", "split", "split_with_sizes", "tensor_split"),
    *("unbind", "narrow", "select", *_TAKE_SIZES),
)
CUTS_TIME = "cuts, merges or reorders the steps or the samples of this batch."


def measure(operation: Operation) -> Any:
    """A time axis has a `Width` for its size, and the axis of the samples a `Count`."""
    steps: Steps = operation.args[0]
    axis = 0 if operation.name == "len" else operation.argument(1, "dim")
    rank = steps.data.ndim
    rows = steps.axes.batch
    if needs_plain_sizes():
        return operation.call()
    varying = steps.axes.times if rows is None or steps.data.shape[rows] == 1 else steps.axes.all
    if not any(axis is None or axis % rank - rank == at for at in varying):
        return operation.call()
    is_in_hook = operation.run.informs_a_hook()
    sizes: list[Any] = list(steps.data.shape)
    for column, at in enumerate(steps.axes.times):
        sizes[at] = (WidthInHook if is_in_hook else Width)(operation.run, steps.timeline, column)
    if rows is not None and not is_in_hook:
        if operation.name == "len" and rows == -rank:  # Python makes a plain int of any answer
            raise RefusalError(f"{AS_VALUE} If it is meant as a size, write x.size(0).")
        sizes[rows] = count_of(operation.run, sizes[rows])
    if axis is None:
        return torch.Size(sizes) if is_in_hook else Shape(sizes)
    return int(sizes[0]) if operation.name == "len" else sizes[axis]


def rearrange(operation: Operation) -> Any:
    """Try it on a tensor without values that has more rows and steps, and see where those go."""
    steps, *others = operation.all_of(Steps)
    if others or any(isinstance(value, (Tensor, bool)) for value in operation.values):
        raise RefusalError("may take only numbers and slices beside the batch.")
    if operation.name == "getitem" and _has_list(operation.args[1]):
        raise RefusalError("may index the batch only by numbers and slices.")
    widths = operation.all_of(Width)
    if widths and operation.name == "expand" and not steps.axes.times:
        return _along_time(operation, steps, widths)
    if not all(width.timeline.equals(steps.timeline) for width in widths):
        raise RefusalError("takes the width of a tensor whose rows have other lengths.")
    shape = list(steps.data.shape)
    for at in steps.axes.all:
        shape[at] = shape[at] + 2
    probe = torch.empty(shape, dtype=steps.data.dtype, device="meta")
    marks = {at: (probe.shape[at], probe.stride(at)) for at in steps.axes.all}
    result = operation.call()
    parts = parts_of(result)
    tried = parts_of(_call_on_probe(operation, steps, probe))
    if [part.ndim for part in parts] != [part.ndim for part in tried]:
        raise RefusalError(CUTS_TIME)
    for part, trial in zip(parts, tried, strict=True):
        places = {at: _find_axis(trial, mark) for at, mark in marks.items()}
        axes = steps.axes.moved(places)
        operation.run.track(Steps(part, steps.timeline, axes, steps.is_zero))
    return result


def _along_time(operation: Operation, steps: Steps, widths: list[Width]) -> Tensor:
    """Each row's one value, expanded to its steps."""
    args = operation.args
    sizes = args[1] if isinstance(args[1], (tuple, list)) else args[1:]
    times = tuple(at for at in range(-len(sizes), 0) if sizes[at] is widths[0])
    timeline = widths[0].timeline
    is_one_axis = len(widths) == len(times) == timeline.lengths.shape[1] == 1
    if not is_one_axis or steps.axes.batch in times or spans(steps.data, times):
        raise RefusalError(CUTS_TIME)
    return operation.run.track(Steps(operation.call(), timeline, Axes(steps.axes.batch, times)))


def expand_as(operation: Operation) -> Tensor:
    """The result is laid out as the sum of the two would be."""
    if not isinstance(operation.argument(1, "other"), Steps):
        raise RefusalError("may expand the batch only to the shape of another part of it.")
    return on_each_value(operation)


def _has_list(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, (list, tuple, range, np.ndarray)) for part in parts)


def _call_on_probe(operation: Operation, steps: Steps, probe: Tensor) -> Any:
    def enlarged(value: Any) -> Any:
        if isinstance(value, Width):
            return value.size + 2
        return probe if isinstance(value, Steps) else value

    args, kwargs = map_values((operation.args, operation.kwargs), enlarged)
    if operation.name in _TAKE_SIZES and len(args) > 1 and steps.axes.batch == -probe.ndim:
        sizes = list(args[1] if isinstance(args[1], (tuple, list)) else args[1:])
        args = (probe, _enlarged_sizes(sizes, steps))
    try:
        return operation.function(*args, **kwargs)
    except RuntimeError:
        raise RefusalError(CUTS_TIME) from None


def _enlarged_sizes(sizes: list[Any], steps: Steps) -> list[Any]:
    """The number of rows is a plain number, and in a compiled graph so is a width."""
    shape = steps.data.shape
    enlarged = list(sizes)
    for at in steps.axes.all if needs_plain_sizes() else [0]:
        for place, size in enumerate(sizes):
            is_after_the_same = math.prod(sizes[:place]) == math.prod(shape[:at])
            is_before_the_same = math.prod(sizes[place:]) == math.prod(shape[at:])
            if size == shape[at] and (is_after_the_same or is_before_the_same):
                enlarged[place] = size + 2
                break
    return enlarged


def _find_axis(tensor: Tensor, mark: tuple[int, int]) -> int:
    """The one with that size and stride, counted from the end."""
    for at in range(-tensor.ndim, 0):
        if (tensor.shape[at], tensor.stride(at)) == mark:
            return at
    raise RefusalError(CUTS_TIME)


def view_as_itself(operation: Operation) -> Any:
    """As torch does for a backward hook, and for an autograd Function that returns its input."""
    steps, other = operation.args
    if not isinstance(steps, Steps) or plain(other) is not steps.data:
        raise RefusalError(CUTS_TIME)
    return operation.track_all(operation.call(), steps)


def assign(operation: Operation) -> None:
    """`target[index] = value` is a copy into a view."""
    target, index, value = operation.args
    if not isinstance(target, Steps):
        raise RefusalError("writes the batch into another tensor.")
    run = operation.run
    if target.axes.batch is None and isinstance(value, Steps) and value.axes.batch is not None:
        first = -target.data.ndim  # it was made from the batch's shape, and now gets its rows
        if first in target.axes.times or target.data.shape[0] != target.timeline.rows:
            raise RefusalError("writes the batch into a tensor that has no axis for the samples.")
        target = Steps(target.data, target.timeline, Axes(first, target.axes.times))
    view = rearrange(Operation(run, Tensor.__getitem__, (target, index), {}))
    write = Tensor.copy_ if isinstance(value, (Tensor, Steps)) else Tensor.fill_
    copy = Operation(run, write, (run.find(view), value), {})
    if common_steps(copy).axes != copy.args[0].axes:
        raise RefusalError(CUTS_TIME)
    on_each_value(copy)
    run.track(target.with_data(target.data))


def concatenate(operation: Operation) -> Tensor:
    parts = operation.argument(0, "tensors")
    if not all(
        isinstance(part, Steps) and part.axes.times == parts[0].axes.times for part in parts
    ):
        raise RefusalError("may join only tensors that were computed from the batch's steps.")
    axis = operation.argument(1, "dim", operation.kwargs.get("axis", 0))
    if operation.name != "stack":
        parts[0].require_features_on([axis])
    leader = common_steps(operation)
    result = operation.call()
    axes = leader.axes
    if operation.name == "stack":
        axes = axes.with_new(axis % result.ndim - result.ndim)
    is_zero = all(part.is_zero for part in parts)
    return operation.run.track(Steps(result, leader.timeline, axes, is_zero))
