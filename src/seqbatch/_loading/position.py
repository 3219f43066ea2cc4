"""Where a loader is among its epochs. The samplers, streams and loops all move by these rules."""

from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar


@dataclass(frozen=True)
class Place:
    """A saved place in an epoch. Each kind of loader adds what it needs to go on from there."""

    epoch: int
    finished: bool = False


Saved = TypeVar("Saved", bound=Place)


@dataclass(frozen=True)
class Position(Generic[Saved]):
    epoch: int = 0  # last begun, set or resumed
    has_begun: bool = False  # so the next pass belongs to the next epoch
    resumed: Saved | None = None  # until it is used up, or another epoch comes

    @classmethod
    def resuming(cls, place: Saved) -> "Position[Saved]":
        """A finished epoch resumes at the next. Setting it again gives a pass with nothing left."""
        return cls(place.epoch + 1 if place.finished else place.epoch, resumed=place)

    @property
    def next_epoch(self) -> int:
        """The epoch of the next pass."""
        return self.epoch + 1 if self.has_begun else self.epoch

    @property
    def next_place(self) -> Saved | None:
        """Where the next pass begins, or None for the start of its epoch."""
        return self._place_in(self.next_epoch)

    def set_epoch(self, epoch: int) -> "Position[Saved]":
        """The resumed place's own epoch keeps it. Another is an error until its pass has begun."""
        place = self._place_in(epoch)
        unused = None if place or self.has_begun else self.resumed
        if unused and not (unused.finished and epoch > unused.epoch):
            raise ValueError(
                f"set_epoch({epoch}) would discard the position that was just resumed in epoch "
                f"{self.epoch}, and so lose or repeat samples. Start your loop at that epoch, as "
                "in range(sampler.epoch, epochs). To begin another epoch, do not load the state."
            )
        return Position(epoch, resumed=place)

    def begin(self) -> "Position[Saved]":
        """The next pass begins. It may be only a look at one batch, so it keeps its place."""
        return Position(self.next_epoch, has_begun=True, resumed=self.next_place)

    def use_up(self) -> "Position[Saved]":
        """From now on, setting the resumed place's epoch gives the whole of that epoch."""
        return replace(self, resumed=None)

    def _place_in(self, epoch: int) -> Saved | None:
        return self.resumed if self.resumed and self.resumed.epoch == epoch else None


def has_state(source: Any) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def pass_on_epoch(source: Any, epoch: int) -> None:
    if hasattr(source, "set_epoch"):
        source.set_epoch(epoch)
