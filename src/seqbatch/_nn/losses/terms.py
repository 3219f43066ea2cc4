"""Make sure that a loss is a mean, and count the terms that it is a mean of."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from seqbatch._base.weighting import Number
from seqbatch._frameworks.torch import is_torchs_loss
from seqbatch._nn.losses.masked import (
    function_of,
    ignore_index,
    is_elementwise,
    option_of,
    takes_classes,
)

_MOST_CHANGE = 0.25  # of a mean, when its rows are duplicated; a norm gains 0.41, and a sum 1
_MOST_TRIES = 32  # over which the noise of a loss with dropout averages out


def not_a_mean(reason: str) -> ValueError:
    return ValueError(
        f"UnbiasedLoss needs a loss that is a mean, but this one {reason}. Such a loss has no "
        "divisor to correct, so use masked_loss, or call it directly on plain tensors."
    )


def is_known_mean(loss_fn: object) -> bool:
    """True for torch's own losses, whose options tell. One that says it is no mean is an error."""
    reduction = option_of(loss_fn, "reduction")
    if reduction in ("sum", "none"):
        raise not_a_mean(f"has reduction={reduction!r}")
    has_old_options = getattr(loss_fn, "keywords", {}).keys() & {"size_average", "reduce"}
    return is_torchs_loss(function_of(loss_fn)) and not has_old_options


def require_one_number(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise not_a_mean(f"gives a {type(loss).__name__}")
    if loss.numel() != 1:
        raise not_a_mean(f"gives a tensor of shape {tuple(loss.shape)}")


def proves_a_mean(loss_fn: Callable[..., Tensor], predicted: Tensor, wanted: Tensor) -> bool:
    """A mean stays as it is when each row comes twice, and any other loss is an error.

    False if this batch cannot tell, as it is empty, or its loss is zero or not finite.
    """
    if not predicted.numel():
        return False
    plain = 0.0
    doubled = 0.0
    for _ in range(_MOST_TRIES):
        try:
            twice = loss_fn(torch.cat([predicted, predicted]), torch.cat([wanted, wanted]))
        except Exception as error:
            raise ValueError(
                "UnbiasedLoss tries its function once on duplicated rows, to see that it is a "
                f"mean, and that failed: {error!r:.200}. The function must take any number of "
                "rows, so pass whatever differs by row inside the prediction or the target."
            ) from error
        plain += float(loss_fn(predicted.clone(), wanted.clone()))
        doubled += float(twice)
        if not 0 < abs(plain) < float("inf"):
            return False
        if abs(doubled / plain - 1) <= _MOST_CHANGE:
            return True
    raise not_a_mean(f"becomes {doubled / plain:.2g} times as large when each row comes twice")


def count_values(loss_fn: object, wanted: Tensor) -> int | None:
    """What the loss divides by, or None for labels, some of which it may ignore or weight."""
    if option_of(loss_fn, "reduction") == "batchmean":
        return len(wanted)
    if wanted.is_floating_point() or wanted.is_complex() or is_elementwise(loss_fn):
        return wanted.numel()
    return None


def class_weights(loss_fn: object) -> Tensor | None:
    """Those by whose sum the loss divides, if its targets are labels."""
    return option_of(loss_fn, "weight") if takes_classes(loss_fn) else None


def count_labels(loss_fn: object, wanted: Tensor) -> Number:
    """What the loss divides by, for targets that are labels."""
    labels = wanted.long()
    each = labels != ignore_index(loss_fn)
    if (weights := class_weights(loss_fn)) is not None:
        each = weights.detach()[labels * each] * each
    terms: Tensor = each.sum(dtype=torch.float32 if each.is_mps else torch.float64)
    return terms.item() if terms.is_cpu else terms
