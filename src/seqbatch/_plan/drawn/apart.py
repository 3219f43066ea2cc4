"""Keep the members of a set in different batches: a sample's copies, or samples with one id.

A surplus member trades places with a random draw nearby, and the search widens while that fails.
Such a trade always exists where only `batch_size` caps a batch and each set is under half the
batches. Members that no other batch has room for get new batches.
"""

import numpy as np
from numpy.random import Generator

from seqbatch._base.arguments import Array
from seqbatch._plan.batches import Batches, place_among_equals, running_sums
from seqbatch._plan.drawn.resize import fewest_batches
from seqbatch._plan.planner import Planner

_AT_ONCE = 1 << 17  # draws, or offers, which bounds the memory
_OFFERS = 4  # for each member in a round, and twice as many after each fruitless one
# This many of the longest members get more offers, as a bad trade of theirs pads a whole batch.
_LONGEST = 64
_THEIR_OFFERS = 32
_PATIENCE = 7  # fruitless rounds at the widest reach


def separate(
    planner: Planner, batches: Batches, rng: Generator, most_added: float = 0
) -> tuple[Batches, int]:
    """Trade each set's members apart, and add up to `most_added` batches for those that remain.

    A set that outnumbers the batches is spread evenly. Also returns the size of the largest set
    that is not sure to be apart, or 0.
    """
    if not planner.has_sets or len(batches) == len(batches.indices):
        return batches, 0
    trades = _Trades(planner, batches)
    crowded = trades.crowded_batches()
    chunks = np.array_split(crowded, 1 + int(batches.sizes[crowded].sum()) // _AT_ONCE)
    stuck = np.concatenate([trades.clear(chunk, rng) for chunk in chunks])
    batches = trades.batches
    largest = trades.largest_set(stuck)
    stuck = stuck[trades.allowed(stuck) == 1]
    if most_added and len(stuck):
        stays = np.ones(len(batches.indices), bool)
        stays[stuck] = False
        layers = place_among_equals(trades.sets[stuck])  # no set is twice in one
        added = fewest_batches(planner, batches.indices[stuck], layers)
        grown = batches.only(stays).joined(added)
        if len(added) <= most_added and planner.minimum.can_fill(grown):
            batches = grown
    return batches, largest


class _Trades:
    """A place is a position in `batches.indices`, and never moves to another batch."""

    def __init__(self, planner: Planner, batches: Batches) -> None:
        self.batches = Batches(batches.indices.copy(), batches.edges)
        self._cost = planner.cost
        self._arithmetic = planner.arithmetic
        self._sizes = batches.sizes
        self._batch_of = np.repeat(np.arange(len(batches), dtype=np.int32), self._sizes)
        self.sets = self.batches.indices if planner.sets is None else planner.sets[batches.indices]
        self._members = np.bincount(self.sets).astype(np.int32)
        self._bucket = planner.minimum.bucket_of_batches(batches)
        still_to_split = planner.whole_steps(len(batches)) - len(batches)
        self._peers = np.bincount(self._bucket)[self._bucket] + still_to_split
        # Sorted, each batch's keys stay in its own places, so a batch can be sorted again alone.
        self._keys = self._key(self._batch_of, self.sets)
        self._keys.sort()
        self._longest = np.full((len(batches), 1), np.inf)  # a bin has no padding to add to
        if not planner.cost.is_sum:
            starts = batches.edges[:-1]
            self._longest = np.maximum.reduceat(self._cost.table[batches.indices], starts)
        # Padded batches lie in order of length. A full bin needs a partner of equal length.
        self._line = None  # for bins, the places in order of length
        self._rank = None  # and each place's position in that order
        if planner.cost.is_sum:
            self._line = np.argsort(planner.cost.table[batches.indices, 0], kind="stable")
            self._rank = np.empty(len(self._line), np.int32)
            self._rank[self._line] = np.arange(len(self._line), dtype=np.int32)
        self._nearest = 1 if planner.cost.is_sum else len(self._batch_of) / len(batches) / 2

    @staticmethod
    def _key(batch: Array, sets: Array) -> Array:
        keys = batch.astype(np.int64)
        keys <<= 32
        keys |= sets
        return keys

    def crowded_batches(self) -> Array:
        return np.unique(self._batch_of[1:][self._keys[1:] == self._keys[:-1]])

    def allowed(self, places: Array) -> Array:
        """How many of each one's set a batch may hold."""
        return np.asarray(
            -(-self._members[self.sets[places]] // self._peers[self._batch_of[places]])
        )

    def largest_set(self, stuck: Array) -> int:
        """The size of the largest set that is `stuck`, or is half as large as its batch count."""
        largest = int(self._members[self.sets[stuck]].max(initial=0))
        if 2 * self._members.max() < self._peers.min():
            return largest
        members = self._members[self.sets]
        are_many = (members > 1) & (2 * members >= self._peers[self._batch_of])
        return int(members[are_many].max(initial=largest))

    def clear(self, crowded: Array, rng: Generator) -> Array:
        """Trade away these batches' surplus members. Returns the places of those that are left."""
        reach = 4 * self._nearest
        fruitless = 0
        while len(surplus := self._surplus(crowded)) and fruitless < _PATIENCE:
            offers = max(min(_OFFERS << fruitless, _AT_ONCE // len(surplus)), 2)
            here = np.repeat(surplus, offers)
            keys = self._cost.keys[self.batches.indices[surplus]]
            costliest = self._arithmetic.argsort(keys)[-_LONGEST:]
            here = np.concatenate([here, np.repeat(surplus[costliest], _THEIR_OFFERS)])
            made = self._trade(*self._choose(here, self._partners(here, reach, rng)))
            if reach >= len(self._batch_of) and made <= len(surplus) // 100:
                fruitless += 1
            if made < len(surplus) / 3:
                reach = min(2 * reach, len(self._batch_of))
            crowded = np.unique(self._batch_of[surplus])
        return surplus

    def _surplus(self, which: Array) -> Array:
        places = self.batches.places_of(which)
        before = place_among_equals(self._key(self._batch_of[places], self.sets[places]))
        places = places[before > 0]
        before = before[before > 0]
        return np.asarray(places[before >= self.allowed(places)])

    def _partners(self, here: Array, reach: float, rng: Generator) -> Array:
        """A random place for each, at a log-uniform distance, so that near ones are tried too."""
        factors = self._arithmetic.power(reach / self._nearest, rng.random(len(here)))
        distance = np.ceil(self._nearest * factors)
        start = here if self._rank is None else self._rank[here]
        there = abs(start + distance.astype(np.int64) * rng.choice([-1, 1], len(here)))
        last = len(self._batch_of) - 1
        there = (last - abs(last - there)).clip(0)  # turned back at both ends
        return np.asarray(there if self._line is None else self._line[there])

    def _excess(self, places: Array, into: Array) -> Array:
        """How far over its allowance each one's set would be, in the batch of the place `into`."""
        keys = self._key(self._batch_of[into], self.sets[places])
        held = np.searchsorted(self._keys, keys, "right") - np.searchsorted(self._keys, keys)
        return np.asarray(held + 1 - self.allowed(places))

    def _choose(self, here: Array, there: Array) -> tuple[Array, Array]:
        """For each member, the allowed offer that adds least padding. No place is used twice."""
        batch_of = self._batch_of
        cost = self._cost
        indices = self.batches.indices
        fine = self._bucket[batch_of[here]] == self._bucket[batch_of[there]]
        fine &= self.sets[here] != self.sets[there]
        for one, other in ((here, there), (there, here)):
            fine &= self._excess(one, other) <= 0
            if not cost.is_sum and not isinstance(cost.caps, int):
                fine &= cost.caps[indices[one]] >= self._sizes[batch_of[other]]
        here = here[fine]
        there = there[fine]
        mine, theirs = (cost.table[indices[places]].astype(float) for places in (here, there))
        added = (mine - self._longest[batch_of[there]]).clip(0)
        added += (theirs - self._longest[batch_of[here]]).clip(0)
        order = np.lexsort((abs(mine - theirs).sum(axis=1), added.sum(axis=1), here))
        best = order[np.unique(here[order], return_index=True)[1]]
        here = here[best]
        there = there[best]
        free = (place_among_equals(there) == 0) & ~np.isin(there, here)
        return here[free], there[free]

    def _trade(self, here: Array, there: Array) -> int:
        """Make those trades that are allowed together, and count them."""
        indices = self.batches.indices
        cost = self._cost
        moving = np.concatenate([here, there])
        into = np.concatenate([there, here])
        arriving = place_among_equals(self._key(self._batch_of[into], self.sets[moving]))
        fine = self._excess(moving, into) + arriving <= 0
        touched, which = np.unique(self._batch_of[into], return_inverse=True)
        if cost.is_sum:
            room = cost.budget - cost.of_batches(self.batches.take(touched))
            added = cost.of_samples(indices[moving]) - cost.of_samples(indices[into])
            fine &= running_sums(np.maximum(added, 0), which) <= room[which]
        fine = np.tile(fine.reshape(2, -1).all(axis=0), 2)
        for values in [indices] if self.sets is indices else [indices, self.sets]:
            values[into[fine]] = values[moving[fine]]
        np.maximum.at(self._longest, self._batch_of[into], cost.table[indices[into]])
        places = self.batches.places_of(touched)
        self._keys[places] = np.sort(self._key(self._batch_of[places], self.sets[places]))
        return int(fine.sum()) // 2
