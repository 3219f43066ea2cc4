"""A batch with every row's real steps first, which is the form that recurrent code needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqbatch._collate.axes import check_lengths, length_mask
from seqbatch._collate.padded import Padded, time_first


@dataclass(frozen=True)
class Steps:
    data: Tensor  # (B, T, ...), padded on the right with anything at all
    lengths: Tensor  # (B,), on the CPU
    mask: Tensor  # (B, T)
    origin: Tensor | None  # (B, T): where each step was, if it has moved

    def put_back(self, output: Tensor) -> Tensor:
        """Return (B, T, ...) results to the places that their steps came from."""
        return output if self.origin is None else reorder(output, self.origin.argsort(dim=1))


def right_padded(padded: Padded, caller: str) -> Steps:
    data, mask = time_first(padded, caller)
    lengths = padded.lengths.cpu().long()
    check_lengths(lengths, data.shape[1])
    if mask.shape != data.shape[:2] or len(lengths) != len(data):
        raise ValueError(
            f"{caller} got data of shape {tuple(padded.data.shape)} with a mask of shape "
            f"{tuple(padded.mask.shape)} and {len(lengths)} lengths. Use Padded.from_lengths."
        )
    mask, wanted = mask.to(data.device), length_mask(lengths.to(data.device), data.shape[1])
    if torch.equal(mask, wanted):
        return Steps(data, lengths, wanted, None)
    wrong = mask.sum(dim=1).cpu() != lengths
    if wrong.any():
        row = int(wrong.nonzero()[0])
        raise ValueError(
            f"row {row} has length {int(lengths[row])}, but its mask has {int(mask[row].sum())} "
            "real steps. Build the batch with Padded.from_lengths."
        )
    origin = (~mask).to(torch.uint8).argsort(dim=1, stable=True)
    return Steps(reorder(data, origin), lengths, wanted, origin)


def reorder(data: Tensor, places: Tensor) -> Tensor:
    """`result[b, t] = data[b, places[b, t]]`."""
    starts = torch.arange(len(data), device=data.device)[:, None] * data.shape[1]
    return data.flatten(0, 1).index_select(0, (places + starts).flatten()).view(data.shape)


def zero_padding(data: Tensor, mask: Tensor) -> Tensor:
    """By selection: a product would let NaN padding through."""
    if data.device.type == "cpu" and data.ndim > 2 and not torch.compiler.is_compiling():
        padding = (~mask).flatten().nonzero()[:, 0]  # several times faster there than `where`
        return data.flatten(0, 1).index_fill(0, padding, 0).view(data.shape)
    return torch.where(mask.view(*mask.shape, *[1] * (data.ndim - 2)), data, data.new_zeros(()))
