"""One rank's epoch, and the figures that describe it."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.pickling import Pickled, Values
from seqbatch._plan.batches import Batches


class BatchPlan(Pickled):
    """The batches of one epoch, in order. Get one from `plan_batches` or `sampler.plan()`.

    Args:
        batches: the planner's record of the batches: their indices end to end, and their edges.
        lengths: every sample's, of shape (N, k), against which `padding` is measured.
        widths: under `shapes`, the width that each batch is padded to. By default, its longest.

    Examples:
        >>> from seqbatch import plan_batches
        >>> plan = plan_batches([2, 9, 3, 8], batch_size=2, shuffle=False)
        >>> list(plan), round(plan.padding, 3)
        ([[1, 3], [2, 0]], 0.083)
        >>> plan.restore(["b", "d", "c", "a"])
        ['a', 'b', 'c', 'd']
    """

    _ENCODED = ("_batches", "_lengths", "_widths", "_objections", "indices", "padding")

    def __init__(self, batches: Batches, lengths: Array, widths: Array | None = None) -> None:
        self._batches = batches
        self._lengths = lengths
        self._widths = widths
        self._objections: list[str] = []  # a sampler adds one if it goes on to another epoch

    def _encode(self) -> Values:
        return {
            "indices": self._batches.indices,
            "edges": self._batches.edges,
            "lengths": self._lengths,
            "widths": self._widths,
            "warnings": self._objections,
        }

    def _decode(self, values: Values) -> None:
        self._batches = Batches(values["indices"], values["edges"])
        self._lengths = values["lengths"]
        self._widths = values.get("widths")
        self._objections = values["warnings"]

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        return self._batches.as_lists(np.arange(len(self)))

    def __repr__(self) -> str:
        samples = len(self._batches.indices)
        return (
            f"<BatchPlan: {len(self):,} batches, {samples:,} samples, {self.padding:.1%} padding>"
        )

    @cached_property
    def indices(self) -> Array:
        """Every batch's indices, end to end, as a read-only int64 array."""
        indices = self._batches.indices.astype(np.int64)
        indices.flags.writeable = False
        return indices

    @cached_property
    def padding(self) -> float:
        """The share of the batches' steps that are padding. For pairs, both sides count."""
        lengths = self._lengths.take(self._batches.indices, axis=0)  # the slow part, so done once
        in_order = Batches(np.arange(len(lengths), dtype=np.int32), self._batches.edges)
        if self._widths is None:
            padded = in_order.padded_sizes(lengths).sum()
        else:
            padded = in_order.sizes @ self._widths.astype(np.float64)
        real = lengths.sum(dtype=float)
        return max(0.0, float(1 - real / padded)) if padded else 0.0

    def repeat_rate(self, other: "BatchPlan") -> float:
        """Of the pairs of samples that share a batch here, the share that also do in `other`.

        Args:
            other: another epoch's plan for the same samples, such as `sampler.plan(1)`.
        """
        if not isinstance(other, BatchPlan):
            raise TypeError(
                f"other must be a BatchPlan, like sampler.plan(1), but is a {type(other).__name__}."
            )
        if len(other._lengths) != len(self._lengths):
            raise ValueError(
                f"This plan is for {len(self._lengths):,} samples and the other for "
                f"{len(other._lengths):,}. Compare two epochs of the same data."
            )
        pairs = _pairs(self._batches.sizes)
        if not pairs:
            return 0.0
        if self._has_copies or other._has_copies:
            here = self._pairs_of_samples()
            there = other._pairs_of_samples()
            return float(here.multiply(there.sign()).sum() / max(here.sum(), 1))
        home = np.full(len(self._lengths), -1, np.int32)
        home[other._batches.indices] = np.repeat(np.arange(len(other)), other._batches.sizes)
        there = home[self._batches.indices]
        both = np.repeat(np.arange(len(self)) * len(other), self._batches.sizes) + there
        return _pairs(np.unique(both[there >= 0], return_counts=True)[1]) / pairs

    @property
    def _has_copies(self) -> bool:
        seen = np.zeros(len(self._lengths), bool)
        seen[self._batches.indices] = True
        return int(seen.sum()) < len(self._batches.indices)

    def _pairs_of_samples(self) -> Any:
        """A sparse (N, N) triangle: the number of batches that each two samples share."""
        from scipy import sparse

        parts = (
            np.ones(len(self.indices), np.int32),
            self.indices.copy(),
            self._batches.edges.copy(),
        )
        holds = sparse.csr_matrix(parts, shape=(len(self), len(self._lengths)))
        holds.sum_duplicates()
        return sparse.triu(holds.sign().T @ holds.sign(), 1, "csr")

    def restore(self, results: Any) -> Any:
        """Put one result for each sample back into the dataset's order.

        Args:
            results: in the order of the batches. An array or tensor is reordered along its first
                axis, and anything else gives a list.
        """
        is_array = isinstance(results, np.ndarray) or hasattr(results, "index_select")
        results = results if is_array else list(results)
        if len(results) != len(self.indices):
            raise ValueError(
                f"results has {len(results):,} entries, but the plan has {len(self.indices):,} "
                f"samples in {len(self):,} batches. Pass one result for each sample, in the order "
                "of the batches: extend a list, or concatenate."
            )
        if self._objections:
            raise ValueError(self._objections[0])
        order = np.argsort(self.indices, kind="stable")
        return results[order] if is_array else [results[place] for place in order.tolist()]


def _pairs(sizes: Array) -> int:
    return int((sizes * (sizes - 1) // 2).sum())
