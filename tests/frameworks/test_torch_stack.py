"""The installed torch has the stack frames that we read."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from seqbatch._frameworks import torch_stack


def test_the_frames_of_a_module_its_hook_and_a_backward_of_its_own():
    seen = []

    def look(*_):
        is_in_hook = torch_stack.current_hook("top") is not None
        seen.append(
            [torch_stack.current_module("top"), is_in_hook, torch_stack.own_backward("top")]
        )

    class Looking(nn.Module):
        def by_another_name(self, x):
            look()
            return x

        forward = by_another_name

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            look()
            return x

    def top(layer, x):
        checkpoint(layer, x, use_reentrant=False)
        with layer.register_forward_hook(look):
            layer(x)
        Function.apply(x)

    layer = Looking()
    top(layer, torch.ones(1))
    assert seen == [
        [layer, False, "checkpoint"],
        [layer, False, None],
        [layer, True, None],
        [None, False, "an autograd Function"],
    ]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_quick_sign_of_a_backward_of_its_own(use_reentrant):
    seen = []

    def look(x):
        seen.append(torch_stack.may_have_own_backward())
        return x + 1

    x = torch.ones(1, requires_grad=True)
    checkpoint(look, x, use_reentrant=use_reentrant)
    look(x)
    assert seen == [True, torch.__version__ < "2.8"]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_second_pass_of_a_checkpoint(use_reentrant):
    seen = []

    def wrap(function):
        return lambda *args: seen.append("wrapped") or function(*args)

    def block(x):
        seen.append(torch_stack.is_checkpointed())
        if len(seen) == 1:
            torch_stack.wrap_second_passes(wrap)
        try:
            return x.sin()
        except Exception as error:
            seen.append(torch_stack.is_from_checkpoint(error))
            raise

    checkpoint(block, torch.ones((), requires_grad=True), use_reentrant=use_reentrant).backward()
    assert seen == [True, "wrapped", True, *[True] * (not use_reentrant)]
    assert not torch_stack.is_checkpointed()


def test_the_function_that_tests_an_encoders_mask():
    assert callable(nn.modules.transformer._detect_is_causal_mask)
