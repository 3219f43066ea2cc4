"""All that `min_batch_size` asks of a plan. With a size of 1, it asks nothing."""

from dataclasses import dataclass

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.messages import counted, first_few, warn
from seqbatch._plan.batches import Batches, place_among_equals


@dataclass(frozen=True)
class Minimum:
    size: int
    may_drop: bool  # under `drop_last`, samples that have no place in such a batch are left out
    buckets: Array | None  # each sample's, under `boundaries`. No batch spans two.

    @property
    def applies(self) -> bool:
        return self.size > 1

    def bucket_of(self, indices: Array) -> Array:
        return np.zeros(len(indices), np.int8) if self.buckets is None else self.buckets[indices]

    def bucket_of_batches(self, batches: Batches) -> Array:
        return self.bucket_of(batches.indices[batches.edges[:-1]])

    def with_room_for_others(self, caps: Array | int, wanted: Array | None) -> Array | None:
        """Of the `wanted` samples, those that `max_tokens` lets into a batch of this size."""
        if isinstance(caps, int):
            return wanted
        fits = caps >= self.size
        cramped = np.flatnonzero(~fits if wanted is None else wanted & ~fits)
        if not len(cramped):
            return wanted
        cause = (
            f"max_tokens leaves no room for a batch of min_batch_size={self.size} around "
            f"{counted(len(cramped), 'sample')}: {first_few(cramped)}."
        )
        if not self.may_drop:
            raise ValueError(
                f"{cause} Raise max_tokens, or pass drop_last=True to leave those out."
            )
        warn(f"{cause} Such samples are left out of every epoch.")
        return fits if wanted is None else wanted & fits

    def most_batches(self, in_buckets: Array) -> int:
        """The most batches of this size that so many draws in each bucket can fill."""
        return int((in_buckets // self.size).sum())

    def can_fill(self, batches: Batches) -> bool:
        """Whether each bucket has enough draws for its batches."""
        return not self.applies or bool((self._room(batches) >= 0).all())

    def may_split(self, batches: Batches, candidates: Array) -> Array:
        """The first of these batches in each bucket, as far as it has draws for more."""
        if not self.applies:
            return candidates
        earlier = place_among_equals(self.bucket_of_batches(batches)[candidates])
        return np.asarray(candidates[earlier < self._room(batches)[candidates]])

    def drop_to(self, batches: Batches, count: int) -> Batches:
        """Leave out the smallest, until the rest can be filled and are at most `count`."""
        order = np.argsort(batches.sizes, kind="stable")
        smaller = place_among_equals(self.bucket_of_batches(batches)[order])
        kept = order[smaller >= -self._room(batches)[order]]
        return batches.take(np.sort(kept[max(len(kept) - count, 0) :]))

    def without_unfillable(self, batches: Batches) -> Batches:
        return self.drop_to(batches, len(batches)) if self.applies and self.may_drop else batches

    def top_up(self, batches: Batches) -> Batches:
        """Move edges until each batch has this size. The caps allow any samples that many."""
        if batches.sizes.min(initial=self.size) >= self.size:
            return batches
        falling = -self.bucket_of_batches(batches)
        batches = batches.take(np.argsort(falling, kind="stable"))
        falling = np.sort(falling)
        # Every batch is large enough exactly when `edges[i] - i * size` never falls.
        owed = self.size * np.arange(len(batches) + 1)
        slack = batches.edges - owed
        slack[:-1] = np.minimum(slack[:-1], slack[np.searchsorted(falling, falling, "right")])
        return Batches(batches.indices, np.maximum.accumulate(slack) + owed)

    def require_enough(
        self, in_buckets: Array, fewest: Batches, world_size: int, is_weighted: bool
    ) -> None:
        """Raise unless so many draws in each bucket can fill the `fewest` batches, on all ranks."""
        batches = np.bincount(self.bucket_of_batches(fewest), minlength=len(in_buckets))
        are_short = in_buckets < batches * self.size
        on_all_ranks = -(-len(fewest) // world_size) * world_size
        if are_short.any():
            bucket = int(are_short.argmax())
            samples = counted(in_buckets[bucket], "sample")
            fix = "raise the caps"
            if self.buckets is not None:
                samples = f"{'as few as ' if is_weighted else ''}{samples}"
                samples += f" in bucket {bucket} of boundaries"
                fix = "move the boundaries"
            needed = batches[bucket]
        elif on_all_ranks > self.most_batches(in_buckets):
            samples = f"{counted(in_buckets.sum(), 'sample')} on {world_size} ranks"
            needed = on_all_ranks
            fix = "use fewer ranks"
        else:
            return
        raise ValueError(
            f"{samples} must go into {counted(needed, 'batch', 'es')}, so one would fall below "
            f"min_batch_size={self.size}. Lower min_batch_size, {fix}, or pass drop_last=True to "
            "leave such samples out."
        )

    def _room(self, batches: Batches) -> Array:
        """For each batch, how many more of this size its bucket could fill."""
        buckets = self.bucket_of_batches(batches)
        most = np.bincount(buckets, batches.sizes) // self.size
        return np.asarray((most - np.bincount(buckets))[buckets])
