"""One pass over a source, and the marks and snapshots from which it can be read again."""

import base64
import json
import math
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._loading.position import has_state
from seqbatch._loading.streams.share import Sharing
from seqbatch._loading.streams.source import EpochStart, Source, extend_checksum
from seqbatch._samples.scan.measure import Length

# A source's state may lie, and only the lengths that follow it can show that. They do once they
# have changed this often from one sample to the next.
_TELLING = 24
_MOST_UNSUMMED = 10_000


@dataclass(frozen=True)
class Mark:
    """A place between two samples. The default is the epoch's start."""

    samples: int = 0  # read before it
    checksum: int = 0  # of their lengths
    state: str | None = None  # the source's


@dataclass(frozen=True)
class Snapshot:
    """What a pass needs to go on between two rounds. It only names the buffer's samples."""

    batches: int  # given before it
    released: int  # a checksum of which samples those held
    samples: int  # read before it
    held: Array  # the places of those that are in the buffer, rising
    random: dict[str, Any]  # the generator's state
    mark: Mark  # at or before the oldest that is held
    start: EpochStart | None

    def to_text(self) -> str:
        """A bit for each sample says whether it is held, from the newest back to the oldest."""
        ages = self.samples - 1 - self.held
        bits = np.zeros(ages.max(initial=-1) + 1, bool)
        bits[ages] = True
        fields = {
            **vars(self),
            "held": base64.b64encode(np.packbits(bits).data).decode(),
            "mark": asdict(self.mark),
            "start": self.start and asdict(self.start),
        }
        return json.dumps(fields, separators=(",", ":"))

    @classmethod
    def from_text(cls, text: str) -> "Snapshot":
        fields = json.loads(text)
        bits = np.unpackbits(np.frombuffer(base64.b64decode(fields["held"]), np.uint8))
        fields["held"] = (fields["samples"] - 1 - np.flatnonzero(bits))[::-1]
        fields["mark"] = Mark(**fields["mark"])
        fields["start"] = fields["start"] and EpochStart(**fields["start"])
        return cls(**fields)


class Reader:
    def __init__(
        self,
        source: Source,
        sharing: Sharing,
        epoch: int,
        spacing: int,
        mark: Mark,
        start: EpochStart | None,
    ) -> None:
        """It goes on from `mark`, and leaves another about every `spacing` samples."""
        self._source = source
        self._sharing = sharing
        self._epoch = epoch
        self._spacing = spacing
        self.count = mark.samples
        self.start = start  # known from the first mark on
        self._checksum = mark.checksum
        self._unsummed: list[Length] = []
        self._previous: Length | None = None
        self._changes = 0
        self._marks = [(mark, 0)]  # each with the changes before it
        self._next_mark = 0 if has_state(source.iterable) else math.inf
        self._state_at_start: str | None = None
        if start is not None and mark.state is not None:
            source.jump(mark.state, start, sharing.samples)
        else:
            source.prepare(epoch)
            self._state_at_start = source.state()
        self.samples = map(self._note, source.measured(self.count, sharing.samples))

    @property
    def checksum(self) -> int:
        """The CRC-32 of all the epoch's lengths so far."""
        self._sum_up()
        return self._checksum

    def mark_before(self, place: int) -> Mark:
        """The latest that can be trusted, up to that sample. Earlier ones are forgotten."""
        while len(self._marks) > 1:
            mark, changes = self._marks[1]
            if mark.samples > place or self._changes - changes < _TELLING:
                break
            del self._marks[0]
        return self._marks[0][0]

    def _note(self, measured: tuple[int, Any, Length]) -> tuple[int, Any, Length]:
        place, _, length = measured
        self.count = place + 1
        if length != self._previous:
            self._changes += 1
            self._previous = length
        self._unsummed.append(length)
        if len(self._unsummed) == _MOST_UNSUMMED:
            self._sum_up()
        if self.count >= self._next_mark and self._changes - self._marks[-1][1] >= _TELLING:
            self._leave_mark()
        return measured

    def _sum_up(self) -> None:
        self._checksum = extend_checksum(self._checksum, self._unsummed)
        self._unsummed.clear()

    def _leave_mark(self) -> None:
        if self._sharing.is_ahead:
            return
        state = self._source.state()
        if state is None:
            self._next_mark = math.inf
            return
        self._next_mark = self.count + self._spacing
        self._marks.append((Mark(self.count, self.checksum, state), self._changes))
        if self.start is None:
            self.start = EpochStart(self._epoch, self._state_at_start, self.count, self.checksum)
