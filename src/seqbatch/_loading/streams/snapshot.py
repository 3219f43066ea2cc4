"""What a pass needs to go on between two rounds. It names the buffer's samples, and holds none."""

import base64
import json
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._loading.streams.reader import Mark
from seqbatch._loading.streams.source import EpochStart


@dataclass(frozen=True)
class Snapshot:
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
