"""`route="auto"` gives the rows route's result where the padded route has doubts."""

import copy
import logging
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from blocks import Block, convolution
from each_alone import by_padded, by_rows, outcome, rows_of
from support import torchrun
from torch import nn
from torch.utils.checkpoint import checkpoint

from seqbatch import Pad, run_layers


def doubtful(self, x, scales):
    self.calls += 1
    self.log.append(random.random())
    x = self.layers(x.add_(1)) * scales.add_(1)[:, None, None]
    return x.flip(2) if self.training and x.size(2) > 2 else x


def make_model():
    first = nn.utils.parametrizations.spectral_norm(convolution())
    layers = nn.Sequential(first, nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
    return Block(doubtful, layers=layers, calls=0, log=[]).double()


def batch_of(*lengths):
    return Pad(axis=1)(rows_of(lengths, 1))


def seeded(work, *args):
    torch.manual_seed(1)
    random.seed(1)
    return work(*args), torch.rand(()), random.random()


def test_a_call_that_changes_route_leaves_no_trace_of_its_try():
    model = make_model()
    given = batch_of(5, 2), torch.ones(2)
    before = copy.deepcopy(given[1]), given[0].data.clone()
    results = [seeded(outcome, run, model, *given) for run in (run_layers, by_rows)]
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close((given[1], given[0].data), before)
    run_layers(model, *given)
    assert (model.calls, len(model.log), model.layers[1].num_batches_tracked) == (1, 1, 1)


def test_the_choice_is_logged_and_remembered_for_the_mode(caplog):
    model = make_model()
    sizes = []
    model.layers[3].register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    with caplog.at_level(logging.INFO, "seqbatch"):
        run_layers(model, batch_of(5, 3), torch.ones(2))
        sizes.clear()
        run_layers(model, batch_of(2, 2, 1), torch.ones(3))
        run_layers(model.eval(), batch_of(5, 3), torch.ones(2))
    assert sizes == [1, 1, 1, 2]
    assert caplog.messages == [
        "run_layers takes the rows route for Block: flip in Block has no rule for a padded batch."
    ]


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("order", [[(5, 2), (2, 2)], [(2, 2), (5, 2)]])
def test_both_passes_of_a_checkpoint_take_one_route(order, use_reentrant):
    """Of these batches, only (2, 2) could take the padded route."""
    model = make_model()
    model.layers[0] = convolution().double()
    batches = [batch_of(*lengths) for lengths in order]

    def gradients(wrap, runs):
        own = copy.deepcopy(model)
        total = 0
        for batch, run in zip(batches, runs, strict=True):

            def step(data, batch=batch, run=run):
                return run(own, batch.with_data(data), torch.ones(2)).data

            total = total + wrap(step, batch.data.detach().requires_grad_()).sin().sum()
        total.backward()
        return [parameter.grad for parameter in own.parameters()]

    def checkpointed(step, data):
        return checkpoint(step, data, use_reentrant=use_reentrant)

    routes = [by_padded if order[0] == (2, 2) else by_rows, by_rows]
    expected = seeded(gradients, lambda step, data: step(data), routes)
    found = seeded(gradients, checkpointed, [run_layers] * 2)
    torch.testing.assert_close(found[:2], expected[:2])


def test_a_row_that_is_too_short_for_any_route_is_an_error():
    with pytest.raises(ValueError, match=r"row 1 has length 2 .* too short"):
        run_layers(nn.Conv1d(4, 4, 3).double(), batch_of(5, 2))


@pytest.mark.parametrize("layer", [nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.GroupNorm(2, 4)])
def test_a_forgotten_transpose_is_named_as_the_cause(layer):
    with pytest.raises(Exception, match=r"which is time.*transpose it"):
        run_layers(layer.double(), batch_of(7, 5).transpose(1, 2))


@pytest.mark.parametrize("code", [lambda x: x.flip(2), lambda x: x / np.sqrt(x.size(2))])
def test_a_refusal_of_the_padded_route_names_the_other(code):
    with pytest.raises(ValueError, match='Leave out route="padded"'):
        run_layers(Block(lambda self, x: code(x)), batch_of(7, 5), route="padded")


@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_lazy_layers_are_initialised_first():
    layers = nn.Sequential(nn.LazyConv1d(4, 3, padding=1), nn.LazyBatchNorm1d())
    model = Block(lambda self, x: self.layers(x).flip(2), layers=layers).double()
    assert run_layers(model, batch_of(5, 2)).lengths.tolist() == [5, 2]
    assert (layers[0].in_channels, layers[1].num_batches_tracked, model.training) == (4, 1, True)


@pytest.mark.slow
def test_ranks_with_different_numbers_of_rows_and_different_routes():
    torchrun(2, Path(__file__).parent / "job_ranks.py")
