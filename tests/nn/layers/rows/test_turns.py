"""Calls that take turns do not disturb one another."""

import contextvars
import gc
import threading
from contextlib import nullcontext

import pytest
import torch
from blocks import Block
from each_alone import by_rows
from recurrent import batch_of
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

VARIABLE = contextvars.ContextVar("variable")


def settings():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    flash = torch.backends.cuda.flash_sdp_enabled()
    return *modes, torch.is_autocast_enabled("cpu"), flash, torch.get_default_device().type


SCOPES = {
    "none": nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu"),
    "attention": lambda: sdpa_kernel(SDPBackend.MATH),
    "device": lambda: torch.device("cpu"),
}


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("scope", SCOPES.values(), ids=SCOPES)
def test_a_call_sees_the_callers_settings_and_its_own(scope, is_inside):
    def look(self, x):
        assert (settings(), VARIABLE.get()) == (outside, "caller's")
        VARIABLE.set(x.shape)
        with scope() if is_inside else nullcontext():
            before = settings()
            y = self.layer(x)
            assert (settings(), y.requires_grad) == (before, before[0])
            assert (y.dtype == torch.bfloat16) == before[2]
        self.layer(x)
        assert (settings(), VARIABLE.get()) == (outside, x.shape)
        return y

    VARIABLE.set("caller's")
    with nullcontext() if is_inside else scope():
        outside = settings()
        by_rows(Block(look, layer=nn.Linear(3, 3)), batch_of([4, 2, 3]))
        assert settings() == outside


def test_a_run_repeats_under_one_seed_whether_or_not_it_is_the_first():
    model = nn.Sequential(nn.Dropout(), nn.Linear(3, 3), nn.Dropout())
    batch = batch_of([9, 4, 9])
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append((by_rows(model, batch), torch.rand(())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("error", [KeyError("key"), OSError(2, "gone"), KeyboardInterrupt()])
def test_an_exception_arrives_as_itself_and_ends_every_call(error):
    ended = []

    def fail(self, x):
        try:
            with torch.no_grad():
                x = self.layer(x)
                if x.shape[1] == 2:
                    raise error
                return self.layer(x)
        finally:
            ended.append(x.shape[1])

    model = Block(fail, layer=nn.Linear(3, 3))
    attributes, threads = vars(model), threading.active_count()
    with pytest.raises(type(error)) as caught:
        by_rows(model, batch_of([4, 2, 3]))
    assert caught.value is error
    assert ("row 1" in str([error.args, vars(error)])) == isinstance(error, Exception)
    assert (sorted(ended), threading.active_count()) == ([2, 3, 4], threads)
    assert vars(model) is attributes
    assert torch.is_grad_enabled()
    assert "forward" not in vars(model.layer)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_inside_repeats_its_dropout_and_sees_its_rows_own_values(use_reentrant):
    def remembering(self, x):
        self.memory = x.detach().sum()

        def part(steps):
            return self.layers(steps * self.memory)

        return checkpoint(part, x, use_reentrant=use_reentrant)

    layers = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Dropout(), nn.Linear(3, 3, bias=False))
    batch = batch_of([9, 4, 9])
    batch.data.requires_grad_()
    total = by_rows(Block(remembering, layers=layers), batch).data.sum()
    total.backward()
    for layer in layers[::2]:  # the result is linear in each weight
        torch.testing.assert_close((layer.weight * layer.weight.grad).sum(), total)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_batch_norm_in_training_is_refused_inside_a_checkpoint(use_reentrant):
    model = Block(
        lambda self, x: checkpoint(self.norm, x, use_reentrant=use_reentrant),
        norm=nn.BatchNorm1d(3),
    )
    batch = batch_of([4, 2]).transpose(1, 2)
    batch.data.requires_grad_()
    with pytest.raises(ValueError, match=r"Batch norm in training .* inside checkpoint"):
        by_rows(model, batch)
    by_rows(model.eval(), batch)


def test_the_garbage_collector_runs_again_after_an_error():
    with pytest.raises(ZeroDivisionError):
        by_rows(Block(lambda self, x: 1 / gc.isenabled()), batch_of([4, 2]))
    assert gc.isenabled()


def test_threads_may_share_a_model():
    def keep(self, x):
        self.kept = x
        return self.layer(x) + self.kept

    model = Block(keep, layer=nn.Linear(3, 3))
    batch = batch_of([4, 2, 3])
    results = []

    def work():
        results.extend(by_rows(model, batch) for _ in range(10))

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(results, [by_rows(model, batch)] * 20)
    assert "forward" not in vars(model.layer)
