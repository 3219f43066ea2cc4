"""What Python tells the kernel: one direction of one layer, for one group of rows."""

from typing import NamedTuple

# How many rows of `hidden` floats a cell records at each step, for the backward pass.
RECORD_SLOTS = {"LSTM": 6, "GRU": 5, "RNN_TANH": 2, "RNN_RELU": 2}


class Job(NamedTuple):
    """Sizes and addresses. An address counts floats, not bytes, and 0 means "there is none".

    The backward pass uses the same fields for gradients, which flow the other way: it reads
    `output`, starts from `first_h`, and leaves the initial state's gradient in `last_h`.
    """

    inputs: int
    hidden: int
    columns: int  # gates × hidden
    reverse: int

    # Which steps. Rows are ranked longest first, and this job has every `groups`-th from `group`.
    group: int
    groups: int
    rows: int  # in all groups
    steps: int  # of the longest row
    block: int  # the most real steps whose input products are computed together
    order: int  # int64: the row of each rank
    counts: int  # int64: the rows that are active at each time, in all groups
    offsets: int  # int64: row r at time t is row `offsets[t] + r * spacing` of `data` and `output`
    spacing: int

    # Floats from one row to the next.
    output_stride: int
    input_stride: int
    state_stride: int
    gate_stride: int
    record_stride: int  # 0 in inference, where each step overwrites the one record
    slot: int  # within a record

    # Tensors in torch's layout. The output and the states hold both directions.
    data: int
    output: int
    weight_ih: int
    weight_hh: int
    first_h: int
    last_h: int

    # This job's own buffers.
    records: int
    block_data: int
    input_gates: int
    state_gates: int
    h: int
    c: int

    # Room for the packed weights. Without it, the forward pass reads them as torch stores them.
    panels_ih: int = 0
    panels_hh: int = 0

    first_c: int = 0
    last_c: int = 0

    # Forward only.
    bias_ih: int = 0
    bias_hh: int = 0
    biases: int = 0  # a padded copy of both

    # Backward only.
    data_gradient: int = 0
    weight_ih_gradient: int = 0
    weight_hh_gradient: int = 0
    bias_gradients: int = 0
