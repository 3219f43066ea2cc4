"""Each call has the model's state to itself, and the batch changes that state once."""

import copy
from types import SimpleNamespace

import pytest
import torch
from blocks import Block, convolution
from each_alone import assert_equals_each_alone, by_rows, rows_of
from recurrent import batch_of
from torch import nn

from seqbatch import Pad


def test_each_call_sees_what_it_has_kept_on_the_module():
    def keep(self, x):
        self.memory = self.layer.kept = self.record.steps = self.table["steps"] = x
        self.stack.append(x)
        self.scratch.copy_(x[0, 0].detach())
        y = self.layer(x) + self.scratch.clone()
        kept = [self.memory, self.layer.kept, self.record.steps, self.table["steps"]]
        return y + sum(kept) + self.stack.pop()

    stores = {"record": SimpleNamespace(), "table": {}, "stack": [], "scratch": torch.zeros(4)}
    model = Block(keep, layer=nn.Linear(4, 4), **stores).double()
    assert_equals_each_alone(model, rows_of([3, 3, 2], 0), 0, run=by_rows)
    assert all(getattr(model, name) is store for name, store in stores.items())


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_advances_once(norm):
    layer = norm(convolution().double())
    nn.init.normal_(list(layer.parameters())[1])
    twin = copy.deepcopy(layer)
    rows = rows_of([3, 5, 2], 1)
    found = by_rows(layer, Pad(axis=1)(rows))
    torch.testing.assert_close(found.unbind(), [copy.deepcopy(twin)(row) for row in rows])
    twin(rows[0])
    torch.testing.assert_close(layer.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_a_saved_buffer_takes_the_mean_of_the_rows_and_all_else_the_first_rows():
    def update(self, x):
        self.calls += 1
        self.steps += 1
        self.written.data.add_(x.shape[1])
        self.replaced = self.replaced + x.shape[1]
        self.cache = self.cache + x.shape[1]
        return self.layer(x)

    model = Block(update, layer=nn.Linear(3, 3), calls=0)
    model.register_buffer("steps", torch.tensor(0))
    for name in ("written", "replaced", "cache"):
        model.register_buffer(name, torch.zeros(()), persistent=name != "cache")
    written = model.written
    by_rows(model, batch_of([2, 4, 9]))
    assert (model.calls, model.steps, written, model.replaced, model.cache) == (1, 1, 5, 5, 2)
    assert model.written is written


def test_a_hook_that_the_model_installs_is_installed_once():
    def install(self, x):
        if not self.is_installed:
            self.layer.register_forward_hook(lambda _, __, output: output + 1)
            self.is_installed = True
        return self.layer(x)

    model = Block(install, layer=nn.Linear(4, 4), is_installed=False).double()
    assert_equals_each_alone(model, rows_of([3, 2], 0), 0, run=by_rows)
