"""A batch as the kernel and its twin take it."""

from typing import NamedTuple

from torch import Tensor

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
