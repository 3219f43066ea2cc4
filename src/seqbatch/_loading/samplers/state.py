"""The stored form of a sampler's position. docs/formats.md describes the fields."""

import base64
import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array
from seqbatch._base.states import check_fields, check_version, checksum, damaged
from seqbatch._loading.position import Place

FORMAT_VERSION = 2  # which added weights
FIRST_PLANNER = "drawn"  # of a state that names none
_BLOCK = 1 << 16


@dataclass(frozen=True)
class SamplerPlace(Place):
    """The arrays say how often each sample is done, and None is never."""

    steps: int = 0  # into the plan of the samples that `before` leaves
    before: Array | None = None  # done when that plan was made
    done: Array | None = None  # done now, on all ranks


@dataclass(frozen=True)
class Identity:
    """What a state must have been saved for."""

    lengths: dict[str, Any]
    weights: dict[str, Any] | None
    planner: str

    def planner_name(self) -> dict[str, str]:
        return {} if self.planner == FIRST_PLANNER else {"planner": self.planner}

    def header(self) -> dict[str, Any]:
        header = {"format_version": FORMAT_VERSION, "lengths": dict(self.lengths)}
        return header if self.weights is None else {**header, "weights": dict(self.weights)}

    def read_done(self, text: str) -> Array | None:
        if not text:
            return None
        samples = self.lengths["samples"]
        try:
            data = base64.b64decode(text, validate=True)
            if self.weights is not None:
                data = zlib.decompressobj().decompress(data, 5 * samples)
        except (ValueError, zlib.error):
            raise damaged("its record of samples cannot be decoded") from None
        if self.weights is None and len(data) == -(-samples // 8):
            return np.unpackbits(np.frombuffer(data, np.uint8), count=samples).view(bool)
        if self.weights is not None and len(data) in (samples, 2 * samples, 4 * samples):
            return np.frombuffer(data, f"<u{len(data) // samples}").astype(np.int32)
        raise damaged("its record of samples has the wrong size")


def write_done(done: Array | None) -> str:
    if done is None:
        return ""
    if done.dtype == bool:
        return base64.b64encode(np.packbits(done).data).decode()
    narrow = done.astype(np.min_scalar_type(done.max()).newbyteorder("<"))
    return base64.b64encode(zlib.compress(narrow.data, 1)).decode()


def describe_lengths(lengths: Array) -> dict[str, Any]:
    """What identifies the data, whatever dtype its lengths came in."""
    digest = hashlib.sha256()
    for start in range(0, len(lengths), _BLOCK):
        digest.update(np.ascontiguousarray(lengths[start : start + _BLOCK], "<f8").data)
    return {
        "samples": len(lengths),
        "columns": lengths.shape[1],
        "longest": f"{float(lengths.max()):g}",
        "sha256": digest.hexdigest()[:32],
    }


def write_place(place: SamplerPlace, identity: Identity) -> dict[str, Any]:
    masks = {"before": write_done(place.before), "done": write_done(place.done)}
    state = identity.header() | vars(place) | masks
    return {**state, "checksum": checksum(state), **identity.planner_name()}


def read_place(state: Any, identity: Identity) -> SamplerPlace:
    check_header(state, identity)
    fields = {"epoch": int, "steps": int, "finished": bool, "before": str, "done": str}
    check_fields(state, {**fields, "checksum": int})
    covered = identity.header() | {name: state[name] for name in ("format_version", *fields)}
    if state["checksum"] != checksum(covered):
        raise damaged("its checksum does not match its contents")
    before, done = (identity.read_done(state[name]) for name in ("before", "done"))
    return SamplerPlace(state["epoch"], state["finished"], state["steps"], before, done)


def check_header(state: Any, identity: Identity) -> None:
    check_version(state, FORMAT_VERSION, saved_by="state_after")
    names = ("lengths", "weights") if "weights" in state else ("lengths",)
    check_fields(state, dict.fromkeys(names, Mapping))
    for name, fix in [("lengths", "data in the same order"), ("weights", "weights and epoch_size")]:
        saved = dict(state[name]) if name in names else None
        own = getattr(identity, name)
        if saved != own:
            raise ValueError(
                f"The state is for other {name}.\n  state:   {saved}\n  sampler: {own}\nResume "
                f"with the same {fix}, or start a new epoch with set_epoch."
            )
