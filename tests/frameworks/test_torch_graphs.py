"""`never_compiled` holds with torch's private names, and without them."""

import importlib.util
import runpy

import pytest
import torch

from seqbatch._frameworks import torch_graphs


@pytest.mark.parametrize("has_the_names", [True, False])
def test_a_function_is_kept_out_of_the_graph(monkeypatch, has_the_names):
    with monkeypatch.context() as patch:
        if not has_the_names:
            patch.delattr(torch, "_disable_dynamo")
            patch.setattr(importlib.util, "find_spec", lambda name: None)
        names = runpy.run_path(torch_graphs.__file__)
    assert names["_COMPILER"] == ("torch._dynamo" if has_the_names else "torch")
    graphs = []
    doubled = names["never_compiled"](lambda x: x * 2)
    torch.compiler.reset()
    compiled = torch.compile(doubled, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(torch.ones(1)) == 2
    assert not graphs
