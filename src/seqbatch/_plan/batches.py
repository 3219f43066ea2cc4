"""A list of batches as two arrays, and the ways to cut them."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from seqbatch._base.arguments import Array


@dataclass(frozen=True)
class Batches:
    """Batch `i` is `indices[edges[i]:edges[i + 1]]`. Only an `Epoch`'s last may be empty."""

    indices: Array
    edges: Array

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def sizes(self) -> Array:
        return np.diff(self.edges)

    def as_lists(self, which: Array) -> Iterator[list[int]]:
        """The batches numbered `which`, one at a time."""
        indices = self.indices.data  # a memoryview slices several times faster than an array
        spans = zip(self.edges[which].data, self.edges[which + 1].data, strict=True)
        return (indices[start:stop].tolist() for start, stop in spans)

    def places_of(self, which: Array) -> Array:
        """Where in `indices` the batches numbered `which` lie, in that order."""
        sizes = self.edges[which + 1] - self.edges[which]
        places = np.repeat((self.edges[which] - np.cumsum(sizes) + sizes).astype(np.int32), sizes)
        places += np.arange(len(places), dtype=np.int32)
        return places

    def take(self, which: Array) -> "Batches":
        """The batches numbered `which`, in that order."""
        edges = np.concatenate([[0], np.cumsum(self.sizes[which])])
        return Batches(self.indices[self.places_of(which)], edges)

    def only(self, kept: Array) -> "Batches":
        """With the places that this mask keeps, and without the batches that it empties."""
        edges = np.concatenate([[0], np.cumsum(kept)])[self.edges]
        return Batches(self.indices[kept], np.unique(edges))

    def joined(self, other: "Batches") -> "Batches":
        edges = np.concatenate([self.edges, self.edges[-1] + other.edges[1:]])
        return Batches(np.concatenate([self.indices, other.indices]), edges)

    def longest_first(self, lengths: Array) -> "Batches":
        """The same batches, each sorted by the first column. Equal lengths keep their order."""
        numbers = np.repeat(np.arange(len(self)), self.sizes)
        order = np.lexsort((-lengths[self.indices, 0].astype(np.float64), numbers))
        return Batches(self.indices[order], self.edges)

    def padded_sizes(self, lengths: Array) -> Array:
        """Count × longest for each batch, summed over the columns."""
        longest = np.zeros(len(self))
        if len(self):
            for column in lengths.T:
                longest += np.maximum.reduceat(column[self.indices], self.edges[:-1])
        return longest * self.sizes

    def real_sizes(self, lengths: Array) -> Array:
        """The sum of lengths in each batch, over all columns."""
        total = np.zeros(len(self))
        if len(self):
            for column in lengths.T:
                total += np.add.reduceat(column[self.indices], self.edges[:-1], dtype=np.float64)
        return total


def even_edges(bucket_edges: Array, size: int) -> Array:
    """Edges of batches of `size`, afresh in each bucket. `bucket_edges` has both ends too."""
    runs = [np.arange(start, stop, size) for start, stop in pairwise(bucket_edges)]
    return np.concatenate([*runs, bucket_edges[-1:]])


def greedy_edges(bucket_edges: Array, caps: Array) -> Array:
    """Edges of the longest runs in which no sample's cap is under the run's size.

    >>> greedy_edges(np.array([0, 6]), np.array([4, 4, 2, 4, 4, 4], np.int32)).tolist()
    [0, 2, 4, 6]
    """
    # Sample j cannot join a batch that starts at or before j - caps[j]. A running maximum makes
    # that searchable, so the loop takes one turn for each batch.
    barred = np.arange(len(caps), dtype=np.int32)
    barred -= caps
    barred_at = np.maximum.accumulate(barred, out=barred).data
    cap_at = caps.data
    edges = [0]
    for start, bucket_end in pairwise(bucket_edges.tolist()):
        while start < bucket_end:
            stop = bisect_left(barred_at, start, start, min(start + cap_at[start], bucket_end))
            start = min(stop, start + min(cap_at[start:stop]))
            edges.append(start)
    return np.array(edges)


def running_sums(values: Array, groups: Array) -> Array:
    """Each value, none negative, plus the earlier ones of its group.

    >>> running_sums(np.array([1, 2, 3, 4]), np.array([7, 5, 7, 7])).tolist()
    [1, 2, 4, 8]
    """
    order = np.argsort(groups, kind="stable")
    sums = np.cumsum(values[order])
    groups = groups[order]
    earlier = np.zeros_like(sums)
    earlier[1:] = np.where(groups[1:] != groups[:-1], sums[:-1], 0)
    found = np.empty_like(sums)
    found[order] = sums - np.maximum.accumulate(earlier)
    return found


def place_among_equals(values: Array) -> Array:
    """How many earlier values are equal to each."""
    return running_sums(np.ones(len(values), np.int64), values) - 1
