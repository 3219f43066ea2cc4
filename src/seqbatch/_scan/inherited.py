"""Warn where a dataset inherits lengths that its own items no longer have."""

from contextlib import suppress
from typing import Any

import numpy as np

from seqbatch._messages import warn
from seqbatch._scan.measure import Measurer

_PROBES = 4


def warn_of_changed_items(dataset: Any, measurer: Measurer) -> None:
    """A subclass inherits `lengths`, also where its `__getitem__` gives longer or shorter items."""
    parent = _overridden_getitem(type(dataset))
    if parent is None:
        return
    for index in np.unique(np.linspace(0, len(dataset) - 1, _PROBES).astype(int)).tolist():
        own = None
        inherited = None
        with suppress(Exception):  # without this check, no sample would have been read
            inherited = measurer(parent(dataset, index), "")
            own = measurer(dataset[index], "")
        if own != inherited:
            warn(
                f"{type(dataset).__name__} overrides __getitem__ but inherits .lengths, which does "
                f"not follow: sample {index} has {own} steps instead of {inherited}. Set its "
                "lengths too, or pass key to measure the samples."
            )
            return


def _overridden_getitem(kind: type) -> Any:
    """The `__getitem__` of the class that defines `lengths`, if a subclass has replaced it."""
    for base in kind.__mro__:
        methods = (value for name, value in vars(base).items() if name != "__getitem__")
        codes = (getattr(method, "__code__", None) for method in methods)
        if "lengths" in vars(base) or any(code and "lengths" in code.co_names for code in codes):
            parent = getattr(base, "__getitem__", None)
            return None if parent is getattr(kind, "__getitem__", None) else parent
    return None
