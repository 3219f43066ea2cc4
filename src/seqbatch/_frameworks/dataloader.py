"""Find the loader that is calling us, from the frames on the stack, and read torch's `DataLoader`.

A batch sampler is told nothing, yet who shards its batches, who prefetches them and who skips them
decide whether a state is true. A framework's classes are found through `sys.modules`, so none is
imported.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from functools import wraps
from multiprocessing import current_process
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import BatchSampler, DataLoader, dataloader, get_worker_info

Function = TypeVar("Function", bound=Callable[..., Any])

_FRAMEWORKS = (
    *("torch", "torchdata", "accelerate", "multiprocessing"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
)
_OF_WRAPPERS = ("__iter__", "__next__", "__len__", "<genexpr>", "<listcomp>")


class Call(NamedTuple):
    """A framework's frame on the stack."""

    module: str
    function: str
    owner: Any  # its `self`, or None

    def is_in(self, package: str) -> bool:
        return f"{self.module}.".startswith(f"{package}.")


def callers(ours: object, through_wrappers: bool = True) -> list[Call]:
    """The frameworks' frames, from the nearest up to the user's code.

    The methods of `ours`, a sampler or a stream, are passed over, also those of a user's subclass.
    With `through_wrappers`, so is an iterable of the user's that wraps ours.
    """
    calls: list[Call] = []
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package in _FRAMEWORKS:
            calls.append(Call(module, frame.f_code.co_name, frame.f_locals.get("self")))
        elif package != "seqbatch" and not _is_in_method(frame, ours):
            is_wrapper = through_wrappers and not calls and frame.f_code.co_name in _OF_WRAPPERS
            if not is_wrapper:
                break
        frame = frame.f_back
    return calls


def _is_in_method(frame: FrameType, owner: object) -> bool:
    code = frame.f_code
    if not (code.co_argcount and hasattr(type(owner), code.co_name)):
        return False  # reading a frame's variables would keep them alive
    return frame.f_locals.get(code.co_varnames[0]) is owner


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
            except (AttributeError, LookupError) as missing:
                raise unknown_version(library, missing) from None

        return checked

    return decorate


def is_counting_passes(sampler: object) -> bool:
    """Whether `set_epoch` comes from a loader that is starting a pass, as accelerate's and
    Fabric's do. They pass their own count, which starts from 0 again after a restart.
    """
    return any(call.function == "__iter__" for call in callers(sampler, through_wrappers=False))


def has_loader(calls: list[Call]) -> bool:
    return any(call.is_in("torch.utils.data") or call.is_in("torchdata") for call in calls)


@relying_on("multiprocessing")
def first_workers_number() -> int | None:
    """In a DataLoader worker, a number that only the workers of the same iterator share.

    Python numbers the processes that it starts, and a loader starts its workers in a row.
    """
    worker = get_worker_info()
    return None if worker is None else current_process()._identity[-1] - worker.id


def rebatches(calls: list[Call], sampler: object) -> bool:
    """Whether torch takes the sampler's batches for single indices."""
    owners = (call.owner for call in calls if call.is_in("torch"))
    return any(isinstance(one, BatchSampler) and one.sampler is sampler for one in owners)


def dataset_of(calls: list[Call]) -> Any:
    """That of the loader which is starting a pass, or None."""
    return next((call.owner.dataset for call in calls if isinstance(call.owner, DataLoader)), None)


def is_starting_a_worker(dataset: object) -> bool:
    """Whether a loader is the one that is pickling its dataset."""
    return loader_with_workers(callers(dataset)) is not None


def loader_with_workers(calls: list[Call]) -> DataLoader[Any] | None:
    """Such a loader asks for its first batches as it starts, so it is on the stack then."""
    loaders = (call.owner for call in calls if isinstance(call.owner, DataLoader))
    return next((loader for loader in loaders if loader.num_workers), None)


@relying_on("torch")
def follow_loop(calls: list[Call], on_ask: Callable[[], None], on_end: Callable[[], None]) -> None:
    """For a loader with workers, which reads its sampler ahead of the user's loop.

    The functions are called when that loop asks for a batch, and when it finds that none is left.
    """
    kind = dataloader._BaseDataLoaderIter
    iterator = [call.owner for call in calls if isinstance(call.owner, kind)][0]  # noqa: RUF015
    inner: Any = type(iterator)._next_data
    weakly = weakref.ref(iterator)  # to hold it would keep its workers alive

    def next_data() -> Any:
        on_ask()
        try:
            return inner(weakly())
        except StopIteration:
            on_end()
            raise

    vars(iterator)["_next_data"] = next_data
