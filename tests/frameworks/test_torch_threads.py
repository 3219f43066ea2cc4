"""The installed torch keeps for each thread what we think it does."""

import ctypes
import sys

import pytest
import torch
from greenlet import getcurrent, greenlet
from torch.overrides import BaseTorchFunctionMode

from seqbatch._frameworks import torch_threads
from seqbatch._frameworks.torch import extension_path


def test_each_setting_takes_its_own_value(device):
    for read, write in torch_threads.settings_for(device):
        value = read()
        write(value)
        assert read() == value


def test_each_scope_shows():
    outside = torch_threads.open_scopes()
    for scope in (BaseTorchFunctionMode(), torch.inference_mode()):
        with scope:
            assert torch_threads.open_scopes() != outside
    seen = []
    torch.vmap(lambda x: seen.append(torch_threads.open_scopes()) or x)(torch.ones(1))
    assert seen != [outside]


@pytest.mark.skipif(sys.platform != "linux", reason="the symbol has another name elsewhere")
def test_the_warning_handler_survives_greenlets_that_leave_out_of_order():
    handler = ctypes.CDLL(extension_path())._ZN3c1012WarningUtils19get_warning_handlerEv
    handler.restype = ctypes.c_void_p
    before = handler()

    def work():
        calls = [
            greenlet(lambda: torch.ones(1).apply_(lambda _: getcurrent().parent.switch() or 0))
            for _ in range(2)
        ]
        for call in calls * 2:
            call.switch()
        assert handler() != before

    torch_threads.keeping_the_warning_handler(work)
    assert handler() == before


def test_a_mode_is_shown_a_call_and_is_back_afterwards():
    with BaseTorchFunctionMode():
        assert torch_threads.show_to_mode(torch_threads.has_mode, (), {}) is False
        assert torch_threads.has_mode()
