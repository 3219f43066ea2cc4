"""What a call may change on a model: its attributes, the containers among them, and its buffers."""

import copy
import dataclasses
import operator
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from seqbatch._base.random_state import generators_as_found
from seqbatch._frameworks.torch import has_memory
from seqbatch._frameworks.torch_modules import BUFFERS, FIXED_CONTAINERS

_BUILT_IN = frozenset((dict, OrderedDict, defaultdict, list, deque, set))
_PLAIN = frozenset((bool, int, float, str, tuple, type(None)))


class Snapshot:
    """The state of a model now. Its parameters' values are no part of that."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [
            module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)
        ]
        self.attributes = [vars(module) for module in self.modules]
        # By its id, each container or tensor with a copy of it.
        self.containers: dict[int, tuple[Any, Any]] = {
            id(own): (own, own.copy()) for own in self.attributes
        }
        self.tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self.places: list[tuple[Any, str, Any]] = []  # a dict, a key, and such a value of it
        for own in self.attributes:
            for name in own.keys() - FIXED_CONTAINERS:
                self._note(own, name, own[name])
            for name, buffer in own[BUFFERS].items():
                self._note(own[BUFFERS], name, buffer)

    def _note(self, holder: dict[str, Any], name: str, value: Any) -> None:
        kind = type(value)
        if kind in _PLAIN:
            return
        if kind in _BUILT_IN or kind is SimpleNamespace or _is_record(value):
            self.containers[id(value)] = (value, copy_of(value))
        elif kind is Tensor and has_memory(value) and not value.requires_grad:
            self.tensors[id(value)] = (value, value.clone())
        else:
            return
        self.places.append((holder, name, value))

    def put_back(self) -> None:
        for container, earlier in self.containers.values():
            refill(container, earlier)
        for tensor, earlier in self.tensors.values():
            if not torch.equal(tensor, earlier):
                overwrite(tensor, earlier)


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Run without gradients, and then put back the model's state and the random state."""
    snapshot = Snapshot(model)
    try:
        with generators_as_found(model), torch.no_grad():
            yield
    finally:
        snapshot.put_back()


def _is_record(value: Any) -> bool:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module)
    return is_instance and hasattr(value, "__dict__")


def copy_of(container: Any) -> Any:
    return container.copy() if type(container) in _BUILT_IN else copy.copy(container)


def _contents(container: Any) -> Any:
    return container if type(container) in _BUILT_IN else vars(container)


def holds_the_same(one: Any, other: Any) -> bool:
    """Whether two containers of one kind hold the very same objects."""
    one = _contents(one)
    other = _contents(other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(map(operator.is_, one.values(), other.values()))
    return len(one) == len(other) and all(map(operator.is_, one, other))


def refill(container: Any, source: Any) -> None:
    """Give it the contents of `source`. A dict is never empty meanwhile, for other threads."""
    if holds_the_same(container, source):
        return
    container = _contents(container)
    source = _contents(source)
    if isinstance(container, dict):
        for key in container.keys() - source.keys():
            del container[key]
        container.update(source)
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(source)


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Unnoticed by autograd, which may have saved the tensor in an earlier call."""
    if tensor.shape == values.shape:
        tensor.data.copy_(values)
    else:
        tensor.data = values.clone()
