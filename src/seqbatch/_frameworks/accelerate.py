"""What `accelerator.prepare` has made of the loader that is calling a sampler."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from seqbatch._frameworks.dataloader import Call, nearest, relying_on, unknown_version


@dataclass
class Preparation:
    """The defaults describe a loader that accelerate has not touched."""

    shard: tuple[int, int] | None = None  # the rank and world size by which it shards
    is_prepared: bool = False
    dispatches: bool = False  # one rank reads every batch, and cuts them anew for the others
    skips: bool = False  # it resumes by throwing our first batches away
    evens_out: bool = False  # it may repeat samples, which `gather_for_metrics` then cuts off


@relying_on("accelerate")
def preparation(calls: list[Call]) -> Preparation:
    """A loader or sampler of accelerate's that we do not know is refused, as it may shard."""
    found = Preparation()
    for owner in (call.owner for call in calls if call.is_in("accelerate")):
        if _is(owner, "BatchSamplerShard"):
            found.shard = owner.process_index, owner.num_processes
            found.evens_out = owner.even_batches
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


def _prepared_loader(calls: list[Call]) -> Any:
    return nearest(calls, "accelerate", "data_loader.DataLoaderShard")


@relying_on("accelerate")
def loaders_epoch(calls: list[Call]) -> int:
    """As the calling loader counts, or 0. One that skips batches does not pass it on to us."""
    loader = _prepared_loader(calls)
    return 0 if loader is None else int(loader.iteration)


@relying_on("accelerate")
def set_real_in_last_step(calls: list[Call], samples: int) -> None:
    """`gather_for_metrics` keeps that many of the samples that it gathers at the last step."""
    if (loader := _prepared_loader(calls)) is not None:
        _ = loader.remainder  # so that a version without it is refused
        loader.remainder = samples


@relying_on("accelerate")
def preparing_accelerator(calls: list[Call]) -> Any:
    """The `Accelerator` whose `prepare` is calling, or None."""
    return nearest(calls, "accelerate", "Accelerator")


@relying_on("accelerate")
def has_accelerator() -> bool:
    accelerate = sys.modules.get("accelerate")
    return accelerate is not None and bool(accelerate.state.is_initialized())
