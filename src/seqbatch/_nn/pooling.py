"""One vector for each sequence, and attention's weights for making one."""

import math

import torch
from torch import Tensor

from seqbatch._batch.padded.layout import length_axes
from seqbatch._batch.padded.padded import Padded, time_first
from seqbatch._batch.padded.right_padded import zero_padding
from seqbatch._frameworks.torch import has_memory, why_operators_are_needed
from seqbatch._frameworks.torch_graphs import is_in_graph, is_tracing

_LONGEST_PRODUCT = 2048  # steps. A product adds them one by one, so its error grows with them.


def last_step(padded: Padded, *, bidirectional: bool = False) -> Tensor:
    """Each row's last real step, as (B, ...). An empty row gives zeros.

    Args:
        padded: a batch with one length axis, such as the output of `run_rnn`.
        bidirectional: take the second half of the features from the first real step, where the
            backward direction ends.

    Examples:
        >>> last_step(Padded.from_lengths(torch.tensor([[1, 2, 3], [4, 0, 0]]), [3, 1]))
        tensor([3, 4])
    """
    data, mask = time_first(padded, "last_step")
    if bidirectional and (data.ndim < 3 or data.shape[-1] % 2):
        raise ValueError(
            "bidirectional=True needs an even number of features, one half for each direction, "
            f"but the data has shape {tuple(padded.data.shape)}."
        )
    if not is_tracing() and not data.shape[1]:
        return data.sum(dim=1, dtype=data.dtype)
    rows = torch.arange(data.shape[0], device=data.device)
    last = (mask * torch.arange(data.shape[1], device=data.device)).amax(dim=1)
    result = data[rows, last]
    if bidirectional:
        half = data.shape[-1] // 2
        first = data[rows, mask.to(torch.uint8).argmax(dim=1)]
        result = torch.cat([result[..., :half], first[..., half:]], dim=-1)
    return zero_padding(result[:, None], mask.any(dim=1, keepdim=True))[:, 0]


def masked_mean(padded: Padded) -> Tensor:
    """The mean of each row's real steps, as (B, ...). An empty row gives zeros.

    Args:
        padded: a batch with one length axis. Its padding may hold anything, even NaN.

    Examples:
        >>> masked_mean(Padded.from_lengths(torch.tensor([[1.0, 2.0], [4.0, 9.0]]), [2, 1]))
        tensor([1.5000, 4.0000])
    """
    data, mask = time_first(padded, "masked_mean")
    if _suits_a_product(data):
        weights = mask.to(data.dtype)[:, None]
        mean = (torch.bmm(weights, data) / weights.sum(dim=2, keepdim=True)).squeeze(1)
        if math.isfinite(mean.detach().sum()):  # not so with NaN in the padding, or an empty row
            return mean
    inexact = data.is_floating_point() or data.is_complex()
    dtype = data.dtype if inexact else torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)  # a half-precision sum can overflow
    counts = mask.sum(dim=1).clamp(min=1).view(-1, *[1] * (data.ndim - 2))
    return (zero_padding(data, mask).sum(dim=1, dtype=wide) / counts).to(dtype)


def _suits_a_product(data: Tensor) -> bool:
    """Whether a product with the mask gives the sums in full precision, and may be looked at.

    With its gradient, it takes a third of the time of selecting the real steps.
    """
    if is_in_graph() or not data.is_cpu:
        return False
    if data.ndim != 3 or data.dtype != torch.float32 or data.shape[1] > _LONGEST_PRODUCT:
        return False
    if torch.is_autocast_enabled("cpu") or why_operators_are_needed() or not has_memory(data):
        return False
    try:
        return torch.get_float32_matmul_precision() == "highest"
    except RuntimeError:  # the precision was set for one backend
        return False


def masked_max(padded: Padded) -> Tensor:
    """The largest of each row's real steps, as (B, ...). An empty row gives zeros.

    Args:
        padded: a batch with one length axis. Its padding may hold anything, even NaN.

    Examples:
        >>> masked_max(Padded.from_lengths(torch.tensor([[1, 2], [-4, 9]]), [2, 1]))
        tensor([ 2, -4])
    """
    data, mask = time_first(padded, "masked_max")
    if not is_tracing() and not data.shape[1]:
        return data.sum(dim=1, dtype=data.dtype)
    return _below_all(data, mask).amax(dim=1)


def masked_softmax(scores: Padded) -> Padded:
    """A softmax over each row's real steps, with zeros in the padding and for an empty row.

    Args:
        scores: a batch with one length axis, over which the softmax runs.

    Examples:
        >>> masked_softmax(Padded.from_lengths(torch.tensor([[1.0, 1.0], [3.0, 9.0]]), [2, 1])).data
        tensor([[0.5000, 0.5000],
                [1.0000, 0.0000]])
    """
    data, mask = time_first(scores, "masked_softmax")
    weights = zero_padding(_below_all(data, mask).softmax(dim=1), mask)
    [time] = length_axes(*scores)
    return scores.with_data(weights.movedim(1, time))


def _below_all(data: Tensor, mask: Tensor) -> Tensor:
    """With the lowest value as padding, but zeros in an empty row."""
    mask = mask.view(*mask.shape, *[1] * (data.ndim - 2))
    if data.is_floating_point():
        lowest = -math.inf
    else:
        lowest = torch.iinfo(data.dtype).min if data.dtype.is_signed else 0
    padding = torch.zeros_like(mask[:, :1], dtype=data.dtype)
    return torch.where(mask, data, padding.masked_fill(mask.any(dim=1, keepdim=True), lowest))
