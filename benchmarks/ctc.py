"""The CTC loss and `unpack`, each with its gradient, beside torch's own."""

import math
import tracemalloc

import torch
from torch import nn
from torch.nn.utils.rnn import pad_packed_sequence

from benchmarks.harness import publish, race
from seqbatch import Padded, masked_loss, pack, unpack

ROWS = 16
# Steps, labels, classes, and the blank's probability if it is set.
CASES = [
    (700, 110, 29, None),
    (700, 110, 29, 0.99),
    (3000, 470, 29, None),
    (3000, 470, 29, 0.99),
    (7000, 110, 29, None),
    (200, 30, 5000, None),
]


def random_log_probs(steps, classes, blank):
    logits = torch.randn(ROWS, steps, classes)
    if blank:
        logits[..., 0] = logits[..., 1:].logsumexp(dim=-1) + math.log(blank / (1 - blank))
    return Padded.from_lengths(logits.log_softmax(dim=-1).requires_grad_(), [steps] * ROWS)


def compare_ctc(steps, count, classes, blank):
    log_probs = random_log_probs(steps, classes, blank)
    labels = Padded.from_lengths(torch.randint(1, classes, (ROWS, count)), [count] * ROWS)
    loss_fn = nn.CTCLoss(reduction="sum")

    def ours():
        return torch.autograd.grad(masked_loss(loss_fn, log_probs, labels), log_probs.data)[0]

    def theirs(dtype=torch.float32):
        time_first = log_probs.data.to(dtype).transpose(0, 1)
        loss = loss_fn(time_first, labels.data, log_probs.lengths, labels.lengths)
        return torch.autograd.grad(loss, log_probs.data)[0]

    slow, fast = race(theirs, ours, rounds=3)
    exact = theirs(torch.float64)
    errors = [f"{(gradient() - exact).abs().max():.0e}" for gradient in (theirs, ours)]
    tracemalloc.start()  # the kernel takes its memory from NumPy
    masked_loss(loss_fn, log_probs, labels)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    case = f"{steps:,}, {count}, {classes:,}" + (f"; blank at {blank}" if blank else "")
    return [case, f"{fast * 1e3:.1f} ms", f"{slow / fast:.1f}×", *errors, f"{peak / 2**20:.0f} MiB"]


def compare_unpack(steps):
    lengths = torch.linspace(steps // 2, steps, ROWS).long()[torch.randperm(ROWS)]
    gradient = torch.randn(ROWS, steps, 128)
    packed = pack(Padded.from_lengths(gradient, lengths))
    packed.data.requires_grad_()
    slow, fast = race(
        lambda: torch.autograd.grad(pad_packed_sequence(packed, True)[0], packed.data, gradient),
        lambda: torch.autograd.grad(unpack(packed).data, packed.data, gradient),
        rounds=3,
    )
    return [f"{steps:,}", f"{fast * 1e3:.1f} ms", f"{slow / fast:.0f}×"]


def main():
    torch.manual_seed(0)
    header = ["steps, labels, classes", "time", "speed-up", "torch's error", "ours", "memory"]
    publish("ctc", header, [compare_ctc(*case) for case in CASES])
    publish("unpack", ["steps", "time", "speed-up"], map(compare_unpack, (300, 1000, 3000)))


if __name__ == "__main__":
    main()
