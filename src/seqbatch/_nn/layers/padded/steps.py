"""What is known of a tensor that a model has computed from the batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import spread
from seqbatch._batch.padded.transfer import move
from seqbatch._nn.layers.padded.timeline import RefusalError, Timeline, WrongAxisError


class Axes(NamedTuple):
    """Counted from the end, as broadcasting does, so each is negative."""

    batch: int | None  # None for a table that serves every row, such as a positional encoding
    times: tuple[int, ...]  # one for each axis of the timeline

    @property
    def all(self) -> tuple[int, ...]:
        return self.times if self.batch is None else (self.batch, *self.times)

    def moved(self, places: dict[int, int]) -> "Axes":
        batch = None if self.batch is None else places[self.batch]
        return Axes(batch, tuple(places[at] for at in self.times))

    def with_new(self, new: int) -> "Axes":
        """After an axis has been inserted there."""
        return self.moved({at: at - 1 if at <= new else at for at in self.all})

    def without(self, dropped: list[int]) -> "Axes":
        return self.moved({at: at + sum(other > at for other in dropped) for at in self.all})


class Steps:
    """A tensor whose padding is finite wherever its real steps are, and gets no gradient."""

    def __init__(self, data: Tensor, timeline: Timeline, axes: Axes, is_zero: bool = False) -> None:
        self.data = data
        self.timeline = timeline
        self.axes = axes
        self.is_zero = is_zero  # whether its padding is known to be all zeros

    def with_data(self, data: Tensor, is_zero: bool = False) -> "Steps":
        return Steps(data, self.timeline, self.axes, is_zero)

    def without_time(self, data: Tensor, reduced: Sequence[int] = ()) -> "Steps":
        """For a result with one value for each row, which may have lost the axes `reduced`."""
        dropped = list(reduced) if data.ndim < self.data.ndim else []
        return Steps(data, self.timeline.without_time(), Axes(self.axes.batch, ()).without(dropped))

    def extreme(self, is_lowest: bool) -> float:
        """The lowest or the highest value of the data's type."""
        if self.data.is_floating_point():
            return -math.inf if is_lowest else math.inf
        if self.data.dtype == torch.bool:
            return not is_lowest
        limits = torch.iinfo(self.data.dtype)
        return limits.min if is_lowest else limits.max

    def mask(self) -> Tensor:
        """With as many axes as the data."""
        mask = move(self.timeline.device_mask, self.data.device)
        return spread(mask, self.axes.all, self.data.ndim)

    def filled(self, value: float) -> Tensor:
        """The data with that padding. A table has none."""
        if self.axes.batch is None:
            return self.data
        return torch.where(self.mask(), self.data, self.data.new_full((), value))

    def zeroed(self) -> Tensor:
        if self.is_zero or self.axes.batch is None:
            return self.data
        return self.data * self.mask().to(self.data.dtype)  # several times faster than `filled`

    def zeroed_after_the_end(self, count: int) -> Tensor:
        """The data with zeros in that many steps after each row, written in place.

        It is for one operation that reads no further, and whose gradient is zeroed there too.
        """
        if self.is_zero:
            return self.data
        self.timeline.require_no_gaps()
        [at] = self.axes.times
        after = self.timeline.lengths + torch.arange(count, device="cpu")
        rows, columns = (after < self.data.shape[at]).nonzero(as_tuple=True)
        places = rows, after[rows, columns]

        def clear(tensor: Tensor) -> Tensor:
            tensor.movedim(at, 1)[places] = 0
            return tensor

        clear(self.data.data)  # unnoticed by autograd, which may have saved the tensor
        view = self.data.view_as(self.data)
        if view.requires_grad:
            view.register_hook(lambda gradient: None if gradient is None else clear(gradient))
        return view

    def require_features_on(self, axes: list[int]) -> None:
        """Refuse if the rows or their steps are on any of them."""
        rank = self.data.ndim
        for at in (at % rank for at in axes):
            if at - rank == self.axes.batch:
                raise RefusalError(f"works along axis {at}, and so would mix the batch's samples.")
            if at - rank in self.axes.times:
                raise WrongAxisError(
                    f"works along axis {at}, which is time in this batch of shape "
                    f"{tuple(self.data.shape)}. If it is meant for the features, transpose it."
                )

    def require_batch_then_channels(self) -> None:
        if self.axes.batch != -self.data.ndim:
            raise RefusalError("takes the samples on axis 0, but this tensor has them elsewhere.")
        self.require_features_on([1])


class Inexact:
    """A tensor that depends on the padding. It may be looked at, but not reach the result."""

    def __init__(self, data: Tensor, error: Exception) -> None:
        self.data = data
        self.error = error  # to raise if it does
