"""What Python tells the kernel: one step of one layer, for a range of its units."""

from typing import NamedTuple

SMALLEST = 32  # the fewest inputs of a layer, and units of a job. No tile is wider.


class Job(NamedTuple):
    """Sizes and addresses. An address counts floats, not bytes, and 0 means "there is none".

    The backward pass uses the same fields for gradients, which flow the other way. There, each job
    has its own `x` and `h`, with rows that are padded to a multiple of SMALLEST, and a spare row.
    """

    backward: int
    rows: int
    inputs: int
    units: int  # a cell's hidden size, or a linear layer's outputs
    gates: int

    x: int
    weight_ih: int
    from_x: int  # (rows, gates × units), the product of those two
    bias_ih: int = 0

    # Cells only.
    h: int = 0
    weight_hh: int = 0
    from_h: int = 0
    bias_hh: int = 0
    c: int = 0
    new_h: int = 0
    new_c: int = 0
    record: int = 0  # (slots, rows, units)

    first: int = 0  # this job's units
    count: int = 0
