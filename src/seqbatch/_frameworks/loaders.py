"""What a sampler can learn of the loader that is calling it, from the frames on the stack.

A batch sampler is told nothing, yet who shards its batches, who prefetches them and who skips them
decide whether a state is true. This is the only file that knows the frameworks' classes. Each
attribute is read with a default, so a framework that changes costs a check, not a crash.
"""

import inspect
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from types import FrameType
from typing import Any

_FRAMEWORKS = (
    *("torch", "torchdata", "accelerate"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
)


@dataclass
class Loader:
    """The defaults describe a plain loop, and a plain DataLoader without workers."""

    shard: tuple[int, int] | None = None  # the rank and world size by which accelerate shards
    is_prepared: bool = False  # by accelerate
    dispatches: bool = False  # one rank reads every batch, and cuts them anew for the others
    rebatches: bool = False  # we were passed as `sampler=`
    skips: bool = False  # it resumes by throwing our first batches away
    in_order: bool = True
    prefetcher: dict[str, Any] | None = None  # the attributes of an iterator that has workers
    primed: "weakref.ref[Any] | None" = None  # began a pass only to have a state to give

    def batches_given(self) -> int | None:
        """The batches that have reached the user's loop, if workers prefetch. Otherwise None."""
        return None if self.prefetcher is None else self.prefetcher.get("_num_yielded")

    def discard_primed_pass(self) -> bool:
        """Its workers hold batches already, so the loader must start again to follow a change."""
        loader = self.primed and self.primed()
        if not getattr(loader, "_initial_iter_for_state_dict", False):
            return False
        loader.load_state_dict({})  # type: ignore[union-attr]
        return True


def _callers(ours: object) -> Iterator[tuple[str, Any, set[str]]]:
    """Each framework method up to the user's code: its name, `self`, and that one's classes.

    The methods of `ours`, a sampler or a stream, are passed over, also those of a user's subclass.
    """
    frame = inspect.currentframe()
    while frame is not None:
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in _FRAMEWORKS:
            owner = frame.f_locals.get("self")
            yield frame.f_code.co_name, owner, {base.__name__ for base in type(owner).__mro__}
        elif package != "seqbatch" and not _is_in_method(frame, ours):
            return
        frame = frame.f_back


def _is_in_method(frame: FrameType, owner: object) -> bool:
    """Whether the frame runs a method of `owner`, or a generator expression over its iterator."""
    code = frame.f_code
    if code.co_name != "<genexpr>" and not hasattr(type(owner), code.co_name):
        return False  # reading a frame's variables would keep them alive
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return first is owner or (
        code.co_name == "<genexpr>" and getattr(first, "_sampler", 0) is owner
    )


def _caller_of_kind(ours: object, kind: str) -> Any:
    """The nearest framework object on the stack that has a class of that name, or None."""
    return next((owner for _, owner, kinds in _callers(ours) if kind in kinds), None)


def calling_loader(sampler: object) -> Loader:
    found = Loader()
    for method, owner, kinds in _callers(sampler):
        if "BatchSamplerShard" in kinds:
            found.shard = owner.process_index, owner.num_processes
        elif "SkipBatchSampler" in kinds:
            found.skips |= getattr(owner, "skip_batches", 0) > 0
        elif "BatchSampler" in kinds or "_BatchSamplerIterator" in kinds:
            found.rebatches |= getattr(owner, "sampler", None) is sampler
        elif "_BaseDataLoaderIter" in kinds:
            found.skips |= isinstance(getattr(owner, "_sampler_iter", None), islice)
            found.in_order = getattr(owner, "_in_order", True)
            found.prefetcher = vars(owner) if getattr(owner, "_num_workers", 0) else None
        elif "StatefulDataLoader" in kinds and method == "state_dict":
            is_fresh = getattr(owner, "next_iter_state", None) is None
            found.primed = weakref.ref(owner) if is_fresh else None
        found.is_prepared |= "DataLoaderShard" in kinds
        found.dispatches |= "DataLoaderDispatcher" in kinds
    return found


def is_counting_passes(sampler: object) -> bool:
    """Whether `set_epoch` comes from a loader that is starting a pass, as accelerate's and
    Fabric's do. They pass their own count, which starts from 0 again after a restart.
    """
    return any(method == "__iter__" for method, _, _ in _callers(sampler))


def steps_lightning_allows(sampler: object, length: int) -> int:
    """The steps that Lightning will take of an epoch: `length`, less those before a checkpoint."""
    loop = getattr(_caller_of_kind(sampler, "_FitLoop"), "epoch_loop", None)
    progress = getattr(loop, "batch_progress", None)
    ready, completed = (
        getattr(getattr(progress, "current", None), name, 0) for name in ("ready", "completed")
    )
    will_count_anew = completed < ready >= length
    return length if will_count_anew else max(length - ready, 0)


def lightnings_epoch(loader: object) -> int | None:
    """The epoch that Lightning is going to set, if it is the caller."""
    progress = getattr(_caller_of_kind(loader, "_FitLoop"), "epoch_progress", None)
    return getattr(getattr(progress, "current", None), "processed", None)


def batches_restored(stream: object) -> int:
    """The batches that a StatefulDataLoader, which is loading its state now, had given before."""
    iterator = _caller_of_kind(stream, "_StatefulBaseDataLoaderIter")
    return int(getattr(iterator, "_num_yielded", 0))


def is_finished_on_resuming(loader: Any) -> bool | None:
    """Whether the state that a StatefulDataLoader has loaded is from after its pass had ended.

    None if it has no state waiting.
    """
    state = getattr(loader, "next_iter_state", None)
    return bool(state.get("_iterator_finished")) if isinstance(state, dict) else None
