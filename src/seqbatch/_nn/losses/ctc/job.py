"""What Python tells the CTC kernel."""

from typing import NamedTuple

# Log-probabilities are clamped to this size, so that their exponents are exact in a float32.
LOG_LIMIT = 2.0**21


class Job(NamedTuple):
    """Every `row_step`-th row from `first_row`. Addresses count floats, and 0 means "none"."""

    first_row: int
    row_step: int
    rows: int
    width: int  # steps, with the padding
    classes: int
    blank: int
    stride: int  # room for a row's labels and its last blank, and a spare vector at either end

    log_probs: int  # (rows, width, classes)
    step_counts: int  # int64 (rows,)
    labels: int  # int64 (rows, stride), padded with the blank
    label_counts: int  # int64 (rows,)
    repeats: int  # (rows, stride): 1 where a label equals the one before it

    # (rows, 3): the mantissa and exponent of the target's probability, and how many of the
    # log-probabilities that were read are NaN or above 1.
    results: int
    gradient: int  # (rows, width, classes); only real steps are written

    # This job's own buffers.
    states: int  # a spare vector, then 5 × stride: see kernel/recursion.py
    records: int  # (width, 2, stride): each step's forward variables of the labels
    one_step: int  # the classes, in whole vectors
