"""One vector for each sequence."""

import torch
from torch import Tensor

from seqbatch._collate.capture import is_tracing
from seqbatch._collate.padded import Padded, time_first
from seqbatch._collate.steps import zero_padding


def last_step(padded: Padded, *, bidirectional: bool = False) -> Tensor:
    """Each row's last real step, as (B, ...). An empty row gives zeros.

    With `bidirectional`, the second half of the features comes from the first real step, where the
    backward direction ends.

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

    >>> masked_mean(Padded.from_lengths(torch.tensor([[1.0, 2.0], [4.0, 9.0]]), [2, 1]))
    tensor([1.5000, 4.0000])
    """
    data, mask = time_first(padded, "masked_mean")
    inexact = data.is_floating_point() or data.is_complex()
    dtype = data.dtype if inexact else torch.get_default_dtype()
    wide = torch.promote_types(dtype, torch.float32)  # a half-precision sum can overflow
    counts = mask.sum(dim=1).clamp(min=1).view(-1, *[1] * (data.ndim - 2))
    return (zero_padding(data, mask).sum(dim=1, dtype=wide) / counts).to(dtype)
