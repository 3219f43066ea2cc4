"""A checked batch, and each row's CTC loss by torch's own function: the kernel's twin."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from seqbatch._batch.padded.transfer import move


class Rows(NamedTuple):
    """Padded on the right. All but `log_probs` are int64, on the CPU."""

    log_probs: Tensor  # (B, T, classes), with anything in the padding
    step_counts: Tensor  # (B,)
    labels: Tensor  # (B, S), with the blank in the padding
    label_counts: Tensor  # (B,)
    blank: int

    def select(self, rows: Tensor) -> "Rows":
        log_probs = self.log_probs.index_select(0, move(rows, self.log_probs.device))
        return Rows(
            log_probs,
            self.step_counts[rows],
            self.labels[rows],
            self.label_counts[rows],
            self.blank,
        )

    def repeats(self) -> Tensor:
        """(B, S - 1): whether the next label is the same. A path needs a blank between the two."""
        following = self.labels[:, 1:]
        return (following == self.labels[:, :-1]) & (following != self.blank)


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
