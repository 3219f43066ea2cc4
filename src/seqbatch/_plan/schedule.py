"""From drawn batches to epochs: a constant number of steps, dealt to ranks by cost."""

import math
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.random import Generator

from seqbatch._messages import counted, warn
from seqbatch._plan.batches import Batches
from seqbatch._plan.lengths import Array
from seqbatch._plan.options import Options
from seqbatch._plan.result import BatchPlan
from seqbatch._plan.stragglers import even_out

_TRIAL_SAMPLES = 400_000  # trial epochs stop after about this many samples
_REDRAWS = (1, 1, 1, 1.25, 1.6, 2.5)  # the tightness of each attempt to fit an epoch into `len`
# The golden ratio of a turn, in units of 2**-32, gives nearby epochs phases that are far apart.
_GOLDEN_TURN = 0x9E3779B9
_NOTHING = Batches(np.zeros(0, np.int32), np.zeros(1, np.int64))


class Batcher(Protocol):
    lengths: Array
    eligible: Array | None  # None: every sample
    steady: bool  # every draw has the same number of batches

    def draw(
        self, rng: Generator, phase: float, keep: Array | None = None, tightness: float = 1
    ) -> Batches: ...

    def costs(self, batches: Batches) -> Array: ...


@dataclass(frozen=True)
class Epoch:
    """All ranks' work: at step `s`, rank `r` takes batch `table[s, r]`."""

    batches: Batches
    table: Array

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def digest(self) -> int:
        digest = 0
        for part in (self.batches.indices, self.batches.edges, self.table):
            digest = zlib.crc32(np.ascontiguousarray(part, "<i4").data, digest)
        return digest

    def samples_before(self, step: int) -> Array:
        chosen = np.zeros(len(self.batches), bool)
        chosen[self.table[:step]] = True
        samples: Array = self.batches.indices[np.repeat(chosen, self.batches.sizes)]
        return samples


@dataclass(frozen=True)
class _Draw:
    """The arguments that reproduce one draw."""

    epoch: int
    attempt: int = 0
    tightness: float = 1


