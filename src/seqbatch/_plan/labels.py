"""Weights and labels of any kind as checked arrays, and the weights that balance labels."""

import numbers
import reprlib
from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from seqbatch._base.arguments import Array, require_positive
from seqbatch._base.messages import first_few
from seqbatch._plan.arithmetic import PORTABLE
from seqbatch._plan.lengths import as_lengths


def balanced_weights(
    labels: Any,
    shares: Mapping[Any, float] | None = None,
    *,
    temperature: float | None = None,
    lengths: Any = None,
) -> Array:
    """Make the `weights` with which a sampler balances classes or mixes corpora. They sum to 1.

    Args:
        labels: each sample's class, corpus or language. By default, all labels get equal shares.
        shares: a dict of each label's share of an epoch. The shares need not sum to 1.
        temperature: in place of `shares`, gives each label a share in proportion to its size to the
            power 1 / temperature. 1 changes nothing.
        lengths: each sample's length, so that shares and sizes count tokens or seconds.

    Examples:
        >>> balanced_weights(["cat", "dog", "cat"]).tolist()
        [0.25, 0.5, 0.25]
    """
    if shares is not None and temperature is not None:
        raise ValueError("shares and temperature set the same thing. Pass only one of them.")
    codes, names = number_labels("labels", labels)
    amounts = None
    if lengths is not None:
        amounts = as_lengths(lengths).sum(axis=1, dtype=float)
        check_count("labels", codes, len(amounts))
    sizes = np.bincount(codes, amounts).astype(float)
    parts = np.ones(len(names)) if shares is None else _parts(shares, names)
    if temperature is not None:
        exponent = 1 / require_positive("temperature", temperature)
        parts = sizes / (sizes.max() or 1)
        if exponent != 1:  # where rounding would tell equal weights apart
            parts[parts > 0] = PORTABLE.power(parts[parts > 0], exponent)
    if empty := [repr(names[at]) for at in np.flatnonzero((sizes == 0) & (parts > 0))]:
        raise ValueError(
            f"The samples labelled {first_few(empty)} all have length 0, so they cannot fill a "
            "part of an epoch. Remove them, or leave lengths out."
        )
    weights: Array = (parts / np.where(sizes > 0, sizes, 1))[codes]
    if not weights.any():
        raise ValueError("Every label's share is 0. Give at least one label a share and a length.")
    return np.asarray(weights / weights.sum())


def _parts(shares: Any, names: list[Any]) -> Array:
    if not hasattr(shares, "items"):
        raise TypeError(
            f"shares must map each label to its part, like {{{names[0]!r}: 0.7, ...}}, but is a "
            f"{type(shares).__name__}."
        )
    given = {_plain(name): _plain(part) for name, part in shares.items()}
    known = set(names)
    if missing := [repr(name) for name in names if name not in given]:
        raise ValueError(
            f"shares is missing the label {first_few(missing)}. Give every label a share; 0 leaves "
            "one out."
        )
    for name, part in given.items():
        if not (isinstance(part, numbers.Real) and 0 <= float(part) < np.inf):
            raise ValueError(f"shares[{name!r}] must be a number of at least 0, but is {part!r}.")
        if part and name not in known:
            raise ValueError(
                f"shares has {name!r}, but no sample has that label. The labels are "
                f"{first_few([*map(repr, names)])}."
            )
    return np.array([given[name] for name in names], float)


def number_labels(name: str, labels: Any) -> tuple[Array, list[Any]]:
    """Each sample's number among the distinct labels, and those labels."""
    if isinstance(labels, str | bytes | Mapping | Set) or not hasattr(labels, "__iter__"):
        raise TypeError(
            f"{name} must be a list or array with one value for each sample, but is a "
            f"{type(labels).__name__}."
        )
    labels = labels.detach().cpu().numpy() if hasattr(labels, "detach") else labels
    if isinstance(labels, np.ndarray) and labels.ndim == 1 and labels.dtype.kind in "biufSU":
        distinct, codes = np.unique(labels, return_inverse=True)
        names = distinct.tolist()
    else:
        places: dict[Any, int] = {}
        try:
            codes = np.array([places.setdefault(_plain(v), len(places)) for v in labels], int)
        except TypeError as error:
            raise TypeError(
                f"{name} must hold one number or string for each sample ({error})."
            ) from None
        names = list(places)
    if not names:
        raise ValueError(f"{name} is empty. Pass one value for each sample.")
    for code, label in enumerate(names):
        if label is None or (label == label) is not True:  # NaN, or pandas' NA
            raise ValueError(
                f"{name} has {reprlib.repr(label)} for sample {int((codes == code).argmax())}. "
                "Give each such sample a value: one that it shares, or one of its own."
            )
    return codes, names


def _plain(value: Any) -> Any:
    """A tensor of one number is equal to that number, but hashes as itself."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_count(name: str, values: Array, samples: int) -> None:
    if values.shape != (samples,):
        found = f"{len(values):,} entries" if values.ndim == 1 else f"shape {values.shape}"
        raise ValueError(
            f"{name} has {found}, but there are {samples:,} lengths. Pass one for each sample."
        )


def as_weights(weights: Any, samples: int) -> Array:
    """A float64 copy whose largest is 1."""
    weights = weights.detach().cpu().double() if hasattr(weights, "detach") else weights
    try:
        array = np.asarray(weights)
        array = (array if array.dtype.kind in "biufO" else np.array(["?"])).astype(np.float64)
    except (TypeError, ValueError):
        raise TypeError(
            "weights must be a list or array of numbers. To make them from labels, use "
            "seqbatch.balanced_weights(labels)."
        ) from None
    check_count("weights", array, samples)
    largest = array.max()
    if not (array.min() >= 0 and largest < np.inf):
        index = int(np.argmin((array >= 0) & (array < np.inf)))
        raise ValueError(
            f"weights must be finite and not negative, but sample {index} has {array[index]}."
        )
    if largest == 0:
        raise ValueError("weights are all zero, so no sample could be drawn. Raise at least one.")
    array /= largest
    return array
