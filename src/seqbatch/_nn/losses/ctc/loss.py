"""Recognise a CTC loss, check its batch, and reduce the rows' losses."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqbatch._base.arguments import require_choice, require_int
from seqbatch._batch.padded.right_padded import RightPadded, right_padded, zero_padding
from seqbatch._batch.padded.transfer import move, to_host
from seqbatch._frameworks.torch import runs_only
from seqbatch._frameworks.torch_graphs import is_capturing
from seqbatch._nn.losses.ctc.native import losses_by_kernel, suits_the_kernel
from seqbatch._nn.losses.ctc.rows import Rows, losses_by_torch


@dataclass(frozen=True)
class _Options:
    blank: int = 0
    reduction: str = "mean"
    zero_infinity: bool = False


def is_ctc(loss_fn: object) -> bool:
    function = loss_fn.func if isinstance(loss_fn, partial) else loss_fn
    return function is functional.ctc_loss or isinstance(loss_fn, nn.CTCLoss)


def ctc_loss(loss_fn: Callable[..., Tensor], prediction: Any, target: Any) -> Tensor:
    options = _read_options(loss_fn)
    steps = right_padded(prediction, "masked_loss with a CTC loss")
    labels = right_padded(target, "masked_loss with a CTC loss")
    if is_capturing():
        return _call(loss_fn, steps, labels)
    rows = _checked_rows(steps, labels, options.blank)
    has_path = _has_path(rows, options.zero_infinity)
    if isinstance(loss_fn, nn.CTCLoss) and not runs_only(loss_fn, [nn.CTCLoss.forward]):
        return _call(loss_fn, steps, labels)
    losses = _losses(rows, has_path & (rows.step_counts > 0), options.zero_infinity)
    if options.reduction == "mean":
        divisors = rows.label_counts.clamp(min=1) * len(losses)
        losses = losses / move(divisors, losses.device)
    if options.reduction != "none":
        losses = losses.sum()
    return losses.to(rows.log_probs.dtype)


def _read_options(loss_fn: Any) -> _Options:
    names = [option.name for option in fields(_Options)]
    if isinstance(loss_fn, nn.CTCLoss):
        given = {name: getattr(loss_fn, name) for name in names}
    else:
        given = getattr(loss_fn, "keywords", {})
    if getattr(loss_fn, "args", ()) or not set(given) <= set(names):
        raise TypeError(
            f"A partial of ctc_loss may set only {', '.join(names)}, and by keyword. masked_loss "
            "takes the rest from the two batches."
        )
    options = _Options(**given)
    require_choice("reduction", options.reduction, ("mean", "sum", "none"))
    return options


def _call(loss_fn: Callable[..., Tensor], steps: RightPadded, labels: RightPadded) -> Tensor:
    """With the four arguments that torch's own takes."""
    time_first = zero_padding(steps.data, steps.mask).transpose(0, 1)
    return loss_fn(
        time_first, zero_padding(labels.data, labels.mask), steps.lengths, labels.lengths
    )


def _checked_rows(steps: RightPadded, labels: RightPadded, blank: Any) -> Rows:
    log_probs = steps.data
    are_shaped = (
        log_probs.ndim == 3 and labels.data.ndim == 2 and len(log_probs) == len(labels.data)
    )
    if not (are_shaped and log_probs.is_floating_point()):
        raise ValueError(
            "A CTC loss needs log-probabilities of shape (B, T, classes) and labels of shape (B, "
            f"S), but got {log_probs.dtype} of shape {tuple(log_probs.shape)}, and labels of shape "
            f"{tuple(labels.data.shape)}. Pass the log_softmax of the model's scores first."
        )
    classes = log_probs.shape[2]
    blank = require_int("blank", blank, least=0)
    if blank >= classes:
        raise ValueError(
            f"blank={blank} is not one of the prediction's {classes} classes, which count from 0. "
            "Give the model's last layer an output for the blank."
        )
    given, is_real = to_host([labels.data, labels.mask])
    whole = given.long()
    is_wrong = (
        (whole.to(given.dtype) != given) | (whole < 0) | (whole >= classes) | (whole == blank)
    )
    wrong_places = (is_wrong & is_real).nonzero()
    if len(wrong_places):
        row, place = map(int, wrong_places[0])
        raise ValueError(
            f"row {row} has the label {given[row, place].item()} at place {place}, but a CTC label "
            f"must be one of the classes 0 to {classes - 1}, and not the blank, {blank}. Keep one "
            "class for the blank alone, and give the model's last layer an output for every label."
        )
    log_probs = log_probs.to(torch.promote_types(log_probs.dtype, torch.float32))
    return Rows(log_probs, steps.lengths, whole.where(is_real, blank), labels.lengths, blank)


def _has_path(rows: Rows, zero_infinity: bool) -> Tensor:
    """Whether each row has enough steps for its labels. Without `zero_infinity`, all must."""
    needed = rows.label_counts + rows.repeats().sum(dim=1)
    has_path = needed <= rows.step_counts
    if not (zero_infinity or has_path.all()):
        row = int(has_path.logical_not().nonzero()[0, 0])
        raise ValueError(
            f"row {row} has {int(rows.step_counts[row])} steps, but its "
            f"{int(rows.label_counts[row])} labels need {int(needed[row])}, as a blank must "
            "separate equal neighbours. Shorten time less in the model, filter out such samples, "
            "or pass zero_infinity=True to give them a loss of 0."
        )
    return has_path


def _losses(rows: Rows, is_scored: Tensor, zero_infinity: bool) -> Tensor:
    """Each row's loss, and 0 for a row that is not scored."""
    compute = losses_by_kernel if suits_the_kernel(rows.log_probs) else losses_by_torch
    kept = is_scored.nonzero()[:, 0]
    if not len(kept):
        return rows.log_probs[:, :0].sum(dim=(1, 2))  # so that backward() works
    if len(kept) == len(is_scored):
        return compute(rows, zero_infinity)
    some = compute(rows.select(kept), zero_infinity)
    return some.new_zeros(len(is_scored)).index_copy(0, move(kept, some.device), some)
