"""Let `pickle` find the private names in the pickles of releases 0.1.0 and 0.2.0.

It imports a class's module, and asks that for the name. An import hook makes up the modules that
are gone, and gives the others the names that they have lost.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_AS_DATA = None  # old_layouts.py reads such an object's attributes, and nothing else uses it

# For each module of a release, the names that it no longer defines, and the module that does.
_FORMER_NAMES: dict[str, dict[str, str | None]] = {
    "seqbatch._audio.options": {"Options": _AS_DATA},
    "seqbatch._collate.device": {"to_device": "seqbatch"},
    "seqbatch._collate.packing": dict.fromkeys(["pack", "unpack"], "seqbatch"),
    "seqbatch._collate.padded": {"Padded": "seqbatch"},
    "seqbatch._hf.collators": dict.fromkeys(["FlatCollator", "TokenCollator"], "seqbatch.hf"),
    "seqbatch._nn.packing": dict.fromkeys(["pack", "unpack"], "seqbatch"),
    "seqbatch._nn.rnn": {"run_rnn": "seqbatch"},
    "seqbatch._plan.bins": {"BinBatcher": _AS_DATA},
    "seqbatch._plan.buckets": {"BucketBatcher": _AS_DATA},
    "seqbatch._plan.cuts": dict.fromkeys(["Cuts", "_Waste"], _AS_DATA),
    "seqbatch._plan.layouts": dict.fromkeys(
        ["Bounded", "Grid", "Ranking", "Sliding", "Sorted"], _AS_DATA
    ),
    "seqbatch._plan.options": {"Options": _AS_DATA},
    "seqbatch._plan.schedule": dict.fromkeys(["Epoch", "_Draw"], _AS_DATA),
    "seqbatch._sampling.epochs": {"_EpochSetter": "seqbatch._sampling.base"},
    "seqbatch._sampling.state": {"Position": _AS_DATA},
    "seqbatch._sampling.stream": {"BucketStream": "seqbatch"},
    "seqbatch._sampling.workers": {"WorkerBoard": _AS_DATA},
    "seqbatch._stream.iterator": dict.fromkeys(["Progress", "StreamConfig"], _AS_DATA),
}


class _OldObject:
    """Holds the attributes of an object whose class is gone."""


class _FormerNames:
    """A module's `__getattr__`, which Python calls for a name that the module lacks."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __call__(self, name: str) -> Any:
        if name not in _FORMER_NAMES[self._module]:
            raise AttributeError(f"module {self._module!r} has no attribute {name!r}")
        home = _FORMER_NAMES[self._module][name]
        return _OldObject if home is None else getattr(importlib.import_module(home), name)


class _Loader:
    """Runs the module by its real loader, if it still exists, and adds its former names."""

    def __init__(self, real: Any) -> None:
        self._real = real

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # an ordinary module

    def exec_module(self, module: Any) -> None:
        if self._real is not None:
            module.__loader__ = self._real
            module.__spec__.loader = self._real
            self._real.exec_module(module)
        module.__getattr__ = _FormerNames(module.__name__)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _FORMER_NAMES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec: Any = next(filter(None, specs), ModuleSpec(name, None))
        spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]


def install() -> None:
    sys.meta_path.insert(0, _Finder())
