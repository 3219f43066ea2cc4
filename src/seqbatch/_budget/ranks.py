"""Bring all ranks of a process group to one budget."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch.distributed as distributed

from seqbatch._budget.costs import Costs
from seqbatch._budget.search import Search
from seqbatch._sampling.ranks import has_process_group

Found = TypeVar("Found")


def on_all_ranks(work: Callable[[], Found]) -> list[Found]:
    """Every rank's result. If it fails on one, it fails on all, so that none waits for ever."""
    if not has_process_group():
        return [work()]
    outcomes: list[Any] = [None] * distributed.get_world_size()
    try:
        own = work()
    except Exception as error:
        distributed.all_gather_object(outcomes, (None, f"{type(error).__name__}: {error}"))
        raise
    distributed.all_gather_object(outcomes, (own, None))
    for rank, (_, failure) in enumerate(outcomes):
        if failure is not None:
            raise RuntimeError(f"find_budget failed on rank {rank}, with {failure}")
    return [found for found, _ in outcomes]


def agree(search: Search, estimates: list[tuple[Costs, float]]) -> tuple[Costs, float]:
    """From the lowest estimate, each rank lowers the budget, until all leave it as it is."""
    proposed = min(estimates, key=_longest_samples_in_batch)
    while True:
        lowered = on_all_ranks(partial(search.lower, *proposed))
        if all(found == proposed for found in lowered):
            return proposed
        proposed = min(lowered, key=lambda found: (-found[0].constant, found[1]))


def _longest_samples_in_batch(found: tuple[Costs, float]) -> float:
    costs, budget = found
    return budget / costs.least_budget
