"""The first samples of a source, by which processes find out whether they read the same ones."""

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any

from torch import nn

from seqbatch._base.random_state import random_state, seeded
from seqbatch._loading.duplicates import digest_of
from seqbatch._loading.streams.source import Source

UNSTEADY = 0  # in place of a digest, where the samples change at random

_SAMPLES = 64
_TELLING = 8  # lengths that must agree before it is no coincidence


class Look:
    """It reads nothing until it is asked. What it takes from `samples`, it puts in `held`."""

    def __init__(self, source: Source, samples: Iterator[Any], held: deque[Any]) -> None:
        self._source = source
        self._samples = samples
        self._held = held
        self._has_drawn = False  # from a global generator

    @cached_property
    def _first(self) -> list[tuple[Any, int]]:
        """Each sample's length and digest."""
        if self._source.has_index:
            return self._seeded_look()
        before = random_state(nn.Module())
        self._held.extend(islice(self._samples, _SAMPLES))
        self._has_drawn = random_state(nn.Module()) != before
        return self._describe(self._held)

    @property
    def lengths(self) -> int:
        size = len(self._source.iterable) if self._source.has_index else None
        return digest_of(repr([size, *(length for length, _ in self._first)]))

    @property
    def contents(self) -> int:
        return digest_of(repr([self.lengths, self._first]))

    @property
    def is_telling(self) -> bool:
        """Samples that are all alike may be so across shards too, and prove nothing."""
        return len(self._first) == 1 or len(set(self._first)) > 1

    @property
    def has_telling_lengths(self) -> bool:
        return len(self._first) >= _TELLING and len({length for length, _ in self._first}) > 1

    def again(self) -> int:
        """The contents under a seed that all processes share, or `UNSTEADY`."""
        if isinstance(self._source.iterable, Iterator):  # it cannot be read again
            return UNSTEADY if self._has_drawn else self.contents
        one = self._seeded_look()
        return digest_of(repr(one)) if one == self._seeded_look() else UNSTEADY

    def _seeded_look(self) -> list[tuple[Any, int]]:
        source = self._source
        if not source.has_index:  # a copy, so that its own position stays where it is
            source = Source(copy.copy(source.iterable), source.measurer, source.is_capped)
        with seeded(0):
            return self._describe(islice(source.samples(), _SAMPLES))

    def _describe(self, samples: Iterable[Any]) -> list[tuple[Any, int]]:
        found = []
        for sample in samples:
            length = None
            with suppress(Exception):  # the process that owns a bad sample reports it
                length = self._source.measurer(sample, "")
            found.append((length, digest_of(sample, is_quick=True)))
        return found
