"""A step's forward and backward pass by the kernel, its twin, and the check of a new kernel."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from seqbatch._kernels.kernel import Kernel, require_close
from seqbatch._kernels.threads import Worker
from seqbatch._nn.rnn.native.buffers import Addresses
from seqbatch._nn.rnn.native.job import RECORD_SLOTS
from seqbatch._nn.rnn.route import GATES, State
from seqbatch._nn.rnn.steps.job import SMALLEST, Job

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
    job = _describe(mode, step, memory)
    rows, inputs, units, columns = job["rows"], job["inputs"], job["units"], len(step.weight_ih)
    job["x"] = memory.of(step.x, rows, inputs)
    job["bias_ih"] = memory.of(step.bias_ih, columns)
    from_x, job["from_x"] = memory.new(rows, columns)
    results = [from_x]
    record = None
    if mode != LINEAR:
        job["bias_hh"] = memory.of(step.bias_hh, columns)
        _, job["from_h"] = memory.new(rows, columns)
        record, job["record"] = memory.new(RECORD_SLOTS[mode], rows, units)
        results = []
        for name in "hc" if mode == "LSTM" else "h":
            job[name] = memory.of(getattr(step, name), rows, units)
            new, job[f"new_{name}"] = memory.new(rows, units)
            results.append(new)
    shares = _share_out(job)
    worker.run([Job(0, **job, **share) for share in shares], len(shares))
    return tuple(results), record


def backward(
    worker: Worker, mode: str, step: Step, record: Any, gradients: Sequence[Any], for_x: bool
) -> tuple[list[Any], list[Any]]:
    """The gradients of x, h and c; and those of the products with x and with h."""
    memory = Addresses()
    job = _describe(mode, step, memory)
    rows, units, columns = job["rows"], job["units"], len(step.weight_ih)
    shares = _share_out(job)
    to_c = None
    if mode == LINEAR:
        to_products = [gradients[0], None]
        job["from_x"] = memory.of(gradients[0], rows, columns)
    else:
        job["record"] = memory.of(record, RECORD_SLOTS[mode], rows, units)
        for name, gradient in zip(("new_h", "new_c"), gradients, strict=False):
            job[name] = memory.of(gradient, rows, units)
        from_x = memory.new(rows, columns)
        from_h = memory.new(rows, columns) if mode == "GRU" else from_x
        to_products, (job["from_x"], job["from_h"]) = map(list, zip(from_x, from_h, strict=True))
        if mode == "LSTM":
            to_c, job["c"] = memory.new(rows, units)
    parts = {}
    for name, width in [("x", job["inputs"] * for_x), ("h", units * (mode != LINEAR))]:
        stride = -(-width // SMALLEST) * SMALLEST
        padded, address = memory.new(len(shares), rows + 1, stride)
        parts[name] = padded[:, :rows, :width] if width else None
        for number, share in enumerate(shares):
            share[name] = width and address + number * (rows + 1) * stride
    worker.run([Job(1, **job, **share) for share in shares], len(shares))
    return [*(part if part is None else part.sum(0) for part in parts.values()), to_c], to_products


def _describe(mode: str, step: Step, memory: Addresses) -> dict[str, int]:
    """The fields that both passes have."""
    rows, inputs = step.x.shape
    gates = GATES.get(mode, 1)
    units = len(step.weight_ih) // gates
    return {
        "rows": rows,
        "inputs": inputs,
        "units": units,
        "gates": gates,
        "weight_ih": memory.of(step.weight_ih, gates * units, inputs),
        "weight_hh": memory.of(step.weight_hh, gates * units, units),
    }


def _share_out(job: dict[str, int]) -> list[dict[str, int]]:
    """A range of the units for each thread."""
    units = job["units"]
    blocks = units // SMALLEST
    products = job["rows"] * job["gates"] * units * job["inputs"]
    count = max(min(torch.get_num_threads(), blocks, products // _LEAST_PRODUCTS), 1)
    firsts = [blocks * number // count * SMALLEST for number in range(count)]
    ends = [*firsts[1:], units]
    return [{"first": first, "count": end - first} for first, end in zip(firsts, ends, strict=True)]


def _check(mode: str, worker: Worker) -> None:
    """On sizes that end inside a vector, and rows that take a tile of each height."""
    rows, inputs, units = 15, 35, 37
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
        """Also the cells, which are those of the kernel for whole sequences."""
        cells = Path(__file__).parent.with_name("native") / "kernel"
        return [*super()._source_files(), *sorted(cells.glob("*.py"))]


KERNELS = {
    mode: _StepKernel("step", Job, f"{__package__}.kernel.step", partial(_check, mode), (mode,))
    for mode in (*GATES, LINEAR)
}
