"""The stored form of a stream's position. docs/formats.md describes the fields."""

import zlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from seqbatch._base.states import check_fields, check_version, checksum, damaged
from seqbatch._loading.position import Place

FORMAT_VERSION = 3
_FIRST_PLANNER = "buckets-64"  # of a state that names none
_ADDED_IN_EACH_FORMAT = (
    ("epoch", "batches", "finished", "read", "worker", "workers"),
    ("released", "snapshot"),
    ("share",),
)


class Identity(NamedTuple):
    """What decides the batches, given the lengths."""

    planner: str
    settings: str


class Share(NamedTuple):
    """How a pass divides its source."""

    rank: int
    world_size: int
    splits_ranks: bool = False
    splits_workers: bool = False

    def part(self, worker: int, workers: int) -> tuple[int, int]:
        """This process's first sample, and the distance to its next."""
        rank, ranks = (self.rank, self.world_size) if self.splits_ranks else (0, 1)
        return (rank + worker * ranks, ranks * workers) if self.splits_workers else (rank, ranks)


@dataclass(frozen=True)
class StreamPlace(Place):
    batches: int = 0  # given so far
    read: int | None = 0  # a CRC-32 of the lengths read so far; None where it was not recorded
    worker: int = 0
    workers: int = 1
    released: int | None = None  # the same, of which samples went into each batch
    snapshot: str = ""  # the latest before these batches; without one, the epoch's start
    share: list[Any] | None = None  # a `Share`'s values, once the pass has read a sample


class Progress:
    """A pass's place, apart from its iterator, so that the stream can know it and be pickled.

    Within a round only `batches` changes, so a state at each step costs next to nothing.
    """

    def __init__(self, place: StreamPlace) -> None:
        self.move_to(place)

    def move_to(self, place: StreamPlace) -> None:
        self._place = place
        self._written: dict[str, Any] | None = None
        self.batches = place.batches
        self.finished = place.finished

    @property
    def place(self) -> StreamPlace:
        return replace(self._place, batches=self.batches)

    def state(self, identity: Identity) -> dict[str, Any]:
        if self._written is None:
            fields = {"format_version": FORMAT_VERSION, **identity._asdict(), **vars(self._place)}
            del fields["batches"]
            self._written = {**fields, "checksum": checksum(fields)}
        state = self._written.copy()
        state["batches"] = self.batches
        state["checksum"] = _with_batches(state["checksum"], self.batches)
        return state


def _with_batches(checksum_of_rest: int, batches: int) -> int:
    return zlib.crc32(b"%d" % batches, checksum_of_rest)


def read_place(state: Any, identity: Identity) -> StreamPlace:
    check_version(state, FORMAT_VERSION)
    is_first = state["format_version"] == 1
    names = sum(_ADDED_IN_EACH_FORMAT[: state["format_version"]], ())
    header = ("format_version", "settings") if is_first else ("format_version", *Identity._fields)
    check_fields(state, {**dict.fromkeys(names + header, object), "batches": int, "checksum": int})
    covered = {name: state[name] for name in names + header}
    if is_first:
        expected = checksum(covered)
    else:
        batches = covered.pop("batches")
        expected = _with_batches(checksum(covered), batches)
    if state["checksum"] != expected:
        raise damaged("its checksum does not match its contents")
    place = StreamPlace(**{name: state[name] for name in names})
    if place.batches and not place.finished:
        _require_same(Identity(covered.get("planner", _FIRST_PLANNER), state["settings"]), identity)
    return place


def _require_same(saved: Identity, own: Identity) -> None:
    if saved.planner != own.planner:
        raise ValueError(
            f"The state is from the planner {saved.planner}, and this stream has {own.planner}. "
            "Resume with the same class and release, or start a new epoch with set_epoch."
        )
    # Under "error", no sample so far was over the cap, so "alone" gives the same batches.
    if own.settings not in (saved.settings, saved.settings.replace("=error", "=alone")):
        raise ValueError(
            f"The state is for a stream with {saved.settings}, but this one has {own.settings}. "
            "Resume with the same arguments, or start a new epoch with set_epoch."
        )
