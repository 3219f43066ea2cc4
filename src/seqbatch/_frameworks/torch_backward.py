"""The backward pass that is running: what it will run, and how to keep something until it ends."""

from typing import Any
from weakref import WeakValueDictionary

import torch

_ENGINE: Any = getattr(torch.autograd.Variable, "_execution_engine", None)
_FUNCTIONS = {"_current_graph_task_id", "_will_engine_execute_node"}
PASSES_ARE_KNOWN = hasattr(_ENGINE, "queue_callback") and _FUNCTIONS.issubset(dir(torch._C))


class _Kept(dict[Any, Any]):
    def __call__(self) -> None:
        """A pass owns the functions to call at its end, and lets go of them even if it raises."""


_passes: WeakValueDictionary[int, _Kept] = WeakValueDictionary()


def kept_for_this_pass() -> dict[Any, Any]:
    """A dict that only the running pass sees, and not one inside it or on another thread."""
    number = torch._C._current_graph_task_id()
    kept = _passes.get(number)
    if kept is None:
        kept = _passes[number] = _Kept()
        _ENGINE.queue_callback(kept)
    return kept


def this_pass_runs(node: Any) -> bool:
    """False if the node leads to none of the tensors whose gradients were asked for."""
    return bool(torch._C._will_engine_execute_node(node))
