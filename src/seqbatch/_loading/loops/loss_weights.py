"""`with_loss_weights`."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from seqbatch._base.arguments import require_int
from seqbatch._base.weighting import weighted_by
from seqbatch._loading.loops.even_steps import EvenSteps
from seqbatch._loading.ranks import Ranks

Batch = TypeVar("Batch")


def with_loss_weights(
    loader: Iterable[Batch],
    count: Callable[[Batch], Any],
    *,
    accumulate: int = 1,
    group: Any = None,
) -> Iterator[tuple[Batch, float, bool]]:
    """Weight each batch's loss, so that accumulation and DDP give the gradient of one large batch.

    It yields `(batch, weight, last)`. Multiply the batch's mean loss by `weight`, and step the
    optimizer when `last` is True. A rank that has run out repeats its last batch with a weight of
    0, until all ranks have run out.

    Every optimizer step still counts the same, however few loss terms it has. So this function does
    not remove the bias of bucketed batches; use `UnbiasedLoss` for that.

    Args:
        loader: this rank's batches. To save a position, pass `even_steps(loader)` with no other
            wrapper around it, and take its state after a step's last batch.
        count: a function from a batch to the number of terms in its mean loss.
        accumulate: the batches in an optimizer step, which are read ahead.
        group: the data-parallel process group, by default all ranks.

    Examples:
        >>> [rest for _, *rest in with_loss_weights([[1, 2, 3], [4], [5]], len, accumulate=2)]
        [[0.75, False], [0.25, True], [1.0, True]]
    """
    if not callable(count):
        raise TypeError(
            "count must be a function that gives a batch's number of loss terms, like "
            f"lambda batch: batch.lengths.sum(), but is {count!r:.40}."
        )
    accumulate = require_int("accumulate", accumulate)
    even = loader if isinstance(loader, EvenSteps) else EvenSteps(loader, True, group)
    return _announced(weighted_batches(even, count, accumulate, group))


def weighted_batches(
    even: EvenSteps[Batch], count: Callable[[Batch], Any], accumulate: int, group: Any = None
) -> Iterator[tuple[Batch, float, bool]]:
    steps = even._steps(accumulate, lambda batch: _as_count(count(batch)), group)
    for step in steps:
        for place, (batch, terms) in enumerate(zip(step.batches, step.terms, strict=True), 1):
            yield batch, _weight(terms, step.mean_terms), place == len(step.batches)


def _announced(batches: Iterator[Batch]) -> Iterator[Batch]:
    with weighted_by("with_loss_weights"):
        yield from batches


def weights_of_step(counts: list[Any]) -> tuple[list[float], float]:
    """For batches with these numbers of terms, where all ranks are known to have a step.

    It also gives the step's number of terms on the mean rank, which is the same on every rank.
    """
    terms = [_as_count(count) for count in counts]
    mean_terms = float(Ranks(None).numbers([sum(terms)]).mean()) if terms else 0.0
    return [_weight(own, mean_terms) for own in terms], mean_terms


def _weight(terms: float, mean_terms: float) -> float:
    """DDP takes the mean of the ranks' gradients."""
    return float(terms / mean_terms) if terms else 0.0


def _as_count(value: Any) -> float:
    is_one = math.prod(getattr(value, "shape", ())) == 1 and hasattr(value, "__float__")
    number = float(value.item() if hasattr(value, "item") else value) if is_one else math.nan
    if not 0 <= number < math.inf:
        raise ValueError(
            f"count must give one number for a batch, not negative, but gave {value!r:.80}. Sum "
            "the lengths or the mask."
        )
    return number
