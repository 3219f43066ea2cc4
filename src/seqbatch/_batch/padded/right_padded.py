"""A batch with every row's real steps first, which is the form that recurrent code needs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqbatch._batch.padded.axes import check_lengths, length_mask
from seqbatch._batch.padded.layout import layout_of
from seqbatch._batch.padded.padded import Padded, time_first
from seqbatch._batch.padded.transfer import move, send
from seqbatch._frameworks.torch_graphs import is_capturing, is_in_graph


@dataclass(frozen=True)
class RightPadded:
    data: Tensor  # (B, T, ...), padded on the right with anything at all
    lengths: Tensor  # (B,), on the CPU; while a graph is captured, wherever the batch had them
    mask: Tensor  # (B, T)
    origin: Tensor | None  # (B, T): where each step was, if it has moved

    def put_back(self, output: Tensor) -> Tensor:
        """Return (B, T, ...) results to the places that their steps came from."""
        return output if self.origin is None else reorder(output, _inverse(self.origin))


def right_padded(padded: Padded, caller: str) -> RightPadded:
    data, mask = time_first(padded, caller)
    if is_capturing():
        lengths = padded.lengths.long()
        origin = _real_steps_first(mask)
        wanted = length_mask(move(lengths, data.device), data.shape[1])
        return RightPadded(reorder(data, origin), lengths, wanted, origin)
    layout = layout_of(*padded)
    found = layout.checked_mask(padded.data, caller)
    lengths = layout.lengths.long()
    check_lengths(lengths, [data.shape[1]])
    wanted = length_mask(lengths, data.shape[1])
    if torch.equal(found, wanted):
        return RightPadded(data, lengths, mask.bool(), None)
    counts = found.sum(dim=1)
    wrong = (counts != lengths).nonzero()
    if len(wrong):
        row = int(wrong[0])
        raise ValueError(
            f"row {row} has length {int(lengths[row])}, but its mask has {int(counts[row])} "
            "real steps. Build the batch with Padded.from_lengths."
        )
    origin = send(_real_steps_first(found), data.device)
    return RightPadded(reorder(data, origin), lengths, send(wanted, data.device), origin)


def _real_steps_first(mask: Tensor) -> Tensor:
    """A stable sort would do too, but ONNX has none."""
    real = mask.bool().long().cumsum(dim=1)
    padding = torch.arange(mask.shape[1], device=mask.device) - real
    return _inverse(torch.where(mask.bool(), real - 1, real[:, -1:] + padding))


def _inverse(places: Tensor) -> Tensor:
    """Of each row's permutation."""
    steps = torch.arange(places.shape[1], device=places.device).expand_as(places)
    return torch.zeros_like(places).scatter(1, places, steps)


def reorder(data: Tensor, places: Tensor) -> Tensor:
    """`result[b, t] = data[b, places[b, t]]`."""
    starts = torch.arange(data.shape[0], device=data.device)[:, None] * data.shape[1]
    return data.flatten(0, 1).index_select(0, (places + starts).flatten()).view(data.shape)


def zero_padding(data: Tensor, mask: Tensor) -> Tensor:
    """Set the padding to zero. A product with the mask would let NaN through."""
    if data.is_cpu and data.ndim > 2 and not is_in_graph():
        padding = (~mask).nonzero(as_tuple=True)  # faster there than `where`
        return data.index_put(padding, data.new_zeros(()))
    return torch.where(mask.view(*mask.shape, *[1] * (data.ndim - 2)), data, data.new_zeros(()))
