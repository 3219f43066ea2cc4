"""The counts of Lightning's training loop, where that loop is calling a sampler or a loader."""

from typing import Any

from seqbatch._frameworks.dataloader import callers, nearest, relying_on

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def _fit_loop(ours: object) -> Any:
    calls = callers(ours)
    loops = (nearest(calls, package, "loops._FitLoop") for package in _PACKAGES)
    return next(filter(None, loops), None)


@relying_on("lightning")
def steps_allowed(sampler: object, length: int) -> int:
    """The steps that Lightning will take of an epoch: `length`, less those before a checkpoint."""
    if (loop := _fit_loop(sampler)) is None:
        return length
    steps = loop.epoch_loop.batch_progress.current
    will_count_anew = steps.completed < steps.ready >= length
    return length if will_count_anew else max(length - int(steps.ready), 0)


@relying_on("lightning")
def coming_epoch(loader: object) -> int | None:
    """The epoch that Lightning is going to set, if it is the caller."""
    loop = _fit_loop(loader)
    return None if loop is None else int(loop.epoch_progress.current.processed)
