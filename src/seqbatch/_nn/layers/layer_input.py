"""A batch on its way through layers, which knows whether its padding is still zero."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from seqbatch._padded.axes import length_axes
from seqbatch._padded.padded import Padded, broadcast_mask


@dataclass(frozen=True)
class LayerInput:
    padded: Padded
    is_zero: bool = False
    is_finite: bool = False  # wherever the real steps are

    @property
    def data(self) -> Tensor:
        return self.padded.data

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return length_axes(*self.padded)

    @property
    def mask(self) -> Tensor:
        return broadcast_mask(self.padded).to(self.data.device)

    def with_data(self, data: Tensor, is_zero: bool = False) -> "LayerInput":
        return LayerInput(Padded(data, *self.padded[1:]), is_zero, is_finite=True)

    def filled(self, value: float) -> Tensor:
        return torch.where(self.mask, self.data, self.data.new_full((), value))

    def zeroed(self) -> "LayerInput":
        if self.is_zero:
            return self
        # A product is several times faster than a selection, but would keep NaN.
        data = self.data * self.mask.to(self.data.dtype) if self.is_finite else self.filled(0)
        return self.with_data(data, is_zero=True)

    def refuse_lengths_on(self, axes: range | list[int], layer: nn.Module) -> None:
        """`axes` are where the layer has its channels or features."""
        if clash := [at for at in axes if at in self.axes]:
            other = self.data.ndim - 1 if clash[0] == 1 else 1
            raise ValueError(
                f"{type(layer).__name__} takes its channels or features on axis {clash[0]}, but "
                f"that is time in this batch of shape {tuple(self.data.shape)}. Move time first, "
                f"as with padded.transpose({min(clash[0], other)}, {max(clash[0], other, 2)})."
            )
