"""Cut a call for a whole batch into calls for one sample."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import mask_of_lengths
from seqbatch._batch.padded.layout import Layout, layout_of
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import on_host, send
from seqbatch._nn.layers.call import GAPS, Call


class Samples:
    """Each call gets copies, which the model may change in place."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._inputs = call.inputs()
        self.batches = [value for value in self._inputs if isinstance(value, Padded)]
        self._layouts = {id(batch): _checked_layout(batch) for batch in self.batches}
        self.lengths: list[list[int]] = self._layouts[id(call.padded)].sizes.tolist()
        self._rows = {id(value): value.unbind() for value in self._inputs}

    def call(self, row: int) -> Call:
        return self._with(lambda value: self._rows[id(value)][row][None])

    def doubled(self, row: int) -> Call:
        """For two copies of that sample."""
        return self._with(lambda value: torch.stack([self._rows[id(value)][row]] * 2))

    def resized(self, row: int, resize: Callable[[int], int]) -> Call:
        """With the steps cut off or repeated. An argument that holds their lengths follows them."""

        def change(value: Any) -> Tensor:
            data: Tensor = self._rows[id(value)][row][None]
            if isinstance(value, Padded):
                for at in self._layouts[id(value)].axes:
                    data = _with_length(data, at, resize(data.shape[at]))
            elif (lengths := self._lengths_in(value)) is not None:
                sizes = [resize(size) for size in lengths[row].flatten().tolist()]
                data = send(torch.tensor(sizes, dtype=data.dtype, device="cpu"), data.device)
                data = data.view(1, *value.shape[1:])
            return data

        return self._with(change)

    def _with(self, take: Callable[[Any], Tensor]) -> Call:
        copies = {
            id(value): take(value).clone(memory_format=torch.contiguous_format)
            for value in self._inputs
        }
        return self._call.changed(lambda value: copies[id(value)])

    def _lengths_in(self, tensor: Tensor) -> Tensor | None:
        for layout in self._layouts.values():
            if (
                tensor.shape == layout.lengths.shape
                and (on_host(tensor)[0] == layout.lengths).all()
            ):
                return layout.lengths
        return None


def _with_length(data: Tensor, axis: int, length: int) -> Tensor:
    if not data.shape[axis]:
        shape = (*data.shape[:axis], length, *data.shape[axis + 1 :])
        ramp = torch.linspace(1, 1.5, math.prod(shape), device=data.device)  # as tokens, all are 1
        return ramp.view(shape).to(data.dtype)
    return data.index_select(axis, torch.arange(length, device=data.device) % data.shape[axis])


def _checked_layout(padded: Padded) -> Layout:
    layout = layout_of(*padded)
    mask = layout.checked_mask(padded.data, "run_layers", allow_copies=True).bool()
    if not torch.equal(mask, mask_of_lengths(layout.sizes, list(mask.shape[1:]), layout.side)):
        raise ValueError(GAPS)
    return layout
