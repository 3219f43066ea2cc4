"""Choose between the packed and the dense route."""

import torch
from torch import Tensor, nn


def is_plain(rnn: nn.RNNBase) -> bool:
    """Whether calling the module does nothing but what torch's own `forward` does."""
    forward = getattr(rnn.forward, "__func__", None)
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    hooked = any(
        getattr(rnn, f"_{kind}", None) or getattr(nn.modules.module, f"_global_{kind}", None)
        for kind in kinds
    )
    return forward in (nn.LSTM.forward, nn.GRU.forward, nn.RNN.forward) and not hooked


def prefers_dense(rnn: nn.RNNBase, data: Tensor, lengths: Tensor) -> bool:
    if data.device.type != "cpu" or torch.is_autocast_enabled("cpu") or not is_plain(rnn):
        return False
    return True
