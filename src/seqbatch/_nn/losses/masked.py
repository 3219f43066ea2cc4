"""A loss over the real steps alone."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from seqbatch._batch.padded.layout import Layout, layout_of, masked_axes
from seqbatch._batch.padded.padded import Padded
from seqbatch._batch.padded.transfer import move, send
from seqbatch._frameworks.torch_graphs import never_compiled
from seqbatch._nn.losses.ctc.loss import ctc_loss, is_ctc

# These broadcast, and never take class indices.
_ELEMENTWISE_MODULES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.PoissonNLLLoss)
_ELEMENTWISE = (
    functional.mse_loss,
    functional.l1_loss,
    functional.smooth_l1_loss,
    functional.huber_loss,
    functional.poisson_nll_loss,
)
_OF_CLASSES_MODULES = (nn.CrossEntropyLoss, nn.NLLLoss)
_OF_CLASSES = (functional.cross_entropy, functional.nll_loss)


@never_compiled
def masked_loss(
    loss_fn: Callable[..., Tensor],
    prediction: Padded | Tensor,
    target: Padded | Tensor,
) -> Tensor:
    """Compute a loss without the padding, as `loss_fn(prediction[mask], target[mask])`.

    At least one of the two must be a `Padded`. A trailing axis of 1 is squeezed to match, and
    nothing is broadcast. Without any real step, or with every label ignored, the loss is zero, and
    `backward()` still works.

    A CTC loss takes two `Padded` of different lengths, and gives torch's value for each row alone.

    Args:
        loss_fn: a function or module of (prediction, target). For CTC: `nn.CTCLoss`, or
            `functional.ctc_loss`, also in a `functools.partial`.
        prediction: batch first. For CTC: log-probabilities, (B, T, classes).
        target: with the same real steps as the prediction. For CTC: labels, (B, S).

    Examples:
        >>> target = Padded.from_lengths(torch.tensor([[1.0, 3.0], [2.0, 99.0]]), [2, 1])
        >>> masked_loss(functional.l1_loss, torch.zeros(2, 2), target)
        tensor(2.)
        >>> log_probs = Padded.from_lengths(torch.full((1, 2, 2), 0.5).log(), [2])
        >>> masked_loss(nn.CTCLoss(), log_probs, Padded.from_lengths(torch.tensor([[1]]), [1]))
        tensor(0.2877)
    """
    if is_ctc(loss_fn):
        return ctc_loss(loss_fn, prediction, target)
    if not isinstance(prediction, Padded) and not isinstance(target, Padded):
        raise TypeError(
            "masked_loss needs a mask, but neither prediction nor target is a Padded. Pass the "
            "batch from PadCollator, not its .data."
        )
    return loss_of_rows(loss_fn, *paired_rows(loss_fn, prediction, target))


def paired_rows(
    loss_fn: object, prediction: Padded | Tensor, target: Padded | Tensor
) -> tuple[Tensor, Tensor]:
    """The two tensors that the loss gets. If either is padded, their rows are the real steps."""
    leader = prediction if isinstance(prediction, Padded) else target
    if isinstance(leader, Padded):
        layout = layout_of(*leader)
        target_layout = layout
        if isinstance(target, Padded) and target.mask is not leader.mask:
            target_layout = layout_of(*target)
            _check_same_mask(layout, target_layout)
        places = send(layout.places, leader.data.device)
        prediction = _real(prediction, layout, places, "prediction")
        target = _real(target, target_layout, places, "target")
    return _matched(cast(Tensor, prediction), cast(Tensor, target), loss_fn)


def loss_of_rows(loss_fn: Callable[..., Tensor], predicted: Tensor, wanted: Tensor) -> Tensor:
    """The loss, which is a zero on the graph if there are no rows or every label is ignored."""
    if not predicted.numel():
        return predicted.sum()
    loss = loss_fn(predicted, wanted)
    if wanted.is_floating_point() or not isinstance(loss, Tensor) or loss.ndim:
        return loss
    # A mean over no labels is 0 / 0.
    return loss.masked_fill(loss.isnan() & (wanted == ignore_index(loss_fn)).all(), 0)


def option_of(loss_fn: object, name: str, default: Any = None) -> Any:
    """An attribute of a loss module, or a keyword of a `functools.partial`."""
    if isinstance(loss_fn, partial):
        return loss_fn.keywords.get(name, default)
    return getattr(loss_fn, name, default)


def ignore_index(loss_fn: object) -> Any:
    return option_of(loss_fn, "ignore_index", -100)


def function_of(loss_fn: object) -> object:
    """The loss itself, or what a `functools.partial` wraps."""
    return loss_fn.func if isinstance(loss_fn, partial) else loss_fn


def is_elementwise(loss_fn: object) -> bool:
    function = function_of(loss_fn)
    return function in _ELEMENTWISE or isinstance(function, _ELEMENTWISE_MODULES)


def takes_classes(loss_fn: object) -> bool:
    function = function_of(loss_fn)
    return function in _OF_CLASSES or isinstance(function, _OF_CLASSES_MODULES)


def _compact(layout: Layout) -> Tensor:
    return layout.mask.flatten(1) if layout.lengths.ndim == 1 else layout.mask.squeeze()


def _check_same_mask(prediction: Layout, target: Layout) -> None:
    one = _compact(prediction)
    other = _compact(target)
    if one.shape != other.shape:
        detail = f"their shapes are {tuple(prediction.mask.shape)} and {tuple(target.mask.shape)}"
    elif not torch.equal(one, other):
        row = int((one != other).nonzero()[0, 0]) if len(prediction.mask) > 1 else 0
        lengths = prediction.lengths[row].tolist(), target.lengths[row].tolist()
        detail = f"in row {row} their lengths are {lengths[0]} and {lengths[1]}"
    else:
        return
    raise ValueError(
        f"prediction and target must have the same mask, but {detail}. They need equal lengths, "
        "padded on the same side to the same width. If the model has a stride, shorten the targets "
        "to match. For CTC, pass nn.CTCLoss or functional.ctc_loss itself as the loss."
    )


def _real(value: Padded | Tensor, layout: Layout, places: Tensor, name: str) -> Tensor:
    """The real steps as (n, ...). Axes that the mask skips, such as channels, follow n."""
    data = value.data if isinstance(value, Padded) else value
    mask = layout.mask
    kept = masked_axes(mask, layout.axes)
    shape = tuple(mask.shape[at] for at in kept)
    moved = data.movedim(kept, list(range(len(kept)))) if data.ndim >= mask.ndim else data
    if moved.shape[: len(shape)] != shape:
        raise ValueError(
            f"{name} has shape {tuple(data.shape)}, which does not fit the mask's "
            f"{tuple(mask.shape)}. It must be batch first, with time on the same axis."
        )
    return moved.flatten(0, len(shape) - 1).index_select(0, move(places, data.device))


def _matched(predicted: Tensor, wanted: Tensor, loss_fn: object) -> tuple[Tensor, Tensor]:
    if predicted.shape == wanted.shape:
        return predicted, wanted
    may_be_classes = not is_elementwise(loss_fn) and not wanted.is_floating_point()
    labels = predicted.shape[:1] + predicted.shape[2:]
    if predicted.shape == (*wanted.shape, 1) and not (may_be_classes and takes_classes(loss_fn)):
        return predicted[..., 0], wanted
    if wanted.shape == (*predicted.shape, 1) or (may_be_classes and wanted.shape == (*labels, 1)):
        return predicted, wanted[..., 0]
    if may_be_classes and wanted.shape == labels:
        return predicted, wanted
    raise ValueError(
        f"Each step or sample has shape {tuple(predicted.shape[1:])} in prediction, but "
        f"{tuple(wanted.shape[1:])} in target, and the loss does not broadcast. Make them equal, "
        "or pass integer class indices as the target of a classification loss."
    )
