"""What `accelerator.prepare` has made of the loader that is calling a sampler."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from seqbatch._frameworks.dataloader import Call, relying_on, unknown_version


@dataclass
class Preparation:
    """The defaults describe a loader that accelerate has not touched."""

    shard: tuple[int, int] | None = None  # the rank and world size by which it shards
    is_prepared: bool = False
    dispatches: bool = False  # one rank reads every batch, and cuts them anew for the others
    skips: bool = False  # it resumes by throwing our first batches away


@relying_on("accelerate")
def preparation(calls: list[Call]) -> Preparation:
    """A loader or sampler of accelerate's that we do not know is refused, as it may shard."""
    found = Preparation()
    for owner in (call.owner for call in calls if call.is_in("accelerate")):
        if _is(owner, "BatchSamplerShard"):
            found.shard = owner.process_index, owner.num_processes
        elif _is(owner, "SkipBatchSampler"):
            found.skips |= owner.skip_batches > 0
        elif _is(owner, "DataLoaderShard"):
            found.is_prepared = True
        elif _is(owner, "DataLoaderDispatcher"):
            found.dispatches = True
        elif isinstance(owner, Iterable) and not _is(owner, "SkipDataLoader"):
            raise unknown_version("accelerate", f"its {type(owner).__name__} reads the sampler")
    return found


def _is(owner: Any, name: str) -> bool:
    return isinstance(owner, getattr(sys.modules["accelerate.data_loader"], name, ()))


@relying_on("accelerate")
def has_accelerator() -> bool:
    accelerate = sys.modules.get("accelerate")
    return accelerate is not None and bool(accelerate.state.is_initialized())
