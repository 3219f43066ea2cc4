"""Check a stored state before it is used."""

import json
import zlib
from collections.abc import Mapping
from typing import Any


def check_version(state: Any, newest: int, saved_by: str = "state_dict") -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"state must be the dict that {saved_by} returned, but is a {type(state).__name__}."
        )
    check_fields(state, {"format_version": int})
    if not 1 <= state["format_version"] <= newest:
        raise ValueError(
            f"The state has format version {state['format_version']}, and this seqbatch reads up "
            f"to version {newest}. If a newer release wrote it, upgrade seqbatch."
        )


def check_fields(state: Mapping[str, Any], types: Mapping[str, type]) -> None:
    for name, expected in types.items():
        if name not in state:
            raise damaged(f"it has no {name!r}")
        value = state[name]
        if not isinstance(value, expected) or (isinstance(value, int) and value < 0):
            raise damaged(f"its {name!r} is {value!r:.40}")


def checksum(state: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(state, sort_keys=True).encode())


def damaged(reason: str) -> ValueError:
    return ValueError(
        f"The state is damaged: {reason}. Pass the saved dict unchanged, or use an "
        "earlier checkpoint."
    )
