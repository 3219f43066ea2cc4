"""A batch's lengths and mask on the host, where a helper can branch on them and make its index."""

from dataclasses import dataclass

from torch import Tensor

from seqbatch._batch.padded.axes import Side, is_left_padded, length_axes
from seqbatch._batch.padded.transfer import on_host


@dataclass(frozen=True)
class Layout:
    lengths: Tensor  # (B,), or (B, k) for k length axes
    mask: Tensor  # of the shape that the batch's has
    axes: tuple[int, ...]  # the data's length axes

    @property
    def side(self) -> Side:
        return "left" if is_left_padded(self.mask, self.lengths, self.axes) else "right"

    @property
    def places(self) -> Tensor:
        """The positions of the real steps in the flattened mask."""
        return self.mask.flatten().nonzero()[:, 0]


def layout_of(data: Tensor, lengths: Tensor, mask: Tensor) -> Layout:
    """For the three parts of a `Padded`."""
    lengths, mask = on_host(lengths, mask)
    return Layout(lengths, mask, length_axes(data, lengths, mask))
