"""`find_budget`, and its result."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array, require_positive
from seqbatch._base.pickling import Pickled
from seqbatch._batch.collate.collator import PadCollator
from seqbatch._diagnose.bench.benchmark import checked_lengths
from seqbatch._diagnose.bench.table import PAGE_WIDTH
from seqbatch._diagnose.budget.costs import Costs, cost_as_text
from seqbatch._diagnose.budget.meter import Meter
from seqbatch._diagnose.budget.search import Samples, Search
from seqbatch._diagnose.budget.widths import padded_lengths
from seqbatch._loading.ranks import Ranks
from seqbatch._plan.lengths import public_lengths

_SHARE_OF_FREE = 0.9
_LOW_SHARE = 0.85  # of the memory; a heaviest step under it gets a note


@dataclass(frozen=True, repr=False, eq=False)
class Budget(Pickled):
    """Give `lengths`, `max_tokens` and `cost` to a `BucketSampler`. It prints as that line."""

    lengths: Array
    max_tokens: float | tuple[float, ...]  # for pairs, one for each column
    cost: Callable[[Array], Array] | None  # in tokens; None for pairs
    peak_memory: int  # bytes, of the heaviest batch that was run at this budget
    notes: list[str]

    def __repr__(self) -> str:
        cost = "" if self.cost is None else f", cost={cost_as_text(self.cost)}"
        return "\n".join(
            [
                *(textwrap.fill(f"Note: {note}", PAGE_WIDTH) for note in self.notes),
                f"The heaviest step takes {self.peak_memory / 2**20:,.1f} MiB, with:",
                f"    BucketSampler(budget.lengths, max_tokens={self.max_tokens}{cost})",
            ]
        )


def find_budget(
    dataset: Any,
    step: Callable[[Any], Any],
    *,
    memory: float | None = None,
    lengths: Any = None,
    collate_fn: Callable[[Any], Any] | None = None,
) -> Budget:
    """Find the largest `max_tokens`, and a `cost`, with which every batch fits in memory.

    It fits a cost of a + n + b * n**2 for length n to the peak memory of some steps. Then it runs
    the extreme batches that the budget allows, and lowers the budget until all of them fit.

    On a CPU it measures with torch's profiler, so do not call it under another profiler. A trial
    may take about twice `memory`. It cannot measure a step on MPS or XLA.

    Args:
        dataset: the samples, of which some are read.
        step: a function that trains on one batch. It really runs, so give it a model that you can
            throw away or reload. If you train with gradient accumulation, keep the gradients in
            memory here too, with `zero_grad(set_to_none=False)`. In a process group, call
            `find_budget` on every rank, and all get one budget. `step` must not communicate, so
            use the model without its DDP wrapper, and leave room for DDP's copy of the gradients.
        memory: the bytes that a step may take, beyond the weights, the optimizer's state and
            whatever else stays between steps. On an accelerator, the default is nine tenths of
            what is free between steps. A CPU has no default.
        lengths: each sample's length; by default `scan_lengths(dataset)`. If a second field takes
            much memory too, pass pairs. Then `max_tokens` has a cap for each, and `cost` is None.
        collate_fn: the collator that you train with; by default `PadCollator()`. The budget allows
            for widths that the collator rounds up, but not for any that the model rounds up.

    Returns:
        A budget, with `lengths`, `max_tokens` and `cost` for a `BucketSampler`, the `peak_memory`
            of the heaviest step in bytes, and `notes`. It prints as the line to paste.

    Examples:
        >>> dataset = [np.ones(1 + n % 50, np.float32) for n in range(500)]
        >>> budget = find_budget(dataset, lambda batch: batch.data.repeat(1, 250), memory=1e6)
        >>> 900 < budget.max_tokens < 1000
        True
    """
    memory = None if memory is None else require_positive("memory", memory)
    table = checked_lengths(dataset, step, lengths, workers=0)
    collate = collate_fn or PadCollator()

    def batch_of(indices: Array) -> Any:
        return collate([dataset[index] for index in indices.tolist()])

    ranks = Ranks(None)
    meter = Meter(batch_of, step)
    samples = _samples(table, batch_of, ranks)
    ranks.results_of(partial(meter.warm_up, samples.two_short(), until_settled=memory is None))

    def limit() -> float:
        return min(ranks.results_of(lambda: memory or _default_memory(meter)))

    search = Search(samples, meter.peak, limit())

    def estimate() -> tuple[Costs, float]:
        search.require_room_for_each_sample()
        if not meter.has_seen_memory:
            raise ValueError(
                "step takes no memory that torch can measure. It must run the model on its batch, "
                "with the backward pass."
            )
        return search.estimate()

    found = _agree(ranks, search, ranks.results_of(estimate))
    search.memory = min(search.memory, limit())  # more may stay between steps by now
    costs, budget = _agree(ranks, search, [found])
    trials = search.extremes(costs, budget)
    peak = max(ranks.results_of(lambda: max(trial.peak for trial in trials)))
    return Budget(
        lengths=public_lengths(table),
        max_tokens=costs.max_tokens(budget),
        cost=None if costs.is_for_pairs else costs.function(),
        peak_memory=int(peak),
        notes=_notes(costs, trials[-1].count == len(table), peak / search.memory),
    )


def _samples(table: Array, batch_of: Callable[[Array], Any], ranks: Ranks) -> Samples:
    """Each rank has its own, but all measure costs against the longest of any rank."""
    padded: list[Array] = []
    ranks.results_of(lambda: padded.extend(padded_lengths(column, batch_of) for column in table.T))
    longest = np.max(ranks.objects(table.max(axis=0)), axis=0)
    return Samples(table, np.column_stack(padded), tuple(longest.astype(float).tolist()))


def _default_memory(meter: Meter) -> float:
    if not meter.accelerators.indices:
        raise ValueError(
            "step uses no accelerator whose free memory is known, so memory has no default. Pass "
            "the bytes that a step may take, such as memory=2 * 2**30."
        )
    return _SHARE_OF_FREE * min(meter.accelerators.free())


def _agree(
    ranks: Ranks, search: Search, estimates: list[tuple[Costs, float]]
) -> tuple[Costs, float]:
    """From the lowest estimate, each rank lowers the budget, until all leave it as it is."""
    proposed = min(estimates, key=lambda found: found[1] / found[0].least_budget)
    while True:
        lowered = ranks.results_of(partial(search.lower, *proposed))
        if all(found == proposed for found in lowered):
            return proposed
        proposed = min(lowered, key=lambda found: (-found[0].constant, found[1]))


def _notes(costs: Costs, holds_all: bool, share: float) -> list[str]:
    notes = []
    if holds_all:
        notes.append("All samples fit in one batch, so memory is no limit. Add a batch_size.")
    elif share < _LOW_SHARE:
        notes.append(
            f"The heaviest step takes only {share:.0%} of the memory, as larger batches did not "
            "fit, or its memory does not grow smoothly with the batch."
        )
    if costs.is_for_pairs:
        notes.append(
            "A batch's longest lengths may come from different samples, so each column has its own "
            "cap, and there is no cost."
        )
    return notes
