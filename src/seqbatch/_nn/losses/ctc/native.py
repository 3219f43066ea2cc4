"""Each row's CTC loss by our kernel, which computes the gradient in the same call."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbatch._base.arguments import Array
from seqbatch._frameworks.torch import has_memory, why_operators_are_needed
from seqbatch._kernels import arrays
from seqbatch._kernels.arrays import WIDEST, address_of, whole_vectors
from seqbatch._kernels.kernel import Kernel, require_close
from seqbatch._kernels.threads import Worker
from seqbatch._nn.losses.ctc.job import LOG_LIMIT, Job
from seqbatch._nn.losses.ctc.rows import Rows, losses_by_torch

_LEAST_CELLS = 20_000  # of steps × labels. Fewer take less time than waking a thread.


def suits_the_kernel(log_probs: Tensor) -> bool:
    if not (log_probs.is_cpu and log_probs.dtype == torch.float32 and has_memory(log_probs)):
        return False
    return not (why_operators_are_needed() or _KERNEL.why_not())


def losses_by_kernel(rows: Rows, zero_infinity: bool) -> Tensor:
    """Each row's loss, in float64. Rows with NaN or extreme values are left to torch."""
    if torch.is_grad_enabled() and rows.log_probs.requires_grad:
        losses: Tensor = _Losses.apply(rows.log_probs, rows)  # type: ignore[no-untyped-call]
    else:
        losses = torch.from_numpy(_launch(_KERNEL.worker, rows, with_gradient=False)[0])
    left_over = losses.isnan().nonzero()[:, 0]
    if not len(left_over):
        return losses
    return losses.index_copy(0, left_over, losses_by_torch(rows.select(left_over), zero_infinity))


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, rows: Rows) -> Tensor:
        losses, gradient = _launch(_KERNEL.worker, rows, with_gradient=True)
        ctx.save_for_backward(torch.from_numpy(gradient), log_probs)
        return torch.from_numpy(losses)

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor, None]:
        gradient, log_probs = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradient = _NoSecondDerivative.apply(gradient, log_probs)  # type: ignore[no-untyped-call]
        return gradient * weights.float()[:, None, None], None


class _NoSecondDerivative(torch.autograd.Function):
    """Without it, the gradient would pass for a constant under `create_graph`."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, log_probs: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError("The CTC loss has no second derivative, here or in torch.")


def _launch(worker: Worker, rows: Rows, with_gradient: bool) -> tuple[Array, Array]:
    """The losses and their gradient. A row that is left to the twin gets NaN and zeros."""
    log_probs = np.require(
        rows.log_probs.numpy(force=True), requirements=["C_CONTIGUOUS", "ALIGNED"]
    )
    step_counts = np.array(rows.step_counts.numpy())
    label_counts = np.array(rows.label_counts.numpy())
    count, width, classes = log_probs.shape
    labels, repeats = _padded_labels(rows)
    stride = labels.shape[1]
    _require_within(step_counts, width)
    _require_within(label_counts, rows.labels.shape[1])
    _require_within(labels, classes - 1)

    results, results_address = arrays.allocate(3 * count)
    gradient, gradient_address = arrays.allocate(log_probs.size if with_gradient else 0)
    shared = {
        "rows": count,
        "width": width,
        "classes": classes,
        "blank": rows.blank,
        "stride": stride,
        "log_probs": address_of(log_probs, np.float32, count, width, classes),
        "step_counts": address_of(step_counts, np.int64, count),
        "labels": address_of(labels, np.int64, count, stride),
        "label_counts": address_of(label_counts, np.int64, count),
        "repeats": address_of(repeats, np.float32, count, stride),
        "results": results_address,
        "gradient": gradient_address if with_gradient else 0,
    }
    floats = {
        "states": WIDEST + 5 * stride,
        "records": 2 * stride * int(step_counts.max()) if with_gradient else 0,
        "one_step": whole_vectors(classes),
    }
    is_small = step_counts @ (label_counts + classes) < _LEAST_CELLS
    threads = 1 if is_small else min(torch.get_num_threads(), count)
    scratch = [arrays.Scratch(floats) for _ in range(threads)]
    jobs = [Job(first, threads, **shared, **own.addresses) for first, own in enumerate(scratch)]
    worker.run(jobs, threads)

    losses = _trusted_losses(results.reshape(count, 3), step_counts)
    gradient = gradient.reshape(count, width, classes if with_gradient else 0)
    is_padding = np.arange(width) >= step_counts[:, None]
    gradient[is_padding | np.isnan(losses)[:, None]] = 0
    return losses, gradient


def _padded_labels(rows: Rows) -> tuple[Array, Array]:
    """A job's `labels` and `repeats`."""
    count, longest = rows.labels.shape
    stride = whole_vectors(longest + 1) + 2 * WIDEST
    labels = np.full((count, stride), rows.blank, np.int64)
    labels[:, :longest] = rows.labels.numpy()
    repeats = np.zeros((count, stride), np.float32)
    repeats[:, 1:longest] = rows.repeats().numpy()
    return labels, repeats


def _require_within(values: Array, most: int) -> None:
    if values.min() < 0 or values.max() > most:
        raise ValueError(f"The CTC kernel got a length or a label that is not from 0 to {most}.")


def _trusted_losses(results: Array, step_counts: Array) -> Array:
    """NaN where the clamp of the log-probabilities may have mattered, or where one was NaN.

    If none is above 1, a path through a clamped one has a loss of over `LOG_LIMIT - steps`.
    """
    mantissas, exponents, irregular = results.astype(np.float64).T
    with np.errstate(all="ignore"):  # an irregular row's results mean nothing
        losses = -np.log(mantissas) - math.log(2) * exponents
    return np.where((irregular == 0) & (losses + step_counts < LOG_LIMIT / 2), losses, math.nan)


def _check(worker: Worker) -> None:
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(2, 45, 19, generator=generator, dtype=torch.float32, device="cpu")
    log_probs = scores.log_softmax(dim=-1).requires_grad_()
    labels = np.array([[*range(1, 19), 18], [3] + [0] * 18])
    counts = [torch.from_numpy(np.array(values)) for values in ([45, 2], [19, 1])]
    rows = Rows(log_probs, counts[0], torch.from_numpy(labels), counts[1], blank=0)
    losses, gradient = _launch(worker, rows, with_gradient=True)
    expected = losses_by_torch(rows, zero_infinity=False)
    require_close(losses, expected.detach().numpy(), 1e-4)
    require_close(gradient, torch.autograd.grad(expected.sum(), log_probs)[0].numpy(), 1e-4)


_KERNEL = Kernel("CTC", Job, f"{__package__}.kernel.recursion", _check)
