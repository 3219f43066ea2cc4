"""A source's own state as JSON text, so that a stream's state stays plain whatever is in it."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_KIND = "$"  # the key under which a value that JSON lacks names its type


def to_text(state: Any) -> str:
    """Raises TypeError for anything but numbers, strings, bytes, arrays and containers of them."""
    return json.dumps(_tagged(state), separators=(",", ":"))


def from_text(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def _tagged(value: Any) -> Any:
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and key != _KIND for key in value):
            return {key: _tagged(item) for key, item in value.items()}
        return {_KIND: "dict", "value": _tagged(list(value.items()))}
    if isinstance(value, tuple | set | bytes):
        return {_KIND: type(value).__name__, "value": _tagged(list(value))}
    if isinstance(value, torch.Tensor):
        return {_KIND: "tensor", "value": _tagged(value.numpy(force=True))}
    if isinstance(value, np.ndarray):
        return {_KIND: "array", "value": value.tolist(), "dtype": value.dtype.str}
    return value.item() if isinstance(value, np.generic) else value


def _untagged(fields: dict[str, Any]) -> Any:
    if _KIND not in fields:
        return fields
    if fields[_KIND] == "array":
        return np.array(fields["value"], fields["dtype"])
    makers: dict[str, Any] = {"dict": dict, "set": set, "bytes": bytes, "tensor": torch.from_numpy}
    return makers.get(fields[_KIND], tuple)(fields["value"])
