"""What Python tells the kernel: one step of one layer, for a range of its units."""

from typing import NamedTuple


class Job(NamedTuple):
    """Sizes and addresses. An address counts floats, not bytes, and 0 means "there is none".

    The backward pass uses the same fields for gradients, which flow the other way. There, `x` and
    `h` lie side by side, each padded to whole vectors. Each job has its own rows of them, and then
    a spare row.
    """

    rows: int
    inputs: int  # at least a vector, as is `size`
    units: int  # a cell's hidden size, or a linear layer's outputs
    gates: int
    stride: int  # 0 in the forward pass, and in the backward pass that of `x` and `h`

    x: int
    weight_ih: int
    bias_ih: int
    from_x: int  # (rows, gates × units), their product

    # Cells only.
    h: int = 0
    weight_hh: int = 0
    bias_hh: int = 0
    from_h: int = 0
    c: int = 0
    new_h: int = 0
    new_c: int = 0
    record: int = 0  # (slots, rows, units)

    # Which job this is, and its units.
    number: int = 0
    first: int = 0
    size: int = 0
