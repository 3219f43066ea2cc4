"""The installed torch has the stack frames that we read."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from seqbatch._frameworks import torch_stack


def test_the_frames_of_a_module_its_hook_and_a_backward_of_its_own():
    seen = []

    def look(*_):
        questions = (torch_stack.current_module, torch_stack.is_in_hook, torch_stack.own_backward)
        seen.append([ask("top") for ask in questions])

    class Looking(nn.Module):
        def forward(self, x):
            look()
            return x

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
