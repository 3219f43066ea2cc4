"""Tensors that are sized by the batch's width, and of which each row takes the first steps."""

from typing import Any

from torch import Tensor

from seqbatch._nn.layers.padded.count import AS_VALUE, Count
from seqbatch._nn.layers.padded.operation import Operation
from seqbatch._nn.layers.padded.steps import Axes, Steps
from seqbatch._nn.layers.padded.timeline import RefusalError, Timeline
from seqbatch._nn.layers.padded.width import Width

NEW_LIKE_SELF = ("new_zeros", "new_ones", "new_full", "new_empty")
_NEW = ("zeros", "ones", "full", "empty", "rand", "randn", *NEW_LIKE_SELF)
IGNORE_MASKS = ("multi_head_attention_forward", "call_module")
_TAKE_ONLY_SIZES = (
    *("view", "reshape", "expand", "broadcast_to", "repeat", "tile"),
    *("zeros", "ones", "empty", "rand", "randn", "new_zeros", "new_ones", "new_empty"),
)
_TAKE_A_SHAPE = ("full", "new_full", "randint", "normal")  # beside other numbers


def axis_of_count(operation: Operation) -> int:
    """The axis of the result that the number of samples is to size, counted from the end."""
    count, *others = operation.all_of(Count)
    shapes = [
        one for one in (*operation.args, *operation.kwargs.values()) if type(one) in (tuple, list)
    ]
    if operation.name in _TAKE_ONLY_SIZES:
        shapes.append(operation.args)
    if operation.name in (*_TAKE_ONLY_SIZES, *_TAKE_A_SHAPE) and count.alone == 1 and not others:
        for shape in shapes:
            for at in range(-len(shape), 0):
                if shape[at] is count:
                    return at
    raise RefusalError(AS_VALUE)


def with_rows(result: Tensor | Steps, at: int, timeline: Timeline) -> Steps:
    """A result that the number of samples has sized has their rows on that axis."""
    if not isinstance(result, Steps):
        result = Steps(result, timeline.without_time(), Axes(None, ()))
    if result.axes.batch not in (None, at) or result.data.shape[at] != timeline.rows:
        raise RefusalError(AS_VALUE)
    return Steps(result.data, result.timeline, Axes(at, result.axes.times), result.is_zero)


def from_width(operation: Operation) -> Any:
    """A slice such as `table[:, :width]`, an `arange`, or a tensor of like values."""
    widths = operation.all_of(Width)
    if not widths:
        return operation.call()
    axis = _time_axis(operation, widths[0]) if len(widths) == 1 else None
    if axis is None or widths[0].timeline.lengths.shape[1] > 1:
        raise RefusalError(
            "makes a tensor that depends on the padded width, where each row has its own length."
        )
    result = operation.call()
    if result.shape[axis] != widths[0].size:
        raise RefusalError("takes more steps than its table has.")
    axes = Axes(None, (axis % result.ndim - result.ndim,))
    return operation.run.track(Steps(result, widths[0].timeline, axes))


def _time_axis(operation: Operation, width: Width) -> int | None:
    args = operation.args[1:] if operation.name in NEW_LIKE_SELF else operation.args
    if operation.name == "arange":
        starts_at_zero = len(args) == 1 or (len(args) == 2 and (args[0] is width or args[0] == 0))
        return 0 if starts_at_zero and args[-1] is width else None
    if operation.name == "getitem":
        return _sliced_axis(args[1] if isinstance(args[1], tuple) else (args[1],), width)
    if operation.name in _NEW and args:
        sizes = args[0] if isinstance(args[0], (tuple, list)) else args
        return next((at for at, size in enumerate(sizes) if size is width), None)
    return None


def _sliced_axis(index: tuple[Any, ...], width: Width) -> int | None:
    kept = [part for part in index if not isinstance(part, int)]
    if not all(part is None or part is ... or isinstance(part, slice) for part in kept):
        return None
    for at, part in enumerate(kept):
        if isinstance(part, slice) and part.stop is width and not part.start and not part.step:
            return at - len(kept) if ... in kept[:at] else at
    return None
