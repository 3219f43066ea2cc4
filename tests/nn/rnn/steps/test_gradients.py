import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from decoders import WIDTH, Decoder, assert_as_torchs, batch
from recurrent import batch_of
from support import ENVIRONMENT
from torch import distributed, nn
from torch.autograd import grad
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from seqbatch import run_layers, speed_up_rnns
from seqbatch._frameworks import torch_backward
from seqbatch._nn.rnn.steps import gradients


def loss_of(model, **sizes):
    return model(batch(**sizes)).square().sum()


def some_weights(model):
    return grad(loss_of(model), [model.cell.weight_hh, model.head.bias])


def retained_graph(model):
    data = batch().requires_grad_()
    results = model(data)
    to_data = grad(results.sum(), data, retain_graph=True)
    results[:, 0].sum().backward(retain_graph=True)
    results.square().sum().backward()
    return to_data


def only_some_steps(model):
    state = torch.zeros(3, WIDTH)
    results = []
    for x in batch().unbind(1):
        result, state = model.step(x, state)
        results.append(result)
    results[1].sum().backward()


def two_graphs_at_once(model):
    losses = [loss_of(model), loss_of(model, rows=5)]
    for loss in losses:
        loss.backward()


def truncated_with_updates(model):
    state = torch.zeros(3, WIDTH)
    for x in batch().unbind(1):
        result, state = model.step(x, model.step(x, state.detach())[1])
        result.sum().backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad


def many_rows(model):
    model(batch(rows=60, steps=20)).mean(0).sum().backward()


def shrinking_batch(model):
    state = torch.zeros(4, WIDTH)
    total = 0
    for rows in (4, 3, 1):
        result, state = model.step(torch.randn(rows, WIDTH), state[:rows])
        total = total + result.sum()
    total.backward()


def tied_weights(model):
    model.cell.weight_hh = model.cell.weight_ih
    (loss_of(model) + model.head.weight.square().sum()).backward()


def frozen_later(model):
    first = loss_of(model)
    model.head.requires_grad_(False)
    second = loss_of(model)
    model.head.requires_grad_(True)
    (first + second + loss_of(model)).backward()


def changed_where_torch_allows_it(model):
    model.head.eval().weight.requires_grad_(False)
    x = model.cell(torch.randn(3, WIDTH))
    x += model.head(x)
    with torch.no_grad():
        model.cell.weight_ih.mul_(2)
        model.head.bias.add_(1)
    model.head(x).square().sum().backward()


def shared_gradient(model):
    """Autograd may add to a gradient in place, which a step has set aside."""
    other = torch.randn(3, WIDTH, requires_grad=True) * 2
    earlier = other.cos()
    ((model.head(model.head(torch.randn(3, WIDTH))) + other).sin() + earlier).sum().backward()


def hooks(model):
    seen = []
    model.cell.weight_hh.register_hook(lambda g: seen.append(g) or 2 * g)
    model.head.weight.register_post_accumulate_grad_hook(lambda w: seen.append(w.grad))
    model.cell.register_full_backward_hook(lambda _, *both: seen.append(both))
    model.cell.register_forward_hook(lambda _, __, state: state * 0.5)
    model(batch().requires_grad_()).square().sum().backward()
    return sorted(seen, key=lambda one: getattr(one, "numel", int)())


def parametrized(model):
    parametrizations.weight_norm(model.cell, "weight_hh")
    parametrizations.spectral_norm(model.head)  # which each reading of the weight advances
    loss_of(model).backward()
    with parametrize.cached():
        loss_of(model).backward()


def double_backward(model):
    loss = loss_of(model)
    slopes = grad(loss, list(model.parameters()), create_graph=True)
    (loss + sum(slope.square().sum() for slope in slopes) / 100).backward()


def batched_gradients(model):
    results = model(batch())
    given = torch.randn(2, *results.shape)
    return grad(results, list(model.parameters()), given, is_grads_batched=True)


def backward_on_threads(model):
    losses = [loss_of(model) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda loss: grad(loss, list(model.parameters())), losses))


def backward_under_autocast(model):
    loss = model(batch(rows=60, steps=10)).mean()
    with torch.autocast("cpu"):
        loss.backward()