class Schedule:
    """Every epoch of one batcher on `world_size` ranks, as a function of the epoch's number."""

    def __init__(self, batcher: Batcher, options: Options, world_size: int) -> None:
        self.world_size = world_size
        self._batcher, self._options = batcher, options
        eligible = batcher.eligible
        self._samples = len(batcher.lengths) if eligible is None else int(eligible.sum())
        self._samples -= self._to_drop(self._samples)
        self._spare: Batches | None = None  # epoch 0, if a trial has drawn it already
        self._latest: dict[int, Epoch] = {}

    def __len__(self) -> int:
        return self._quota[0] // self.world_size

    def epoch(self, number: int, done: Array | None = None) -> Epoch:
        """A whole epoch, or the samples of one that the mask `done` leaves."""
        number = number if self._options.shuffle else 0
        if done is not None:
            return self._deal(number, *self._remainder(number, done))
        if number not in self._latest:
            self._latest.clear()
            self._latest[number] = self._deal(number, self._quota[0], self._fitting_draw(number))
        return self._latest[number]

    def plan(self, number: int, rank: int) -> BatchPlan:
        epoch = self.epoch(number)
        batches, lengths = epoch.batches.take(epoch.table[:, rank]), self._batcher.lengths
        sort = self._options.sort_within_batch
        return BatchPlan(batches.longest_first(lengths) if sort else batches, lengths)

    def _stream(self, *key: int) -> Generator:
        return np.random.default_rng(np.random.SeedSequence(self._options.seed, spawn_key=key))

    def _to_drop(self, samples: int) -> int:
        full_step = (self._options.batch_size or 1) * self.world_size
        return samples % full_step if self._options.drop_last else 0

    def _whole_steps(self, count: int) -> int:
        return -(-count // self.world_size) * self.world_size

    def _draw(self, draw: _Draw, done: Array | None = None) -> Batches:
        rng = self._stream(draw.epoch, draw.attempt)
        keep = self._batcher.eligible
        if done is not None:
            keep = ~done if keep is None else keep & ~done
        samples = len(self._batcher.lengths) if keep is None else int(keep.sum())
        dropped = self._to_drop(samples)
        if dropped == samples:
            return _NOTHING
        if dropped:
            keep = np.ones(samples, bool) if keep is None else keep.copy()
            keep[np.flatnonzero(keep)[rng.choice(samples, dropped, replace=False)]] = False
        turns = (draw.epoch + draw.attempt) * _GOLDEN_TURN % 2**32
        phase = (self._stream().random() + turns / 2**32) % 1
        return self._batcher.draw(rng, phase, keep, draw.tightness)

    @cached_property
    def _quota(self) -> tuple[int, _Draw]:
        """The number of batches in every epoch, and a draw that is known to fit in it."""
        trials = (
            1 if self._batcher.steady else min(max(_TRIAL_SAMPLES // (self._samples + 1), 1), 8)
        )
        self._spare = self._draw(_Draw(0))
        counts = [len(self._spare), *(len(self._draw(_Draw(n))) for n in range(1, trials))]
        count, known = sorted(counts)[trials * 2 // 3], _Draw(counts.index(min(counts)))
        if trials < 4 and not self._batcher.steady:
            count += math.ceil(math.sqrt(count) / 4)  # too few trials to show the spread
        count = self._whole_steps(count)
        if count > self._samples and not self._batcher.steady:
            # Samples would have to repeat: a tighter plan may avoid that.
            tightest = _Draw(0, tightness=math.inf)
            fewest = len(self._draw(tightest))
            known = tightest if fewest < min(counts) else known
            no_repeats = self._samples // self.world_size * self.world_size
            count = max(no_repeats, self._whole_steps(min(fewest, *counts)))
        if count == 0 and self._options.drop_last:
            warn(
                "drop_last=True leaves no batch, as there are fewer samples than batch_size × "
                "world size. Lower batch_size, or leave drop_last out."
            )
        self._warn_of_repeats(count, self._samples, "in each epoch")
        return count, known

    def _fitting_draw(self, number: int) -> Batches:
        count, known = self._quota
        spare, self._spare = self._spare, None
        for attempt, tightness in enumerate(_REDRAWS):
            if spare is not None and number == attempt == 0:
                batches = spare
            else:
                batches = self._draw(_Draw(number, attempt, tightness))
            if len(batches) <= count:
                return batches
        batches = self._draw(_Draw(number, tightness=math.inf))
        return batches if len(batches) <= count else self._draw(known)

    def _remainder(self, number: int, done: Array) -> tuple[int, Batches]:
        batches = self._draw(_Draw(number), done)
        if self._whole_steps(len(batches)) > len(batches.indices):
            batches = min(batches, self._draw(_Draw(number, tightness=math.inf), done), key=len)
        count = self._whole_steps(len(batches))
        self._warn_of_repeats(count, len(batches.indices), "in the rest of this epoch")
        return count, batches

    def _warn_of_repeats(self, count: int, samples: int, when: str) -> None:
        if count > samples:
            warn(
                f"{counted(samples, 'sample')} cannot fill equal numbers of batches on "
                f"{self.world_size} ranks, so {counted(count - samples, 'sample')} will be "
                f"repeated {when}. Allow larger batches, or use fewer ranks."
            )

    def _spread(self, batches: Batches, count: int, rng: Generator) -> Batches:
        """Split the costliest batches until there are `count`, or else repeat samples."""
        samples = len(batches.indices)
        if count > samples:
            repeats = np.resize(rng.permutation(batches.indices), count - samples)
            return Batches(np.concatenate([batches.indices, repeats]), np.arange(count + 1))
        while len(batches) < count:
            divisible = np.flatnonzero(batches.sizes > 1)
            costliest = np.argsort(-self._batcher.costs(batches)[divisible], kind="stable")
            batches = batches.split(
                divisible[costliest[: count - len(batches)]], self._batcher.lengths
            )
        return batches

    def _deal(self, number: int, count: int, batches: Batches) -> Epoch:
        rng = self._stream(number)
        batches = self._spread(batches, count, rng)
        options = self._options
        if not options.shuffle:
            return Epoch(batches, np.arange(len(batches)).reshape(-1, self.world_size))
        # max_tokens evens out costs by itself, and the other two allow no new cuts.
        free = not (options.max_tokens or options.boundaries or options.drop_last)
        if free and options.batch_size and self.world_size > 1 and count:
            batches = even_out(batches, self._batcher.lengths, self.world_size, options.batch_size)
            batches = self._spread(batches, count, rng)
        order = rng.permutation(len(batches))
        if self.world_size == 1:
            return Epoch(batches, order.reshape(-1, 1))
        # A step lasts as long as its costliest batch, so batches of like cost go together.
        order = order[np.argsort(self._batcher.costs(batches)[order], kind="stable")]
        table = rng.permuted(order.reshape(-1, self.world_size), axis=1)
        return Epoch(batches, table[rng.permutation(len(table))])
