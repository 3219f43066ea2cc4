"""A step's forward and backward pass by the kernel, its twin, and the check of a new kernel."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqbatch._kernels.arrays import WIDEST, whole_vectors
from seqbatch._kernels.kernel import Kernel, require_close
from seqbatch._kernels.threads import Worker
from seqbatch._nn.rnn.native.buffers import Addresses
from seqbatch._nn.rnn.native.job import RECORD_SLOTS
from seqbatch._nn.rnn.route import GATES, State
from seqbatch._nn.rnn.steps.job import Job

LINEAR = "LINEAR"  # a mode, beside those of the recurrent layers
_LEAST_PRODUCTS = 2**17  # the multiply-adds that pay for another thread


class Step(NamedTuple):
    """The tensors of one call. A linear layer has only `x`, `weight_ih` and perhaps `bias_ih`."""

    x: Tensor  # (rows, inputs)
    weight_ih: Tensor
    bias_ih: Any
    weight_hh: Any = None
    bias_hh: Any = None
    h: Any = None  # (rows, units)
    c: Any = None


def by_torch(mode: str, step: Step) -> State:
    """What the kernel computes: a linear layer's result, or the parts of a cell's new state."""
    if mode == LINEAR:
        return (functional.linear(step.x, step.weight_ih, step.bias_ih),)
    weights = step.weight_ih, step.weight_hh, step.bias_ih, step.bias_hh
    if mode == "LSTM":
        return tuple(torch.lstm_cell(step.x, (step.h, step.c), *weights))
    return (getattr(torch, f"{mode.lower()}_cell")(step.x, step.h, *weights),)


def forward(worker: Worker, mode: str, step: Step) -> tuple[State, Tensor | None]:
    """The results, and a cell's record for the backward pass."""
    memory = Addresses()
    rows, features = step.x.shape
    sizes = _sizes(mode, rows, features, step.weight_ih.shape[0])
    _, inputs, units, gates = sizes
    columns = gates * units
    shares = _shares(*sizes, torch.get_num_threads())
    factors = (
        memory.of(_widened(step.x, features), rows, inputs),
        memory.of(_widened(step.weight_ih, features), columns, inputs),
        memory.of(step.bias_ih, columns),
    )
    if mode == LINEAR:
        result, from_x = memory.new(rows, columns)
        _run(worker, Job(*sizes, 0, *factors, from_x), shares)
        return (result,), None
    _, from_x = memory.new(2, rows, columns)
    record, at_record = memory.new(RECORD_SLOTS[mode], rows, units)
    new_h, at_new_h = memory.new(rows, units)
    new_c, at_new_c = memory.new(rows, units) if mode == "LSTM" else (None, 0)
    job = Job(
        *(*sizes, 0, *factors, from_x),
        h=memory.of(step.h, rows, units),
        weight_hh=memory.of(step.weight_hh, columns, units),
        bias_hh=memory.of(step.bias_hh, columns),
        from_h=from_x + rows * columns,
        c=memory.of(step.c, rows, units),
        new_h=at_new_h,
        new_c=at_new_c,
        record=at_record,
    )
    _run(worker, job, shares)
    return (new_h,) if new_c is None else (new_h, new_c), record


