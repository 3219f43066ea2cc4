"""Checks of single arguments, with the messages that users see, and the type of an array."""

import math
import numbers
import operator
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]  # whatever it holds


def require_int(name: str, value: Any, *, least: int | None = 1) -> int:
    """Return `value` as an int, refusing bools, fractions and anything under `least`."""
    rule = "a whole number" if least is None else f"a whole number of at least {least}"
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be {rule}, but is {reprlib.repr(value)}.")
    number = operator.index(value)
    if least is not None and number < least:
        raise ValueError(f"{name} must be {rule}, but is {number}.")
    return number


def optional_int(name: str, value: Any, *, least: int | None = 1) -> int | None:
    return None if value is None else require_int(name, value, least=least)


def require_positive(name: str, value: Any) -> float:
    """Return a finite number above zero. An integer stays one, so that it stays exact."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number above 0, but is {reprlib.repr(value)}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, but is {value}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def require_bool(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, but is {reprlib.repr(value)}.")
    return bool(value)


def require_choice(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{name} must be one of {listed}, but is {reprlib.repr(value)}.")
    return value
