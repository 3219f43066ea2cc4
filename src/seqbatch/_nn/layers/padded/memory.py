"""What the tracker knows of tensors' memory: who shares it, and where a constant came from."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from seqbatch._frameworks.torch import base_of, has_memory

_trusted: Any = WeakIdKeyDictionary()  # the strangers that have been shown to outlive a call


def memory_of(tensor: Tensor) -> Any:
    """An object that a tensor has in common with its views."""
    if not torch.compiler.is_compiling() and has_memory(tensor):
        return tensor.untyped_storage()
    base = base_of(tensor)
    return tensor if base is None else base


def weak_table() -> Any:
    """Tensors are freed as soon as they would be without us. The compiler knows no weak keys."""
    return {} if torch.compiler.is_compiling() else WeakIdKeyDictionary()


class Constants:
    """A tensor that the tracker has not seen made is a stranger, unless it is the model's own.

    It may be a global constant, or come from the batch by a way that no mode sees, such as a
    scripted function. Only a constant is the very same object in a second call.
    """

    def __init__(self, model: nn.Module) -> None:
        attributes = (value for module in model.modules() for value in vars(module).values())
        own = chain(model.parameters(), model.buffers(), attributes)
        self._own = {id(value): value for value in own if isinstance(value, Tensor)}
        self._made = weak_table()
        self.strangers: dict[int, Tensor] = {}

    def note_made(self, tensor: Tensor) -> None:
        self._made[memory_of(tensor)] = True

    def give_up(self, tensor: Tensor) -> bool:
        """Its memory is to hold the batch. Returns whether this call has made it."""
        return bool(self._made.pop(memory_of(tensor), False))

    def note_used(self, tensor: Tensor) -> None:
        if id(tensor) in self._own or memory_of(tensor) in self._made or tensor in _trusted:
            return
        is_numpys = has_memory(tensor) and not tensor.untyped_storage().resizable()
        if not is_numpys:  # no step of the batch gets into NumPy
            self.strangers[id(tensor)] = tensor

    def trust_if_in(self, other: "Constants") -> bool:
        """Whether the strangers of another call were the same."""
        if self.strangers.keys() != other.strangers.keys():
            return False
        for tensor in self.strangers.values():
            _trusted[tensor] = True
        return True
