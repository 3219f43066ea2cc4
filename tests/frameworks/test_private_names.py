"""A library may drop any private name."""

import sys
from types import SimpleNamespace

import pytest
import torch
from recurrent import batch_of
from torch import nn

from seqbatch import run_rnn
from seqbatch._frameworks import torch as internals
from seqbatch._frameworks.transformers import keep_columns


class Without:
    """A view of a module that lacks one name. torch itself still needs the real module."""

    def __init__(self, module, path):
        self.module = module
        self.name, _, self.rest = path.partition(".")

    def __getattr__(self, name):
        if name != self.name:
            return getattr(self.module, name)
        if not self.rest:
            raise AttributeError(f"no attribute {name!r}")
        return Without(getattr(self.module, name), self.rest)


@pytest.mark.parametrize(
    "name", ["_len_torch_dispatch_stack", "_are_functorch_transforms_active", "_has_storage"]
)
def test_without_a_name_of_torchs_there_is_one_warning_and_another_route(
    monkeypatch, recwarn, name
):
    monkeypatch.setattr(internals, "torch", Without(torch, f"_C.{name}"))
    rnn = nn.GRU(3, 4)
    batch = batch_of([5, 2])
    for _ in range(2):
        torch.testing.assert_close(run_rnn(rnn, batch), run_rnn(rnn, batch, route="packed"))
    [warning] = recwarn
    assert name in str(warning.message)
    assert torch.__version__ in str(warning.message)
    with pytest.raises(ValueError, match='route="native"'):
        run_rnn(rnn, batch, route="native")


def test_a_trainer_without_a_name_is_refused_with_its_version(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="99.0"))
    with pytest.raises(RuntimeError, match=r"_set_signature_columns_if_needed.*transformers 99\.0"):
        keep_columns(SimpleNamespace(), ["labels"])
