"""Convolutions, pools and pads, which work along time and may change the lengths."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqbatch._batch.padded.axes import spread
from seqbatch._nn.layers.padded.operation import Operation
from seqbatch._nn.layers.padded.rules.reductions import global_pool
from seqbatch._nn.layers.padded.steps import Steps
from seqbatch._nn.layers.padded.timeline import (
    UNCHANGED,
    RefusalError,
    Scale,
    ShortRowError,
    refuse_rows,
)
from seqbatch._nn.layers.padded.width import Width


class Window(NamedTuple):
    """On one axis."""

    reach: int  # the kernel's size, with its dilation
    stride: int
    before: int
    after: int
    rounds_up: bool

    def scale(self) -> Scale:
        """How many windows a row has."""
        room = self.before + self.after - self.reach
        if self.rounds_up:  # but no window starts past the last real step
            room = min(room + self.stride - 1, self.before - 1)
        return 1, room + self.stride, self.stride

    def divisors(self, lengths: Tensor, count: int, with_padding: bool) -> Tensor:
        """(B, count): by what an average pool divides each window's sum."""
        starts = torch.arange(count, device=lengths.device) * self.stride - self.before
        ends = lengths + self.after if with_padding else lengths
        stops = torch.minimum(starts + self.reach, ends[:, None])
        return (stops - (starts if with_padding else starts.clamp(min=0))).clamp(min=1)


def convolve(operation: Operation) -> Tensor:
    steps = _checked_input(operation)
    windows = _windows(
        steps,
        size=tuple(operation.argument(1, "weight").shape[2:]),
        stride=operation.argument(3, "stride", 1),
        padding=operation.argument(4, "padding", 0),
        dilation=operation.argument(5, "dilation", 1),
    )
    if not _read_padding(windows):
        data = steps.data
    elif len(windows) == 1 and steps.data.is_cpu and operation.run.is_unread(steps.data):
        data = steps.zeroed_after_the_end(windows[0].after)
    else:
        data = steps.zeroed()
    return operation.run.track(_slide(steps, data, windows, operation.call_on))


def convolve_transposed(operation: Operation) -> Tensor:
    """Zeros add nothing to the steps that a row has alone."""
    steps = _checked_input(operation)
    size = tuple(operation.argument(1, "weight").shape[2:])
    stride = operation.argument(3, "stride", 1)
    padding = operation.argument(4, "padding", 0)
    windows = _windows(steps, size, stride, padding, operation.argument(7, "dilation", 1))
    extra = operation.argument(5, "output_padding", 0)
    scales = [
        (window.stride, window.reach - window.stride - 2 * window.before + _on(at, extra), 1)
        for at, window in zip(steps.axes.times, windows, strict=True)
    ]
    _refuse_short_rows(steps, scales)
    data = steps.zeroed()
    empty = [at for at in steps.axes.times if not data.shape[at]]  # torch would refuse the batch
    for at in empty:
        data = functional.pad(data, [0, 0] * (-at - 1) + [0, 1 + 2 * _on(at, padding)])
    result = operation.call_on(data)
    for at in empty:
        result = result.narrow(at, 0, 0)
    timeline = steps.timeline.scaled(scales, [result.shape[at] for at in steps.axes.times])
    return operation.run.track(Steps(result, timeline, steps.axes))


def max_pool(operation: Operation) -> Tensor:
    if _pools_all_steps(operation):
        return global_pool(operation, operation.args[0], [-1])
    steps = _checked_input(operation)
    dilation = operation.argument(4, "dilation", 1)
    windows = _pool_windows(operation, steps, dilation, operation.argument(5, "ceil_mode", False))
    if not _read_padding(windows):
        return operation.run.track(_slide(steps, steps.data, windows, operation.call_on))
    pooled = _slide(steps, steps.filled(steps.extreme(is_lowest=True)), windows, operation.call_on)
    return operation.run.track(pooled.with_data(pooled.filled(0), is_zero=True))


def average_pool(operation: Operation) -> Tensor:
    if _pools_all_steps(operation):
        return global_pool(operation, operation.args[0], [-1])
    steps = _checked_input(operation)
    windows = _pool_windows(operation, steps, 1, operation.argument(4, "ceil_mode", False))
    counts_padding = operation.argument(5, "count_include_pad", True)

    def pool(data: Tensor) -> Tensor:
        """torch divides as at the batch's edge, which a shorter row meets sooner."""
        pooled: Tensor = operation.call_on(data)
        if operation.argument(6, "divisor_override"):
            return pooled
        for column, (at, window) in enumerate(zip(steps.axes.times, windows, strict=True)):
            if window.rounds_up or (window.after and not counts_padding):
                lengths = steps.timeline.beside(steps.timeline.lengths[:, column])
                widths = torch.full_like(lengths, data.shape[at])
                used = window.divisors(widths, pooled.shape[at], counts_padding)
                due = window.divisors(lengths, pooled.shape[at], counts_padding)
                pooled = pooled * spread(used.to(pooled.dtype) / due, (0, at), data.ndim)
        return pooled

    data = steps.zeroed() if _read_padding(windows) else steps.data
    return operation.run.track(_slide(steps, data, windows, pool))


