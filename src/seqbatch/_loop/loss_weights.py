"""`with_loss_weights`."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
import torch.distributed as distributed

from seqbatch._arguments import require_int
from seqbatch._sampling.ranks import has_process_group

Batch = TypeVar("Batch")


def with_loss_weights(
    loader: Iterable[Batch], count: Callable[[Batch], Any], *, accumulate: int = 1
) -> Iterator[tuple[Batch, float, bool]]:
    """Each batch, a weight for its mean loss, and whether it is the last of an optimizer step.

    With these weights, a step of `accumulate` batches on each rank of DDP has the gradient of one
    large batch. `count(batch)` is the number of terms that the batch's loss is a mean of.

    >>> [rest for _, *rest in with_loss_weights([[1, 2, 3], [4], [5]], len, accumulate=2)]
    [[0.75, False], [0.25, True], [1.0, True]]
    """
    if not callable(count):
        raise TypeError(
            "count must be a function that gives a batch's number of loss terms, like "
            f"lambda batch: batch.lengths.sum(), but is {count!r:.40}."
        )
    return _weighted(loader, count, require_int("accumulate", accumulate))


def _weighted(
    loader: Iterable[Batch], count: Callable[[Batch], Any], accumulate: int
) -> Iterator[tuple[Batch, float, bool]]:
    batches = iter(loader)
    while step := list(islice(batches, accumulate)):
        counts = [_as_count(count(batch)) for batch in step]
        total, world_size = _over_ranks(sum(counts))
        for place, (batch, terms) in enumerate(zip(step, counts, strict=True), 1):
            yield batch, world_size * terms / (total or 1), place == len(step)


def _as_count(value: Any) -> float:
    is_one = math.prod(getattr(value, "shape", ())) == 1 and hasattr(value, "__float__")
    number = float(value.item() if hasattr(value, "item") else value) if is_one else math.nan
    if not 0 <= number < math.inf:
        raise ValueError(
            f"count must give one number for a batch, not negative, but gave {value!r:.80}. Sum "
            "the lengths or the mask."
        )
    return number


def _over_ranks(terms: float) -> tuple[float, int]:
    if not has_process_group():
        return terms, 1
    has_cpu = "cpu:" in distributed.get_backend_config()  # such as "cpu:gloo,cuda:nccl"
    device = "cpu" if has_cpu else torch.accelerator.current_accelerator()
    total = torch.tensor(terms, dtype=torch.float64, device=device)
    distributed.all_reduce(total)
    return total.item(), distributed.get_world_size()
