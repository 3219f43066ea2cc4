"""Each row's call has the model's state to itself, as it was when the batch began."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._frameworks.torch_modules import (
    BUFFERS,
    copy_on_write,
    is_saved_buffer,
    is_unwritten,
)
from seqbatch._nn.layers.state import Snapshot, copy_of, holds_the_same, overwrite, refill

_set_attributes = vars(nn.Module)["__dict__"].__set__


class RowStates:
    """A row's state is a copy of each module's `__dict__`, which `enter` puts in its place."""

    def __init__(self, model: nn.Module, count: int) -> None:
        self._start = Snapshot(model)
        self._originals: dict[int, Any] = {}  # by the id of a row's copy
        self._copies = [self._copy() for _ in range(count)]
        self._attributes = [
            [copies[id(own)] for own in self._start.attributes] for copies in self._copies
        ]

    def _copy(self) -> dict[int, Any]:
        """Each container and tensor, by the id of the model's own."""
        copies = {key: copy_of(start) for key, (_, start) in self._start.containers.items()}
        for key, (tensor, start) in self._start.tensors.items():
            copies[key] = copy_on_write(start)
            self._originals[id(copies[key])] = tensor
        for holder, name, value in self._start.places:
            copies[id(holder)][name] = copies[id(value)]
        return copies

    def enter(self, row: int | None) -> None:
        """With None, the model has its own state again."""
        self._install(self._start.attributes if row is None else self._attributes[row])

    def _install(self, attributes: list[dict[str, Any]]) -> None:
        # This runs at every turn, so the loop is left to `map`.
        deque(map(_set_attributes, self._start.modules, attributes), 0)

    def frozen(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, which will run later with the attributes that the modules have now."""
        if getattr(function, "func", None) == self._run_with:
            return function
        attributes = [vars(module).copy() for module in self._start.modules]
        return partial(self._run_with, attributes, function)

    def _run_with(self, attributes: list[dict[str, Any]], function: Any, *args: Any) -> Any:
        found = [vars(module) for module in self._start.modules]
        self._install([own.copy() for own in attributes])
        try:
            return function(*args)
        finally:
            self._install(found)

    def original(self, tensor: Any) -> Any:
        """The model's own buffer, for a row's copy of it. Any other value is given back."""
        return self._originals.get(id(tensor), tensor)

    def commit(self) -> None:
        """The model takes the first row's state, but each saved buffer the mean of the rows'."""
        first = self._copies[0]
        for key, (tensor, start) in self._start.tensors.items():
            if _differs(first[key], start):
                overwrite(tensor, first[key])
        changes = self._changed_buffers()
        for holder, name, value in self._start.places:
            if first[id(holder)].get(name) is first[id(value)]:
                first[id(holder)][name] = value
        for key, (container, start) in self._start.containers.items():
            if not holds_the_same(first[key], start):
                refill(container, first[key])
        for buffers, name, values in changes:
            if self.original(values[0]) is buffers[name]:
                overwrite(buffers[name], _merged(values))
            else:
                buffers[name] = _merged(values)

    def _changed_buffers(self) -> list[tuple[dict[str, Any], str, list[Tensor]]]:
        """Each saved buffer's new values, from the rows that wrote to it or replaced it."""
        changes = []
        for module in self._start.modules:
            buffers = vars(module)[BUFFERS]
            for name, buffer in buffers.items():
                if id(buffer) in self._start.tensors and is_saved_buffer(module, name):
                    start = self._start.tensors[id(buffer)][1]
                    found = [copies[id(buffers)].get(name) for copies in self._copies]
                    values = [one for one in found if one is not None and _differs(one, start)]
                    if values:
                        changes.append((buffers, name, values))
        return changes


def _differs(tensor: Tensor, start: Tensor) -> bool:
    return not (is_unwritten(tensor) or torch.equal(tensor, start))


def _merged(values: list[Tensor]) -> Tensor:
    """Their mean, which is exact where they are equal. Of counters, it is the largest."""
    first = values[0]
    stacked = torch.stack([value for value in values if value.shape == first.shape])
    if not (first.is_floating_point() or first.is_complex()):
        return stacked.amax(dim=0)
    return torch.where((stacked == first).all(dim=0), first, stacked.mean(dim=0))
