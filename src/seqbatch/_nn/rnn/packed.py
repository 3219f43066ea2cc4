"""The packed route: the module's own call, on a `PackedSequence`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from seqbatch._nn.rnn.route import Call, State

COMPUTES_PADDING = False


def why_not(call: Call) -> str | None:
    return None


def run(call: Call) -> tuple[Tensor, State]:
    packed = pack_padded_sequence(call.data, call.lengths, True, enforce_sorted=False)
    state = call.state
    start = () if state is None else (state if len(state) == 2 else state[0],)
    with _same_kernel_under_autocast():
        packed, last = call.rnn(packed, *start)
    output = pad_packed_sequence(packed, batch_first=True)[0]
    return output, tuple(last) if call.rnn.mode == "LSTM" else (last,)


@contextmanager
def _same_kernel_under_autocast() -> Iterator[None]:
    """torch gives a batch of equal lengths to oneDNN, which fails on a CPU without bfloat16.

    Bucketing makes such batches common, so that would stop training at a random step.
    """
    if not (torch.is_autocast_enabled("cpu") and torch.backends.mkldnn.enabled):
        yield
        return
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = True  # type: ignore[assignment]
