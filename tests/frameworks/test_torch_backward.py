"""The installed torch numbers its backward passes, and lets go of their callbacks."""

import weakref
from contextlib import suppress

import pytest
import torch

from seqbatch._frameworks import torch_backward


@pytest.mark.parametrize("divisor", [1, 0])
def test_a_pass_keeps_its_own_dict_until_it_ends_or_fails(divisor):
    assert torch_backward.PASSES_ARE_KNOWN
    references = []

    def look(_):
        torch_backward.kept_for_this_pass().setdefault("visits", []).append(None)
        references.append(weakref.ref(torch_backward.kept_for_this_pass()))
        assert len(torch_backward.kept_for_this_pass()["visits"]) == len(references)

    first = torch.ones((), requires_grad=True)
    second = first * 2
    second.register_hook(look)
    first.register_hook(look)
    first.register_hook(lambda gradient: gradient * (1 // divisor))
    with suppress(ZeroDivisionError):
        second.backward()
    assert [reference() for reference in references] == [None, None]


def test_a_pass_knows_which_nodes_it_runs():
    leaves = [torch.ones((), requires_grad=True) for _ in range(2)]
    terms = [leaf * 2 for leaf in leaves]
    total = terms[0] + terms[1]
    seen = []
    total.register_hook(
        lambda _: seen.extend(torch_backward.this_pass_runs(t.grad_fn) for t in terms)
    )
    torch.autograd.grad(total, leaves[0])
    assert seen == [True, False]
