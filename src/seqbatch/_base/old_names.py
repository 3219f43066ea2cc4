"""Let `pickle` find the private names in the pickles of earlier releases.

It imports a class's module, and asks that for the name. An import hook makes up the modules that
are gone, and gives the others the names that they have lost. When a public class or function moves,
add the module in which a release had it to `_RELEASED_MODULES`.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# For each folder of an earlier release, the modules that its pickles name.
_RELEASED_MODULES = {
    "_audio": "cache clips dataset features headers options",
    "_bench": "benchmark result",
    "_budget": "find",
    "_check": "check report",
    "_collate": "collator device output packing padded rules",
    "_hf": "by_length collators flat padded trainer",
    "_leaks": "check report",
    "_loop": "even_pass even_state even_steps loss_weights mapping ranks",
    "_nn": "layers.run loss packing pooling rnn rnn.modules rnn.run",
    "_padded": "device packing",
    "_plan": (
        "batches bins buckets buckets.batcher buckets.bucketing buckets.cuts cost count cuts deal "
        "draw labels layouts options planner planning result schedule select steps weighted"
    ),
    "_samples": "structure",
    "_sampling": "base cursor epochs loader ranks run samplers state steps stream workers",
    "_scan": "measure scan",
    "_stream": "iterator state stream workers",
}
_OUTSIDE_THE_TOP = {
    "audio": "AudioDataset MFCCDataset mfcc",
    "bench": "Result Row benchmark find_budget",
    "hf": "FlatCollator TokenCollator batch_by_length use_sampler",
}
# Users get these from us, but cannot import them.
_HOMES = {
    "EvenSteps": "_loading.loops.even_steps",
    "INHERIT": "_batch.collate.rules",
    "PaddingReport": "_diagnose.padding.report",
    "Problem": "_diagnose.dataset.report",
    "Report": "_diagnose.dataset.report",
    "StatefulEvenSteps": "_loading.loops.even_steps",
    "_EpochSetter": "_loading.samplers.base",
}
# old_layouts.py reads the attributes of these, and nothing else uses them.
_ONLY_DATA = (
    "Attempt BatchCount Batches BinBatcher Bounded BucketBatcher Clip Cost Cursor Cuts Epoch "
    "EpochPosition EvenPass Extractor FeatureCache FeatureOptions FixedBoundaries Framing FullSort "
    "Grid Header History Identity Kind Loader Measurer Options Output PairGrid Pass Place "
    "Placement PlanOptions Planner Position Progress Ranking Ranks Run Schedule Selection "
    "SharedState ShiftingBuckets Sliding Sorted SortedSamples StepSchedule StreamConfig "
    "StreamPosition Waveform WeightedSelection WorkerBoard _Draw _ExpectedPadding _Optional _Waste "
    "_stack_labels"
)


class _OldObject:
    """Holds the attributes of an object whose class is gone. A named tuple becomes a plain one."""

    def __new__(cls, *items: Any) -> Any:
        old: Any = object.__new__(cls)
        return items or old


def _former_name(name: str) -> Any:
    """A released module's `__getattr__`, which Python calls for a name that the module lacks."""
    if name in _ONLY_DATA.split():
        return _OldObject
    if name in _HOMES:
        return getattr(importlib.import_module(f"seqbatch.{_HOMES[name]}"), name)
    for module, names in _OUTSIDE_THE_TOP.items():
        if name in names.split():
            return getattr(importlib.import_module(f"seqbatch.{module}"), name)
    if name in sys.modules["seqbatch"].__all__:
        return getattr(sys.modules["seqbatch"], name)
    raise AttributeError(f"seqbatch has no {name!r} here")


def _was_released(name: str) -> bool:
    package, _, path = name.partition(".")
    folder, _, module = path.partition(".")
    if package != "seqbatch" or folder not in _RELEASED_MODULES:
        return False
    return not module or module in _RELEASED_MODULES[folder].split()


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
        module.__getattr__ = _former_name


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _was_released(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later)
        spec: Any = next(filter(None, specs), ModuleSpec(name, None, is_package=True))
        spec.loader = _Loader(spec.loader)
        return spec  # type: ignore[no-any-return]


def install() -> None:
    sys.meta_path.insert(0, _Finder())
