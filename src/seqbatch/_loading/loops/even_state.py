"""The stored form of the position of `even_steps`. docs/formats.md describes the fields."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from seqbatch._base.messages import counted
from seqbatch._base.states import check_fields, check_version, damaged

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Place:
    """One rank's position in a pass."""

    loader: Any  # its state
    rereads: bool = False  # the loader's next batch has been given already
    has_ended: bool = False  # the pass, on all ranks
    has_run_out: bool = False  # at that end, this loader too


class History:
    """The places after a pass's last few steps, for a loop that reads `prefetched` ahead."""

    def __init__(self, prefetched: int) -> None:
        self._places: deque[Place] = deque(maxlen=prefetched + 1)
        self._ended_epoch: int | None = None

    def begin(self, place: Place) -> None:
        self._places.clear()
        self.add(place)

    def add(self, place: Place) -> None:
        self._places.append(place)

    def end(self, place: Place, epoch: int | None) -> None:
        """Record the end of the pass. Finding it counts as reading one step ahead."""
        self._places[-1] = place
        self.add(place)
        self._ended_epoch = epoch

    def place(self) -> Place | None:
        return self._places[0] if self._places else None

    def epoch(self, last_set: int | None) -> int | None:
        """After a pass's end, the next one's may have been set."""
        return self._ended_epoch if self._places and self._places[-1].has_ended else last_set


def write_state(places: list[Place], epoch: int | None) -> dict[str, Any]:
    ranks = [dict(vars(place)) for place in places]
    return {"format_version": FORMAT_VERSION, "epoch": epoch, "ranks": ranks}


def read_state(state: Any, rank: int, world_size: int) -> tuple[Place, int | None]:
    """This rank's place, and the epoch that was last set."""
    if not isinstance(state, Mapping) or "ranks" not in state:
        raise TypeError(
            "state must be the dict that state_dict of even_steps returned. Give a loader's own "
            "state to that loader."
        )
    check_version(state, FORMAT_VERSION)
    check_fields(state, {"ranks": list, "epoch": object})
    if len(state["ranks"]) != world_size:
        raise ValueError(
            f"The state is for {counted(len(state['ranks']), 'rank')}, and there are now "
            f"{world_size}. Resume on as many, or start a new epoch without it."
        )
    own = state["ranks"][rank]
    if not isinstance(own, Mapping):
        raise damaged(f"it has no place for rank {rank}")
    names = [field.name for field in fields(Place)]
    check_fields(own, {**dict.fromkeys(names, bool), "loader": object})
    return Place(**{name: own[name] for name in names}), state["epoch"]
