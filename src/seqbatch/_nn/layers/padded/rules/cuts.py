"""Indexing that cuts steps off each row, or takes one of them."""

from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import spread
from seqbatch._frameworks.torch_graphs import needs_plain_sizes
from seqbatch._nn.layers.padded.operation import Operation, plain
from seqbatch._nn.layers.padded.rules.shapes import CUTS_TIME, rearrange
from seqbatch._nn.layers.padded.steps import Steps
from seqbatch._nn.layers.padded.timeline import UNCHANGED, RefusalError, Timeline, refuse_rows
from seqbatch._nn.layers.padded.width import Width

_ALL = slice(None)
_TOO_SHORT = "takes steps that a row does not have."


def index(operation: Operation) -> Any:
    """What concerns time is done first, and the rest is a plain view."""
    steps, given = operation.args
    parts = list(given) if isinstance(given, tuple) else [given]
    place = _place_of_time(steps, parts) if isinstance(steps, Steps) else None
    if place is None or _takes_all(parts[place], steps.timeline):
        return rearrange(operation)
    operation.run.require_our_backward()
    steps.timeline.require_no_gaps()
    if isinstance(parts[place], slice):
        cut = _cut(steps, parts[place])
        parts[place] = _ALL
    else:
        cut = _one_step(steps, parts[place])
        parts[place] = 0
    operation.run.note_cut(steps.data, cut.data)
    return rearrange(Operation(operation.run, Tensor.__getitem__, (cut, tuple(parts)), {}))


def _place_of_time(steps: Steps, parts: list[Any]) -> int | None:
    """Which part of an index of numbers and slices falls on the one time axis."""
    are_plain = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    if len(steps.axes.times) != 1 or not are_plain:
        return None
    axis = -steps.data.ndim
    for place, part in enumerate(parts):
        if part is ...:
            axis = -sum(later is not None for later in parts[place + 1 :])
        elif part is not None:
            if axis == steps.axes.times[0]:
                return place
            axis += 1
    return None


def _takes_all(part: Any, timeline: Timeline) -> bool:
    if not isinstance(part, slice) or part.start or part.step not in (None, 1):
        return False
    return part.stop is None or (
        isinstance(part.stop, Width) and part.stop.timeline.equals(timeline)
    )


def _cut(steps: Steps, part: slice) -> Steps:
    [at] = steps.axes.times
    start = part.start or 0
    step = part.step or 1
    stop = part.stop
    if type(start) is not int or type(step) is not int or start < 0:
        raise RefusalError(CUTS_TIME)
    if isinstance(stop, Width) or (stop is not None and stop >= 0):
        steps = _up_to(steps, stop)
        stop = None
    scales = [(1, (stop or 0) - start + step - 1, step)]
    refuse_rows(steps.timeline.vanishing(scales), _TOO_SHORT)
    data = steps.data.movedim(at, 0)[start:stop:step].movedim(0, at)
    return Steps(data, steps.timeline.scaled(scales, [data.shape[at]]), steps.axes)


def _up_to(steps: Steps, stop: Any) -> Steps:
    [at] = steps.axes.times
    timeline = steps.timeline
    if needs_plain_sizes():  # there, a number may be the width of any tensor
        if timeline.history != ((UNCHANGED,),) or stop < steps.data.shape[at]:
            raise RefusalError(CUTS_TIME)
        return steps
    limits = stop
    if isinstance(stop, Width):
        stop.timeline.require_no_gaps()
        limits = stop.lengths[:, None]
    lengths = timeline.lengths.clamp(max=limits)
    refuse_rows(((lengths < 1) & (timeline.lengths > 0)).any(dim=1), _TOO_SHORT)
    data = steps.data.narrow(at, 0, torch.sym_min(plain(stop), steps.data.shape[at]))
    return Steps(data, timeline.with_lengths(lengths, [data.shape[at]]), steps.axes)


def _one_step(steps: Steps, position: int) -> Steps:
    """Its time axis stays, with size 1."""
    [at] = steps.axes.times
    timeline = steps.timeline
    if steps.axes.batch is None:
        raise RefusalError(CUTS_TIME)
    lengths = timeline.lengths[:, 0]
    refuse_rows(lengths <= max(position, -position - 1), _TOO_SHORT)
    if position >= 0:
        data = steps.data.narrow(at, position, 1)
    else:
        places = spread(timeline.beside(lengths + position), (steps.axes.batch,), steps.data.ndim)
        data = steps.data.gather(at, places.expand_as(steps.data.narrow(at, 0, 1)))
    return steps.without_time(data)
