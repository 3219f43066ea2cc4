"""Schedules for frameworks that collect a pass's results in a way of their own."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches, greedy_edges, place_among_equals
from seqbatch._plan.cost import sample_caps
from seqbatch._plan.drawn.apart import separate
from seqbatch._plan.planner import Planner
from seqbatch._plan.planning import make_schedule
from seqbatch._plan.schedule import Epoch, Schedule
from seqbatch._plan.widths import collated_widths


class _OneEpoch(Schedule):
    """Every epoch is the same, and its steps have only one order."""

    def __len__(self) -> int:
        return len(self.epoch(0))

    def epoch(self, number: int, done: Array | None = None) -> Epoch:
        return super().epoch(0, done)

    def all_done(self, number: int) -> Array:
        return self.planner.selection.tally(None, self.epoch(0).batches.indices)

    def orders(self) -> Iterator[Schedule]:
        yield self

    @cached_property
    def _counts(self) -> list[int]:
        """Those of the fixed shapes, rising."""
        return sorted({count for count, _ in self.planner.shapes or ()})

    def _caps(self, indices: Array) -> Array:
        """The size of the largest batch that each of these samples may be in."""
        planner = self.planner
        options = planner.options
        cost = planner.cost
        if planner.shapes is not None:
            counts, widths = np.array(planner.shapes, np.int64).reshape(-1, 2).T
            return np.asarray(
                counts[np.searchsorted(widths, planner.lengths[indices, 0])], np.int32
            )
        if cost.is_sum:  # a bin that would fit if it were padded fits without that
            options = replace(options, max_tokens=(cost.budget,))
        most = options.batch_size or max(len(indices), options.min_batch_size)
        if options.micro_batches is not None:
            most = -(-most // (options.micro_batches * planner.world_size))
        return sample_caps(cost.table[indices], options, most)

    def _accepted(self, size: int) -> int:
        """The largest size up to this one that fixed shapes allow.

        A count that is not listed is padded to the widest shape, so it must be under that one's.
        """
        listed = bisect_right(self._counts, size)
        return self._counts[listed - 1] if listed else size

    def _widths(self, batches: Batches) -> Array | None:
        shapes = self.planner.shapes
        lengths = self.planner.lengths[:, 0]
        return None if shapes is None else collated_widths(shapes, batches, lengths)


class InIndexOrder(_OneEpoch):
    """Every sample once, in index order and within the caps. Each rank gets one run of them.

    Where the ranks cannot have equal numbers of batches, the last ranks end with an empty one.
    """

    name = "in index order"

    def __init__(self, planner: Planner, world_size: int) -> None:
        options = replace(planner.options, sort_within_batch=False)
        super().__init__(replace(planner, options=options), world_size)
        widest = max((width for _, width in planner.shapes or ()), default=-1)
        if planner.shapes is not None and (longest := int(planner.lengths.max())) > widest:
            raise ValueError(
                f"Every sample needs a prediction, but sample {planner.lengths.argmax()} has "
                f'length {longest:,}, which oversize="skip" has left out of the shapes. Raise '
                "max_tokens, or predict with a sampler and a collator that have no shapes."
            )

    def steps_of(self, rank: int) -> int:
        epoch = self.epoch(0)
        return int(np.count_nonzero(epoch.batches.sizes[epoch.table[:, rank]]))

    def _plan(self, number: int, done: Array | None) -> Epoch:
        ranks = self.planner.world_size
        indices = np.arange(len(self.planner.lengths), dtype=np.int32)
        if done is not None:
            indices = indices[done == 0]
        if 0 < len(indices) < ranks:
            indices = np.pad(indices, (0, ranks - len(indices)), "edge")
        edges = self._split_for_ranks(self._edges(indices))
        count = len(edges) - 1
        widths = self._widths(Batches(indices, edges))
        shares = (count + np.arange(ranks)[::-1]) // ranks
        steps = np.arange(shares[0])[:, None]
        table = np.where(steps < shares, np.cumsum(shares) - shares + steps, count)
        if count % ranks:
            edges = np.append(edges, edges[-1])
            widths = None if widths is None else np.append(widths, 0)
        return Epoch(Batches(indices, edges), table, widths)

    def _edges(self, indices: Array) -> Array:
        """Of the fewest batches that the caps allow."""
        cost = self.planner.cost
        if cost.is_sum:
            return _bin_edges(cost.table[indices, 0], cost.budget)
        caps = self._caps(indices)
        if not self._counts:
            return greedy_edges(np.array([0, len(indices)]), caps)
        edges = [0]
        cap_at = caps.data
        while (start := edges[-1]) < len(caps):
            size = _largest_size(cap_at, start, len(caps) - start, 1)
            edges.append(start + self._accepted(size))
        return np.array(edges)

    def _split_for_ranks(self, edges: Array) -> Array:
        """Halve the largest batches, until the ranks have equal numbers or none can be halved."""
        ranks = self.planner.world_size
        most = self._counts[0] if self._counts else edges[-1]  # whose halves are accepted
        sizes = np.diff(edges)
        room = int((sizes[sizes <= most] - 1).sum())
        count = len(sizes)
        cuts = [edges]
        for batch in np.flatnonzero(sizes > most)[::-1][:ranks]:
            if -count % ranks <= room:
                break
            cuts.append(np.arange(edges[batch] + most, edges[batch + 1], most))
            count += len(cuts[-1])
            room += sizes[batch] - len(cuts[-1]) - 1
        edges = np.sort(np.concatenate(cuts))
        while missing := (1 - len(edges)) % ranks:
            sizes = np.diff(edges)
            divisible = np.flatnonzero((sizes > 1) & (sizes <= most))
            if not len(divisible):
                break
            largest = divisible[np.argsort(-sizes[divisible], kind="stable")[:missing]]
            edges = np.sort(np.concatenate([edges, edges[largest] + sizes[largest] // 2]))
        return edges


class SameSizes(_OneEpoch):
    """The samples of an epoch on one rank, longest first, in steps whose batches have one size.

    Repeats fill the last step, and come last when its batches are read rank by rank.
    """

    name = "same sizes"

    @cached_property
    def _order(self) -> Array:
        planner = self.planner
        options = replace(planner.options, heaviest_first=False)
        own = make_schedule(replace(planner, options=options), 1).epoch(0)
        batches = own.batches.take(own.table[:, 0])
        if options.sort_within_batch:
            batches = batches.longest_first(planner.lengths)
        order = batches.indices
        # A sorted order that keeps sets apart has moved a few samples, which must stay moved.
        if planner.has_sets and not (options.shuffle or planner.cost.is_sum):
            return order
        return order[np.argsort(-planner.lengths[order, 0].astype(np.float64), kind="stable")]

    def _plan(self, number: int, done: Array | None) -> Epoch:
        planner = self.planner
        order = self._order
        if done is not None:
            order = order[place_among_equals(order) >= done[order]]
        sizes = np.repeat(np.fromiter(self._sizes(order), np.int64), planner.world_size)
        edges = np.concatenate([[0], sizes.cumsum()])
        repeats = int(edges[-1]) - len(order)
        if planner.minimum.applies and len(order):  # which has kept some steps from shrinking
            real = Batches(order, np.unique(edges.clip(max=len(order))))
            order = separate(planner, real, planner.random.apart_at_last(0))[0].indices
        if repeats:
            order = np.concatenate([order, self._repeats(order, int(sizes[-1]), repeats)])
        batches = Batches(order, edges)
        table = np.arange(len(batches)).reshape(-1, planner.world_size)
        return Epoch(batches, table, self._widths(batches), repeats)

    def _sizes(self, order: Array) -> Iterator[int]:
        """For each step, the largest size that all of its batches may have."""
        ranks = self.planner.world_size
        least = self.planner.minimum.size
        cap_at = self._caps(order).data
        clash_at = _latest_clashes(self._sets(order)).data if self.planner.has_sets else None
        start = 0
        while (left := len(order) - start) > 0:
            # The last step may hold repeats, unless those would be copies that must be apart.
            enough = -(-left // ranks) if clash_at is None else left // ranks
            if self._counts and enough <= self._counts[-1]:
                enough = self._counts[bisect_left(self._counts, enough)]
            size = self._accepted(_largest_size(cap_at, start, enough, ranks))
            while clash_at is not None and size > least and _clash(clash_at, start, size, ranks):
                size -= 1
            size = max(size, least)
            yield size
            start += size * ranks

    def _sets(self, indices: Array) -> Array:
        sets = self.planner.sets
        return indices if sets is None else sets[indices]

    def _repeats(self, order: Array, size: int, count: int) -> Array:
        """So many samples, to fill the last batches of this size."""
        planner = self.planner
        ranks = planner.world_size
        last_step = order[len(order) + count - size * ranks :]
        if planner.has_sets and not planner.options.sort_within_batch:
            # The size is the minimum, for which every sample has room.
            backwards = order[::-1]
            one_of_each = backwards[place_among_equals(self._sets(backwards)) == 0]
            begun = len(last_step) % size
            taken = self._sets(backwards[:begun])
            others = one_of_each[~np.isin(self._sets(one_of_each), taken)]
            ending = np.resize(others if len(others) else one_of_each, count % size)
            return np.concatenate([ending, np.tile(np.resize(one_of_each, size), count // size)])
        return np.full(count, last_step[planner.lengths[last_step, 0].argmin()])


def _largest_size(cap_at: memoryview, start: int, most: int, ranks: int) -> int:
    """The largest size up to `most` that the caps allow `ranks` batches in a row."""
    size = min(most, cap_at[start])
    for offset, cap in enumerate(cap_at[start : start + size * ranks]):
        if offset >= size * ranks:
            break
        if cap < size:  # either the batches end before this sample, or its cap holds for them
            size = min(size, max(cap, offset // ranks))
    return size


def _bin_edges(costs: Array, budget: float) -> Array:
    """Edges of the longest runs that sum to at most `budget`, or are of one sample."""
    edges = []
    room = -1.0
    for place, cost in enumerate(costs.data):
        if cost > room:
            edges.append(place)
            room = budget
        room -= cost
    return np.array([*edges, len(costs)])


def _latest_clashes(sets: Array) -> Array:
    """For each place, the latest earlier one whose set has come again by then, or -1."""
    order = np.argsort(sets, kind="stable")
    previous = np.full(len(sets), -1)
    previous[order[1:]] = np.where(sets[order[1:]] == sets[order[:-1]], order[:-1], -1)
    return np.maximum.accumulate(previous)


def _clash(clash_at: memoryview, start: int, size: int, ranks: int) -> bool:
    """Whether a set comes twice in any of `ranks` batches in a row."""
    starts = range(start, start + size * ranks, size)
    return any(clash_at[first + size - 1] >= first for first in starts)
