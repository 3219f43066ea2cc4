"""Let a `TorchFunctionMode`, which sees only functions, see the calls of some layers too.

For the time of a run, each such layer's `forward` is a function that a mode can see. Without a
mode, as on another thread, that function runs the `forward` of the layer's class.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from seqbatch._frameworks.torch import is_compiled_module
from seqbatch._frameworks.torch_threads import has_mode, show_to_mode
from seqbatch._nn.layers.encoder import ENCODERS, is_torchs_own
from seqbatch._nn.rnn.route import PLAIN_FORWARDS

_lock = threading.Lock()
_runs: Counter[int] = Counter()  # how many are using each module, by its id


def call_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if has_mode():
        return show_to_mode(call_module, (module, *args), kwargs)
    return type(module).forward(module, *args, **kwargs)


def _has_own_forward(module: nn.Module) -> bool:
    """Set on the object, and not by another run."""
    own = vars(module).get("forward")
    return own is not None and getattr(own, "func", None) is not call_module


def runs_as_a_whole(module: nn.Module) -> bool:
    """Whether it is one of torch's recurrent layers, its encoder or its `SyncBatchNorm`."""
    if isinstance(module, ENCODERS):
        return all(is_torchs_own(part) and not _has_own_forward(part) for part in module.modules())
    return type(module).forward in (*PLAIN_FORWARDS, nn.SyncBatchNorm.forward)


@contextmanager
def made_visible(model: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Iterator[None]:
    with _lock:
        plain = (part for part in model.modules() if not is_compiled_module(part))
        modules = [part for part in plain if is_wanted(part) and not _has_own_forward(part)]
        for module in modules:
            _runs[id(module)] += 1
            vars(module)["forward"] = partial(call_module, module)
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _runs[id(module)] -= 1
                if not _runs[id(module)]:
                    del _runs[id(module)]
                    vars(module).pop("forward", None)