def backward(
    worker: Worker, mode: str, step: Step, record: Any, gradients: Sequence[Any], for_x: bool
) -> tuple[tuple[Any, Any, Any], tuple[Any, Any]]:
    """The gradients of x, h and c; and those of the products with x and with h."""
    if mode == LINEAR and not for_x:
        return (None, None, None), (gradients[0], None)
    memory = Addresses()
    rows, features = step.x.shape
    sizes = _sizes(mode, rows, features, step.weight_ih.shape[0])
    _, inputs, units, gates = sizes
    columns = gates * units
    x_width = whole_vectors(inputs) if for_x else 0
    stride = x_width if mode == LINEAR else x_width + whole_vectors(units)
    shares = _shares(*sizes, torch.get_num_threads())
    parts, at_parts = memory.new(len(shares), rows + 1, stride)
    at_weight = memory.of(_widened(step.weight_ih, features), columns, inputs)
    head = *sizes, stride, at_parts if for_x else 0, at_weight, 0
    if mode == LINEAR:
        _run(worker, Job(*head, memory.of(gradients[0], rows, columns)), shares)
        return (parts.sum(0)[:rows, :features], None, None), (gradients[0], None)
    from_x, at_from_x = memory.new(rows, columns)
    from_h, at_from_h = memory.new(rows, columns) if mode == "GRU" else (from_x, at_from_x)
    to_c, at_c = memory.new(rows, units) if mode == "LSTM" else (None, 0)
    job = Job(
        *(*head, at_from_x),
        h=at_parts + x_width,
        weight_hh=memory.of(step.weight_hh, columns, units),
        from_h=at_from_h,
        c=at_c,
        new_h=memory.of(gradients[0], rows, units),
        new_c=at_c and memory.of(gradients[1], rows, units),
        record=memory.of(record, RECORD_SLOTS[mode], rows, units),
    )
    _run(worker, job, shares)
    total = parts.sum(0)
    to_x = total.as_strided((rows, features), (stride, 1)) if for_x else None
    return (to_x, total.as_strided((rows, units), (stride, 1), x_width), to_c), (from_x, from_h)


def _widened(matrix: Tensor, features: int) -> Tensor:
    """A layer with very few inputs gets more, which are zero."""
    return functional.pad(matrix, (0, WIDEST - features)) if features < WIDEST else matrix


def _sizes(mode: str, rows: int, features: int, columns: int) -> tuple[int, int, int, int]:
    gates = GATES.get(mode, 1)
    if columns < gates * WIDEST:
        raise ValueError(f"The kernel for one step cannot take a weight of {columns} rows.")
    return rows, max(features, WIDEST), columns // gates, gates


@lru_cache(1024)
def _shares(rows: int, inputs: int, units: int, gates: int, threads: int) -> list[tuple[int, ...]]:
    """The last three fields of each job."""
    blocks = units // WIDEST
    products = rows * gates * units * inputs
    count = max(min(threads, blocks, products // _LEAST_PRODUCTS), 1)
    edges = [*(blocks * number // count * WIDEST for number in range(count)), units]
    return [(number, first, end - first) for number, (first, end) in enumerate(pairwise(edges))]


def _run(worker: Worker, job: Job, shares: list[tuple[int, ...]]) -> None:
    worker.run([job[:-3] + share for share in shares], len(shares))


def _check(mode: str, worker: Worker) -> None:
    """On sizes that end inside a vector."""
    rows, inputs, units = 11, 35, 37
    columns = GATES.get(mode, 1) * units
    shapes = [(rows, inputs), (columns, inputs), (columns,)]
    if mode != LINEAR:
        shapes += [(columns, units), (columns,), *[(rows, units)] * (1 + (mode == "LSTM"))]
    draw = partial(torch.rand, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    step = Step(*(draw(shape, device="cpu").sub(0.5).requires_grad_() for shape in shapes))
    expected = by_torch(mode, step)
    given = [part.detach().cos() for part in expected]
    expected += torch.autograd.grad(expected, [step.x, *step[5 : len(shapes)]], given)
    results, record = forward(worker, mode, step)
    gradients, _ = backward(worker, mode, step, record, given, True)
    for one, other in zip((*results, *gradients), expected, strict=False):
        require_close(one.numpy(), other.detach().numpy(), 1e-3)


class _StepKernel(Kernel):
    def _source_files(self) -> list[Path]:
        """It shares its cells and a product with the kernel for whole sequences."""
        shared = Path(__file__).parent.with_name("native") / "kernel"
        return [*super()._source_files(), *sorted(shared.glob("*.py"))]


KERNELS = {
    mode: _StepKernel("step", Job, f"{__package__}.kernel.step", partial(_check, mode), (mode,))
    for mode in (*GATES, LINEAR)
}
