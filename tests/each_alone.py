"""The plain twin of `run_layers`: the module on each sample alone. It also compares two runs."""

import copy
import math
from functools import partial

import torch

from seqbatch import Pad, Padded, run_layers
from seqbatch._samples.structure import map_tensors, tensors_in


def rows_of(lengths, axis, device="cpu", dtype=torch.float64):
    """With four features, and time on `axis`."""
    rows = [torch.randn(length, 4, device=device, dtype=dtype) for length in lengths]
    return [row.movedim(0, axis).requires_grad_() for row in rows]


by_padded = partial(run_layers, route="padded")
by_rows = partial(run_layers, route="rows")


def assert_equals_each_alone(
    module, rows, axis, side="right", alone=None, run=by_padded, **options
):
    """In values and gradients, with NaN as padding. An empty row must stay empty."""
    alone = alone or (lambda row: module(row[None].clone())[0])
    batch = Pad(axis=axis, side=side, pad_value=math.nan, multiple_of=2)(rows)
    output = run(module, batch, **options)
    is_real = [bool(row.numel()) for row in rows]
    assert [bool(length) for length in output.lengths.tolist()] == is_real
    found = [row for row, real in zip(output.unbind(), is_real, strict=True) if real]
    expected = [alone(row) for row in rows if row.numel()]
    torch.testing.assert_close(found, expected)
    assert output.data.count_nonzero() == sum(row.count_nonzero() for row in found)
    leaves = [*rows, *module.parameters()]
    nothing = sum(0 * leaf.sum() for leaf in leaves)
    gradients = [
        torch.autograd.grad(
            nothing + sum(row.sin().sum() for row in some), leaves, retain_graph=True
        )
        for some in ([output.data], expected)
    ]
    torch.testing.assert_close(*gradients)


def outcome(run, module, batch, *args, **options):
    """Each sample's result, the gradients and the new state, from a copy of the module."""
    module = copy.deepcopy(module).to(batch.data.device)
    data = batch.data.detach().requires_grad_(batch.data.is_floating_point())
    result = run(module, batch.with_data(data), *args, **options)
    floats = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
    leaves = [leaf for leaf in (data, *module.parameters()) if leaf.requires_grad]
    total = sum(tensor.sin().sum() for tensor in floats)
    gradients = torch.autograd.grad(total, leaves, materialize_grads=True) if floats else []
    rows = map_tensors(result, lambda x: x.unbind() if isinstance(x, Padded) else x, (Padded,))
    return rows, gradients, module.state_dict()


def assert_routes_agree(module, batch, *args, run=by_padded, **options):
    found, expected = (outcome(way, module, batch, *args, **options) for way in (run, by_rows))
    torch.testing.assert_close(found, expected, equal_nan=True)
