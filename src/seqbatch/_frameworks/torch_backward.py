"""Keep something for as long as one backward pass of torch's lasts."""

from typing import Any
from weakref import WeakValueDictionary

import torch

_ENGINE: Any = getattr(torch.autograd.Variable, "_execution_engine", None)
CAN_KEEP_FOR_A_PASS = hasattr(_ENGINE, "queue_callback") and hasattr(
    torch._C, "_current_graph_task_id"
)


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