def failed_pass(model):
    data = batch().requires_grad_()
    loss = model(data).square().sum()
    step = model.cell(data[:, 0])
    loss = loss + model.cell(data[:, 1], step).sum()
    with step.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        grad(loss, list(model.parameters()), retain_graph=True)
    loss.backward()


@pytest.mark.parametrize(
    "run",
    [
        *(some_weights, retained_graph, only_some_steps, two_graphs_at_once, many_rows),
        *(truncated_with_updates, shrinking_batch, tied_weights, frozen_later, shared_gradient),
        *(changed_where_torch_allows_it, hooks, parametrized, double_backward, batched_gradients),
        *(backward_on_threads, backward_under_autocast, failed_pass),
    ],
)
def test_gradients_are_torchs(kernel_calls, run):
    assert_as_torchs(run)
    assert kernel_calls
    assert not torch_backward._passes


@pytest.mark.usefixtures("kernel_calls")
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("under_run_layers", [False, True])
def test_checkpointed_steps(use_reentrant, under_run_layers):
    class Checkpointed(Decoder):
        def step(self, x, state):
            x, state = super().step(x, state)
            return checkpoint(super().step, x, state, use_reentrant=use_reentrant)

    def run(model):
        data = batch_of([3, 2], WIDTH)
        results = run_layers(model, data, route="rows").data if under_run_layers else model(data[0])
        results.square().sum().backward()

    assert_as_torchs(run, Checkpointed())


@pytest.mark.usefixtures("kernel_calls")
def test_a_weight_gets_one_product_for_all_steps():
    model = speed_up_rnns(Decoder()).eval()  # so the head's first call takes the kernel too
    loss = loss_of(model, steps=9)
    with torch.autograd.profiler.profile() as profile:
        loss.backward()
    assert [event.name for event in profile.function_events].count("aten::mm") == 3


@pytest.mark.usefixtures("kernel_calls")
def test_a_change_in_place_that_the_backward_pass_would_miss_is_an_error():
    model = speed_up_rnns(Decoder())
    loss = loss_of(model)
    with torch.no_grad():
        model.cell.bias_hh.add_(1)
    with pytest.raises(RuntimeError, match="undo=True"):
        grad(loss, model.cell.weight_hh, create_graph=True)
    with torch.no_grad():
        model.cell.weight_hh.add_(1)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


@pytest.mark.usefixtures("kernel_calls")
def test_a_graph_without_a_backward_pass_is_freed_at_once():
    model = speed_up_rnns(Decoder())
    x = torch.randn(3, WIDTH)
    gc.collect()
    gc.disable()
    try:
        result = model.step(*model.step(x, x))
        references = [weakref.ref(one) for one in (x, model.cell.weight_hh, model.head)]
        del x, model, result
        assert [reference() for reference in references] == [None] * 3
        assert not gradients._tokens
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("option", [None, "find_unused_parameters", "static_graph"])
def test_ddp_gets_each_gradient_once(kernel_calls, monkeypatch, option):
    if "GLOO_SOCKET_IFNAME" in ENVIRONMENT:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])

    def run(model):
        wrapped = nn.parallel.DistributedDataParallel(model, **{option: True} if option else {})
        for _ in range(3):
            loss = loss_of(wrapped)
            loss.backward()

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_as_torchs(run)
    finally:
        distributed.destroy_process_group()
    assert kernel_calls


@pytest.mark.usefixtures("kernel_calls")
def test_a_frozen_layer_whose_result_is_added_to_its_input_is_freed():
    model = speed_up_rnns(Decoder()).requires_grad_(False)
    leaf = torch.randn(3, WIDTH, requires_grad=True)
    x = leaf * 2
    x += model.head(x)
    reference = weakref.ref(leaf)
    del leaf, x
    assert reference() is None


@pytest.mark.usefixtures("kernel_calls")
@pytest.mark.parametrize("wanted", ["data", "bias"])
def test_no_product_is_made_for_a_weight_whose_gradient_is_not_wanted(wanted):
    model = speed_up_rnns(Decoder()).eval().requires_grad_(wanted == "data")
    data = batch(rows=60, steps=10)
    target = (data if wanted == "data" else model.head.bias).requires_grad_()
    loss = model(data).sum()
    with torch.autograd.profiler.profile() as profile:
        grad(loss, target)
    assert "aten::mm" not in [event.name for event in profile.function_events]
