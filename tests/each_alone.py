"""The plain twin of `run_layers`: the module on each sample alone."""

import math

import torch

from seqbatch import Pad, run_layers


def rows_of(lengths, axis, device="cpu", dtype=torch.float64):
    """With four features, and time on `axis`."""
    rows = [torch.randn(length, 4, device=device, dtype=dtype) for length in lengths]
    return [row.movedim(0, axis).requires_grad_() for row in rows]


def assert_equals_each_alone(module, rows, axis, side="right", alone=None, **options):
    """In values and gradients, with NaN as padding. An empty row must stay empty."""
    alone = alone or (lambda row: module(row[None].clone())[0])
    batch = Pad(axis=axis, side=side, pad_value=math.nan, multiple_of=2)(rows)
    output = run_layers(module, batch, **options)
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
