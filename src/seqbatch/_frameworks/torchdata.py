"""What torchdata's `StatefulDataLoader` does as it saves and loads a state."""

import sys
from itertools import islice
from typing import Any

from seqbatch._frameworks.dataloader import Call, callers, nearest, relying_on

_PACKAGE = "torchdata.stateful_dataloader"
_ITERATOR = "stateful_dataloader._StatefulBaseDataLoaderIter"


@relying_on("torchdata")
def rebatches(calls: list[Call], sampler: object) -> bool:
    """Whether it takes the sampler's batches for single indices."""
    batcher = nearest(calls, f"{_PACKAGE}.sampler", "_BatchSamplerIterator")
    return batcher is not None and batcher.sampler is sampler


@relying_on("torchdata")
def skips(calls: list[Call]) -> bool:
    """Whether it resumes by throwing batches away, as it does where a wrapper hides our state."""
    iterator = nearest(calls, _PACKAGE, _ITERATOR)
    return iterator is not None and isinstance(iterator._sampler_iter, islice)


@relying_on("torchdata")
def primed_loader(calls: list[Call]) -> Any:
    """The loader that is beginning a pass only to have a state to give, or None."""
    saving = [call for call in calls if call.function == "state_dict"]
    loader = nearest(saving, _PACKAGE, "StatefulDataLoader")
    return loader if loader is not None and loader.next_iter_state is None else None


@relying_on("torchdata")
def discard_primed_pass(loader: Any) -> bool:
    """Make such a loader start again, as its workers hold batches. False if a loop has the pass."""
    if not loader._initial_iter_for_state_dict:
        return False
    loader.load_state_dict({})
    return True


@relying_on("torchdata")
def batches_restored(stream: object) -> int:
    """The batches that the loader, which is loading its state now, had given before."""
    iterator = nearest(callers(stream), _PACKAGE, _ITERATOR)
    return 0 if iterator is None else int(iterator._num_yielded)


@relying_on("torchdata")
def is_finished_on_resuming(loader: Any) -> bool | None:
    """Whether the state that the loader has loaded is from after its pass had ended.

    None if it has no state waiting, or is of another kind.
    """
    is_stateful = _PACKAGE in sys.modules and isinstance(
        loader, sys.modules[_PACKAGE].StatefulDataLoader
    )
    # Any other loader may be a wrapper that forwards the attributes of a stateful one.
    state = loader.next_iter_state if is_stateful else getattr(loader, "next_iter_state", None)
    return None if state is None else bool(state["_iterator_finished"])
