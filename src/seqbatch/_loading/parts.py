"""Find the sampler or stream of ours that decides a loader's batches."""

from typing import Any

from seqbatch._loading.samplers.base import EpochSampler
from seqbatch._loading.streams.stream import Stream


def own_part(loader: Any) -> EpochSampler | Stream | None:
    parts = [getattr(loader, name, None) for name in ("batch_sampler", "sampler", "dataset")]
    return next((one for one in [loader, *parts] if isinstance(one, EpochSampler | Stream)), None)
