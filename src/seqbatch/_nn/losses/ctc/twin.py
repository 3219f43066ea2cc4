"""Each row's CTC loss by torch's own function."""

import math

from torch import Tensor
from torch.nn import functional

from seqbatch._batch.padded.transfer import move
from seqbatch._nn.losses.ctc.rows import Rows


def losses_by_torch(rows: Rows, zero_infinity: bool) -> Tensor:
    """In float64 on the CPU, as float32 logarithms lose digits with each step of a long row."""
    log_probs = rows.log_probs.double() if rows.log_probs.is_cpu else rows.log_probs
    # This changes no value, but stops torch's gradient at a probability of 0, which is NaN.
    log_probs = log_probs.masked_fill(log_probs.isneginf(), -math.inf)
    return functional.ctc_loss(
        log_probs.transpose(0, 1),
        move(rows.labels, log_probs.device),
        rows.step_counts,
        rows.label_counts,
        blank=rows.blank,
        reduction="none",
        zero_infinity=zero_infinity,
    )
