import pytest
import torch
from recurrent import batch_of
from torch import nn

from seqbatch import run_rnn
from seqbatch._nn.rnn.choose import NOT_NATIVE, choose
from seqbatch._nn.rnn.route import Call


def chosen(rnn, lengths, route="auto"):
    data = torch.empty(len(lengths), max(lengths), rnn.input_size, dtype=rnn.weight_ih_l0.dtype)
    return choose(Call(rnn, data, torch.tensor(lengths), None, True), route)


def test_auto_is_native_where_there_is_numba(request):
    if not request.config.getoption("without_numba"):
        assert chosen(nn.LSTM(13, 64), [40] * 32) == chosen(nn.GRU(512, 512), [200]) == "native"
        return
    assert chosen(nn.LSTM(13, 64), [40] * 32) == "dense"
    with pytest.raises(ValueError, match=r"needs Numba.*pip install numba"):
        run_rnn(nn.LSTM(3, 4), batch_of([2]), route="native")


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_auto_leaves_to_torch_what_the_kernel_is_slower_at_or_cannot_do(threads):
    assert chosen(nn.GRU(512, 512), [1] * 8) != "native"
    assert chosen(nn.GRU(8, 1024).requires_grad_(False), [1] * 8) != "native"
    assert chosen(nn.LSTM(512, 512), [200]) != "native"
    assert chosen(nn.LSTM(13, 64).double(), [40] * 32) != "native"


def test_auto_is_native_on_one_step(threads, needs_numba):
    assert chosen(nn.LSTM(64, 64), [1]) == chosen(nn.LSTM(512, 512), [1]) == "native"
    assert chosen(nn.GRU(64, 64), [1]) == "native"
    with torch.no_grad():
        assert chosen(nn.GRU(512, 512), [1]) == "native"


def test_without_the_kernel_it_packs_where_the_padding_costs_more():
    uneven = [200] + [20] * 31
    assert chosen(nn.LSTM(13, 13), uneven, NOT_NATIVE) == "dense"
    assert chosen(nn.GRU(256, 256), [200] + [150] * 31, NOT_NATIVE) == "dense"
    with torch.no_grad():
        assert chosen(nn.LSTM(512, 512), uneven, NOT_NATIVE) == "packed"
        assert chosen(nn.GRU(256, 256), [200] + [150] * 31, NOT_NATIVE) == "packed"


def test_with_dropout_the_choice_does_not_depend_on_gradients():
    rnn, lengths = nn.GRU(13, 64, 2, dropout=0.3), [*range(20, 200, 6)]
    with torch.no_grad():
        first_pass = chosen(rnn, lengths, NOT_NATIVE)
    assert first_pass == chosen(rnn, lengths, NOT_NATIVE) == "dense"