def pad(operation: Operation) -> Tensor:
    """The batch's padding, filled with the value, becomes a row's new steps on that side."""
    steps = operation.input()
    amounts = [*operation.argument(1, "pad"), *[0] * 2 * steps.data.ndim]
    mode = operation.argument(2, "mode", "constant")
    value = operation.argument(3, "value") or 0
    pairs = {at: (amounts[-2 * at - 2], amounts[-2 * at - 1]) for at in steps.axes.all}
    if not any(before or after for before, after in pairs.values()):
        return operation.run.track(steps.with_data(operation.call()))
    if mode != "constant":
        raise RefusalError(f"has padding_mode={mode!r}, which would read a short row's padding.")
    is_negative = any(min(pair) < 0 for pair in pairs.values())
    if is_negative or steps.axes.batch is None or any(pairs[steps.axes.batch]):
        raise RefusalError("may only add steps to the rows of the batch.")
    result = operation.call_on(steps.filled(value) if value else steps.zeroed())
    scales = [(1, sum(pairs[at]), 1) for at in steps.axes.times]
    timeline = steps.timeline.scaled(scales, [result.shape[at] for at in steps.axes.times])
    padded = Steps(result, timeline, steps.axes, is_zero=not value)
    if not math.isfinite(value):
        padded = padded.with_data(padded.filled(0), is_zero=True)
    return operation.run.track(padded)


def _checked_input(operation: Operation) -> Steps:
    steps = operation.input()
    rank = 4 if operation.name.endswith("2d") else 3
    if steps.data.ndim != rank:
        raise RefusalError(f"is run on {rank} axes, but got shape {tuple(steps.data.shape)}.")
    steps.require_batch_then_channels()
    return steps


def _pools_all_steps(operation: Operation) -> bool:
    """As in `max_pool1d(x, x.size(2))`."""
    steps = operation.argument(0, "input")
    width = _on(-1, operation.argument(1, "kernel_size"))
    if not (
        isinstance(steps, Steps) and isinstance(width, Width) and operation.name.endswith("1d")
    ):
        return False
    options = operation.argument(3, "padding", 0), operation.kwargs.get("dilation", 1)
    is_plain = (_on(-1, options[0]), _on(-1, options[1])) == (0, 1) and len(operation.args) < 5
    return is_plain and steps.axes.times == (-1,) and width.timeline.equals(steps.timeline)


def _on(at: int, option: Any) -> Any:
    """An option is one value, or one for each of the tensor's last axes."""
    return option[at % len(option)] if isinstance(option, (tuple, list)) else option


def _pool_windows(
    operation: Operation, steps: Steps, dilation: Any, rounds_up: bool
) -> list[Window]:
    size = operation.argument(1, "kernel_size")
    stride = operation.argument(2, "stride") or size
    return _windows(steps, size, stride, operation.argument(3, "padding", 0), dilation, rounds_up)


def _windows(
    steps: Steps, size: Any, stride: Any, padding: Any, dilation: Any = 1, rounds_up: bool = False
) -> list[Window]:
    """For each time axis."""
    windows = []
    for at in steps.axes.times:
        reach = _on(at, dilation) * (_on(at, size) - 1) + 1
        before = _on(at, padding)
        after = before
        if isinstance(before, str):
            total = reach - 1 if before == "same" else 0
            before = total // 2
            after = total - before
        windows.append(Window(reach, _on(at, stride), before, after, rounds_up))
    return windows


def _read_padding(windows: list[Window]) -> bool:
    return any(window.after or window.rounds_up for window in windows)


def _slide(
    steps: Steps, data: Tensor, windows: list[Window], compute: Callable[[Tensor], Tensor]
) -> Steps:
    times = steps.axes.times
    scales = [window.scale() for window in windows]
    _refuse_short_rows(steps, scales)
    too_narrow = []  # then every row is empty, and torch would refuse the batch
    for at, window, (_, offset, stride) in zip(times, windows, scales, strict=True):
        if data.shape[at] == 0 or data.shape[at] + offset < stride:
            data = functional.pad(data, [0, 0] * (-at - 1) + [0, window.reach])
            too_narrow.append(at)
    data = compute(data)
    for at in too_narrow:
        data = data.narrow(at, 0, 0)
    return Steps(data, steps.timeline.scaled(scales, [data.shape[at] for at in times]), steps.axes)


def _refuse_short_rows(steps: Steps, scales: list[Scale]) -> None:
    steps.timeline.require_no_gaps()
    if all(scale == UNCHANGED for scale in scales):
        return
    lengths = steps.timeline.lengths
    fix = "too short for its kernel. Leave out or lengthen such samples, or pad in the layer."
    refuse_rows(
        steps.timeline.vanishing(scales),
        f"finds a row that is {fix}",
        lambda row: ShortRowError(
            f"finds that row {row} has length {lengths[row].squeeze().tolist()} there, "
            f"which is {fix}"
        ),
    )
