"""Find the loader that is calling us, from the frames on the stack, and read torch's `DataLoader`.

A batch sampler is told nothing, yet who shards its batches, who prefetches them and who skips them
decide whether a state is true. A framework's classes are found through `sys.modules`, so none is
imported.
"""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import BatchSampler, DataLoader, dataloader

Function = TypeVar("Function", bound=Callable[..., Any])

_FRAMEWORKS = (
    *("torch", "torchdata", "accelerate"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
)


class Call(NamedTuple):
    """A framework's frame on the stack."""

    module: str
    function: str
    owner: Any  # its `self`, or None

    def is_in(self, package: str) -> bool:
        return f"{self.module}.".startswith(f"{package}.")


def callers(ours: object) -> list[Call]:
    """The frameworks' frames, from the nearest up to the user's code.

    The methods of `ours`, a sampler or a stream, are passed over, also those of a user's subclass.
    """
    calls = []
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package in _FRAMEWORKS:
            calls.append(Call(module, frame.f_code.co_name, frame.f_locals.get("self")))
        elif package != "seqbatch" and not _is_in_method(frame, ours):
            break
        frame = frame.f_back
    return calls


def _is_in_method(frame: FrameType, owner: object) -> bool:
    """Whether the frame runs a method of `owner`, or a generator expression over its iterator."""
    code = frame.f_code
    if code.co_name != "<genexpr>" and not hasattr(type(owner), code.co_name):
        return False  # reading a frame's variables would keep them alive
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return first is owner or (
        code.co_name == "<genexpr>" and getattr(first, "_sampler", 0) is owner
    )


def nearest(calls: list[Call], package: str, class_path: str) -> Any:
    """The nearest caller of that class, or None. A package that is calling must have the class."""
    if not any(call.is_in(package) for call in calls):
        return None
    kind = attrgetter(class_path)(sys.modules[package])
    return next((call.owner for call in calls if isinstance(call.owner, kind)), None)


def unknown_version(library: str, cause: object) -> RuntimeError:
    return RuntimeError(
        f"seqbatch does not know this version of {library} ({cause}), so it could lose or repeat "
        f"samples. Upgrade seqbatch, or install an earlier {library}."
    )


def relying_on(library: str) -> Callable[[Function], Function]:
    """Decorates a function that reads the library's names, so that a missing one is refused."""

    # Not a `contextmanager`: `callers` would take its frame for the user's, and stop there.
    def decorate(function: Function) -> Any:
        @wraps(function)
        def checked(*arguments: Any) -> Any:
            try:
                return function(*arguments)
            except (AttributeError, KeyError) as missing:
                raise unknown_version(library, missing) from None

        return checked

    return decorate


def is_counting_passes(sampler: object) -> bool:
    """Whether `set_epoch` comes from a loader that is starting a pass, as accelerate's and
    Fabric's do. They pass their own count, which starts from 0 again after a restart.
    """
    return any(call.function == "__iter__" for call in callers(sampler))


def rebatches(calls: list[Call], sampler: object) -> bool:
    """Whether torch takes the sampler's batches for single indices."""
    owners = (call.owner for call in calls if call.is_in("torch"))
    return any(isinstance(one, BatchSampler) and one.sampler is sampler for one in owners)


def loader_with_workers(calls: list[Call]) -> DataLoader[Any] | None:
    """Such a loader asks for its first batches as it starts, so it is on the stack then."""
    loaders = (call.owner for call in calls if isinstance(call.owner, DataLoader))
    return next((loader for loader in loaders if loader.num_workers), None)


def prefetcher(calls: list[Call]) -> dict[str, Any]:
    """The attributes of a loader's iterator. To hold the iterator would keep its workers alive."""
    kind = getattr(dataloader, "_BaseDataLoaderIter", ())  # `batches_given` refuses, if it is asked
    return next((vars(call.owner) for call in calls if isinstance(call.owner, kind)), {})


@relying_on("torch")
def batches_given(prefetcher: dict[str, Any]) -> int:
    """The batches that have reached the user's loop."""
    return int(prefetcher["_num_yielded"])
