"""A batch with every row's real steps first, which is the form that recurrent code needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqbatch._padded.axes import check_lengths, length_mask
from seqbatch._padded.capture import is_capturing
from seqbatch._padded.padded import Padded, move, time_first


@dataclass(frozen=True)
class RightPadded:
    data: Tensor  # (B, T, ...), padded on the right with anything at all
    lengths: Tensor  # (B,), on the CPU
    mask: Tensor  # (B, T)
    origin: Tensor | None  # (B, T): where each step was, if it has moved

    def put_back(self, output: Tensor) -> Tensor:
        """Return (B, T, ...) results to the places that their steps came from."""
        return output if self.origin is None else reorder(output, self.origin.argsort(dim=1))


def right_padded(padded: Padded, caller: str) -> RightPadded:
    data, mask = time_first(padded, caller)
    lengths, mask = padded.lengths.long(), move(mask, data.device, None)
    capturing = is_capturing()
    if not capturing and (mask.shape != data.shape[:2] or len(lengths) != len(data)):
        raise ValueError(
            f"{caller} got data of shape {tuple(padded.data.shape)} with a mask of shape "
            f"{tuple(padded.mask.shape)} and {len(lengths)} lengths. Use Padded.from_lengths."
        )
    beside = move(lengths, data.device, None)
    wanted = length_mask(beside, data.shape[1])
    if capturing:
        lengths = lengths.cpu()
    else:
        lengths, in_place = _on_host(beside, mask, wanted)
        check_lengths(lengths, data.shape[1])
        if in_place:
            return RightPadded(data, lengths, wanted, None)
        _check_counts(lengths, mask.sum(dim=1).cpu())
    origin = mask.logical_not().to(torch.uint8).argsort(dim=1, stable=True)
    return RightPadded(reorder(data, origin), lengths, wanted, origin)


def _on_host(lengths: Tensor, mask: Tensor, wanted: Tensor) -> tuple[Tensor, bool]:
    """The lengths, and whether the masks are equal, in one copy: each waits for the device."""
    if lengths.is_cpu:
        return lengths, torch.equal(mask, wanted)
    both = torch.cat([lengths, (mask == wanted).all()[None]]).cpu()
    return both[:-1], bool(both[-1])


def _check_counts(lengths: Tensor, counts: Tensor) -> None:
    wrong = (counts != lengths).nonzero()
    if len(wrong):
        row = int(wrong[0])
        raise ValueError(
            f"row {row} has length {int(lengths[row])}, but its mask has {int(counts[row])} "
            "real steps. Build the batch with Padded.from_lengths."
        )


def reorder(data: Tensor, places: Tensor) -> Tensor:
    """`result[b, t] = data[b, places[b, t]]`."""
    starts = torch.arange(data.shape[0], device=data.device)[:, None] * data.shape[1]
    return data.flatten(0, 1).index_select(0, (places + starts).flatten()).view(data.shape)


def zero_padding(data: Tensor, mask: Tensor) -> Tensor:
    """By selection: a product would let NaN padding through."""
    if data.is_cpu and data.ndim > 2 and not (torch.compiler.is_compiling() or is_capturing()):
        padding = (~mask).nonzero(as_tuple=True)  # faster there than `where`
        return data.index_put(padding, data.new_zeros(()))
    return torch.where(mask.view(*mask.shape, *[1] * (data.ndim - 2)), data, data.new_zeros(()))
